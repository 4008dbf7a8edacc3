"""`dead-letters list` and `replay`."""

import json
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stream_calib.cli.options import DEFAULT_CONFIG, AsJson, Config
from stream_calib.cli.printing import note, print_table
from stream_calib.cli.registry_access import settings_for_command

if TYPE_CHECKING:
    from stream_calib.broker.cluster import Cluster
    from stream_calib.topics.layout import TopicLayout

app = typer.Typer(help="Events that could not be used.", no_args_is_help=True)

_SHOWN_PER_REASON = 10
_FIELDS = ("reason", "detail", "topic", "partition", "offset")


@app.command("list")
def list_letters(
    as_json: AsJson = False,
    replayed_too: Annotated[
        bool, typer.Option("--all", help="Also list those that have been replayed.")
    ] = False,
    config: Config = DEFAULT_CONFIG,
) -> None:
    """Show the dead letters that have not been replayed: a sample, or with --json all."""
    from stream_calib.operations.dead_letters import dead_letters

    counts: Counter[str] = Counter()
    sample = []
    for letter in dead_letters(*_installation(config), replayed_too):
        at = letter.original
        row = (letter.reason, letter.detail, at.topic(), at.partition(), at.offset())
        counts[letter.reason] += 1
        if as_json:
            print(json.dumps(dict(zip(_FIELDS, row, strict=True), truncated=letter.truncated)))
        elif counts[letter.reason] <= _SHOWN_PER_REASON:
            sample.append(row)
    if sample:
        print_table(_FIELDS, sorted(sample, key=lambda row: row[0]), right=_FIELDS[3:])
        print()
        print_table(
            ("reason", "count"), [(r, f"{n:,}") for r, n in counts.items()], right=["count"]
        )
    if not counts:
        note("There are no dead letters.")


@app.command()
def replay(config: Config = DEFAULT_CONFIG) -> None:
    """Have the workers read the dead letters again. Each is replayed once."""
    from stream_calib.operations.dead_letters import replay_dead_letters

    moved, truncated = replay_dead_letters(*_installation(config))
    print(f"Replayed {moved:,} dead letters.")
    if moved:
        note("The workers read them next. Those that are still bad become dead letters again.")
    if truncated:
        note(
            f"{truncated:,} were cut short for their size, and must be sent again by their "
            "source. `dead-letters list --all` gives their offsets."
        )


def _installation(config: Path) -> tuple["Cluster", "TopicLayout"]:
    from stream_calib.broker.cluster import Cluster
    from stream_calib.topics.layout import TopicLayout

    settings = settings_for_command(config, None)
    return Cluster(settings.kafka), TopicLayout(settings)
