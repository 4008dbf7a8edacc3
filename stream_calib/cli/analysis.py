"""The data scientist's loop: label, report, fit, refit."""

import typer

from stream_calib.cli.fit import fit
from stream_calib.cli.label import label
from stream_calib.cli.refit import refit
from stream_calib.cli.report import report

app = typer.Typer(no_args_is_help=True)
for _command in (label, report, fit, refit):
    app.command()(_command)
