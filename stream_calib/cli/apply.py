"""`apply`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stream_calib.cli.file_options import with_read_options
from stream_calib.cli.options import (
    DEFAULT_CONFIG,
    Config,
    RegistryLocation,
    RegistryVersion,
    parse_time,
)
from stream_calib.cli.printing import note, progress_bar
from stream_calib.cli.registry_access import registry_version
from stream_calib.errors import StreamCalibError
from stream_calib.files.options import ReadOptions

if TYPE_CHECKING:
    from stream_calib.batch.applying import ApplySummary

app = typer.Typer()


@app.command()
@with_read_options
def apply(
    *,
    file: Annotated[Path, typer.Argument(help="A file of raw scores.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the three tables.")],
    number: RegistryVersion = None,
    as_of: Annotated[
        str | None, typer.Option(metavar="TIME", help="What the clock says, in place of now.")
    ] = None,
    suppressions: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Opt-outs: customer_id,action,event_time.")
    ] = None,
    config: Config = DEFAULT_CONFIG,
    registry: RegistryLocation = None,
    options: ReadOptions,
) -> None:
    """Do the workers' job on a file: write calibrated.csv, segments.csv and rejected.csv."""
    from dataclasses import replace

    from stream_calib.batch.applying import NothingUsable, add_suppressions, apply_file
    from stream_calib.batch.job import Job
    from stream_calib.settings import DEFAULT_MAX_FUTURE, optional_settings
    from stream_calib.times import wall_clock

    now = parse_time("--as-of", as_of) if as_of else wall_clock()
    settings = optional_settings(config)
    version = registry_version(config, registry, number)
    max_future = settings.sources[0].max_future if settings else DEFAULT_MAX_FUTURE
    job = Job(version, now, max_future, settings.join.retention if settings else None)
    if suppressions:
        own = {k: v for k, v in options.columns.items() if k == "action"}
        later = add_suppressions(job, suppressions, replace(options, columns=own, constants={}))
        if later:
            note(f"{later:,} rows of {suppressions} lie in the future, and were left out.")
    try:
        with progress_bar(f"Applying version {version.number}") as show:
            columns = {k: v for k, v in options.columns.items() if k != "action"}
            summary = apply_file(job, file, replace(options, columns=columns), out, show)
    except NothingUsable as failure:
        count = failure.summary.rejected.total()
        causes = "; ".join(_causes(failure.summary))
        raise StreamCalibError(f"All {count:,} rows of {file} were rejected: {causes}") from None
    for cause in _causes(summary):
        note(f"Rejected {cause}")
    note(
        f"Wrote {summary.calibrated:,} calibrated scores, {summary.segment_records:,} segment "
        f"records and {summary.rejected.total():,} rejected rows to {out}, "
        f"under registry version {version.number}."
    )


def _causes(summary: "ApplySummary") -> list[str]:
    return [
        f"{summary.rejected[reason]:,} as {reason} (line {first.origin}: {first.detail})"
        for reason, first in summary.examples.items()
    ]
