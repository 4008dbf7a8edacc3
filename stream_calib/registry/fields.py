"""The kinds of value in a registry entry, and the check of a table of them."""

from collections.abc import Collection, Mapping
from dataclasses import fields
from functools import cache
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from stream_calib.columns import MAX_TEXT_BYTES
from stream_calib.errors import did_you_mean
from stream_calib.settings import describe_invalid
from stream_calib.times import parse_duration

_Checked = TypeVar("_Checked")


def _name(value: object) -> str:
    if isinstance(value, float):
        raise ValueError('write it in quotes, such as "3.10": as numbers, 3.10 and 3.1 are equal')
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError("must be text in quotes")
    text = str(value)
    if not 0 < len(text.encode()) <= MAX_TEXT_BYTES or "\0" in text:
        raise ValueError(f"must be 1 to {MAX_TEXT_BYTES} bytes of text, with no NUL")
    return text


Name = Annotated[str, BeforeValidator(_name)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Probability = Annotated[Number, Field(ge=0, le=1)]
Coefficient = Annotated[Number, Field(ge=-1e100, le=1e100)]
Duration = Annotated[int, BeforeValidator(parse_duration)]
"""Milliseconds."""


def refuse_unknown_keys(values: Mapping[str, Any], known: Collection[str]) -> None:
    for key in values:
        if key not in known:
            hint = did_you_mean(key, known) or f" The keys are {', '.join(known)}."
            raise ValueError(f"unknown key {key!r}.{hint}")


@cache
def _validator(kind: type) -> tuple[TypeAdapter[Any], list[str]]:
    return TypeAdapter(kind), [each.name for each in fields(kind)]


def checked(kind: type[_Checked], values: Mapping[str, Any]) -> _Checked:
    adapter, known = _validator(kind)  # type: ignore[arg-type]
    refuse_unknown_keys(values, known)
    try:
        found: _Checked = adapter.validate_python(values)
    except ValidationError as error:
        raise ValueError(describe_invalid(error).replace("a valid tuple", "a list")) from None
    return found
