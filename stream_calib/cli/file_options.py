"""The options of every command that reads a table."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer

from stream_calib.errors import UsageError
from stream_calib.files.options import DateNumbers, DateOrder, DecimalMark, ReadOptions


def _read_options(
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="OURS=THEIRS", help="Read one of our columns from one of the file's."),
    ] = None,
    constant: Annotated[
        list[str] | None,
        typer.Option(metavar="OURS=VALUE", help="Give a column one value in every row."),
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(metavar="NAME", help="The encoding of text, if not UTF-8.")
    ] = None,
    date_order: Annotated[
        DateOrder | None, typer.Option(help="How to read a date such as 03/04/2026.")
    ] = None,
    date_numbers: Annotated[
        DateNumbers | None, typer.Option(help="How to read a time such as 46085.")
    ] = None,
    decimal: Annotated[
        DecimalMark | None, typer.Option(help="The decimal mark in an amount such as 1,234.")
    ] = None,
) -> ReadOptions:
    columns, constants = option_pairs("--column", column), option_pairs("--constant", constant)
    return ReadOptions(columns, constants, encoding, date_order, date_numbers, decimal)


def option_pairs(option: str, texts: list[str] | None) -> dict[str, str]:
    pairs = {}
    for text in texts or ():
        ours, _, theirs = (part.strip() for part in text.partition("="))
        if not theirs or ours in pairs:
            raise UsageError(f"{option} {text}: write OURS=THEIRS, once for each of our columns.")
        pairs[ours] = theirs
    return pairs


def option_words(options: ReadOptions) -> list[str]:
    """The command line that gives these options."""
    words = []
    for name, value in vars(options).items():
        if isinstance(value, dict):
            words += [w for k, v in value.items() for w in (f"--{name[:-1]}", f"{k}={v}")]
        elif value:
            words += [f"--{name.replace('_', '-')}", value]
    return words


def with_read_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show a command's `options: ReadOptions` parameter as --column, --encoding and the rest.

    Put it below `@app.command()`.
    """
    added = inspect.signature(_read_options).parameters
    own = [
        each for each in inspect.signature(command).parameters.values() if each.name != "options"
    ]
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*own, *added.values())]

    @wraps(command)
    def with_options(**given: Any) -> None:
        options = _read_options(**{name: given.pop(name) for name in added})
        command(**given, options=options)

    with_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_options.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_options
