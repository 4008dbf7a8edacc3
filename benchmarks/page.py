"""Fills the docs from the stored results, between `<!-- results: NAME -->` and `<!-- end -->`."""

import math
import re
import sys
import time
from pathlib import Path

from benchmarks import large, race, refit
from benchmarks.chart import draw_race
from benchmarks.findings import Findings, table, times

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"
_RACES = RESULTS / "race"
_PAGES = [ROOT / page for page in ("benchmarks/README.md", "docs/performance.md", "README.md")]
_BLOCK = re.compile(r"(<!-- results: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)

_SCORES = 200_000_000 * 20
_PARTITIONS, _WORKER_GIB, _FILLED = 48, 16, 0.7


def store(name: str, found: Findings) -> None:
    """A race is added to the earlier ones. Any other result takes the place of the last."""
    now = time.strftime("%Y-%m-%dT%H%M%S", time.gmtime())
    found.save(_RACES / f"{now}.json" if name == "race" else RESULTS / f"{name}.json")


def update(names: list[str]) -> None:
    paths = {name: RESULTS / f"{name}.json" for name in names}
    stored = {name: Findings.load(path) for name, path in paths.items() if path.exists()}
    blocks = {name: found.markdown() for name, found in stored.items()}
    races = [Findings.load(path) for path in sorted(_RACES.glob("*.json"))]
    if races:
        draw_race(races, ROOT / "docs" / "images" / "race.png")
        blocks["race"] = race.markdown(races)
    if len(races) >= race.LEAST_RACES:
        blocks["headline"] = _headline(races)
    else:
        print(f"The headline stays until {race.LEAST_RACES} races are stored.", file=sys.stderr)
    if every := [*stored.values(), *races]:
        machines = {", ".join(map(" ".join, found.machine.items())) for found in every}
        blocks["machine"] = "\n\n".join(f"{machine}." for machine in sorted(machines))
    if stored.keys() >= {"customers", "large"}:
        blocks["sizing"] = _sizing(stored)
    if stored.keys() >= {"refit", "retail"}:
        blocks["accuracy"] = refit.accuracy_table(stored["refit"], stored["retail"])
    for page in _PAGES:
        text = page.read_text()
        page.write_text(
            _BLOCK.sub(lambda m: f"{m[1]}{blocks[m[2]]}\n{m[3]}" if m[2] in blocks else m[0], text)
        )
    if missing := [name for name in names if name not in blocks]:
        print(f"No results are stored for: {', '.join(missing)}", file=sys.stderr)


def _headline(races: list[Findings]) -> str:
    peers = {"Kafka Streams": race.STREAMS, race.FLINK: [race.FLINK], race.QUIX: [race.QUIX]}

    def against(layout: str) -> str:
        leads = [
            f"{times(race.lead(races, layout, names))} {peer}"
            for peer, names in peers.items()
            if layout in race.CONTENDERS[names[0]].inputs
        ]
        return f"{', '.join(leads[:-1])} and {leads[-1]}"

    speed = min(each.median(race.row(race.OURS, "unkeyed")) for each in races) // 1000 * 1000
    return (
        f"A worker handles {speed:,.0f} events per CPU-second, exactly once. That is "
        f"{against('unkeyed')} where input is not keyed by customer, and "
        f"{against('keyed')} where it is. Each figure is the lowest of {len(races)} races."
    )


def _sizing(stored: dict[str, Findings]) -> str:
    most_customers = list(stored["customers"].rows)[-1]
    speed, run = stored["customers"].median(most_customers), stored["large"]
    held = run.median(large.LOAD, "scores")
    peak_gib = max(run.median(row, "peak_mib") for row in (large.LOAD, large.RESTORE)) / 1024
    restored = held / run.median(large.RESTORE, "seconds")
    gib, daily = _SCORES / held * peak_gib, _SCORES / 86_400
    rows = [
        ["scores held, and events a day", "200 million × 20", f"{_SCORES:,}"],
        [
            "busy cores, if spread over the day",
            f"{daily:,.0f} a second ÷ {speed:,.0f} per CPU-second",
            f"{daily / speed:.1f}",
        ],
        [
            "busy cores, if they come within an hour",
            "24 times that",
            f"{math.ceil(24 * daily / speed)}",
        ],
        [
            "memory, or scratch disk",
            f"{peak_gib:.1f} GiB for {held:,.0f} scores",
            f"{gib:,.0f} GiB",
        ],
        [
            f"workers of {_WORKER_GIB} GiB, if one may fail",
            f"each filled to {_FILLED:.0%}, and one more",
            f"{math.ceil(gib / (_FILLED * _WORKER_GIB)) + 1}",
        ],
        [
            f"restore of one of {_PARTITIONS} partitions",
            f"{_SCORES / _PARTITIONS:,.0f} scores ÷ {round(restored, -4):,.0f} a second",
            f"{_SCORES / _PARTITIONS / restored:,.0f} s",
        ],
    ]
    return table(["quantity", "worked from", "result"], rows)
