"""A column of times. The whole file settles in which order its dates are written."""

import re
from contextlib import suppress
from decimal import Decimal
from functools import cached_property

import numpy as np

from stream_calib.columns import Bools, Ints, Texts
from stream_calib.files.numbers import Ambiguous, Survey, plain_floats
from stream_calib.files.options import ReadOptions
from stream_calib.times import format_time, parse_iso
from stream_calib.wire.dates import ORDERS, iso_times, time_readings
from stream_calib.wire.values import EARLIEST, LATEST, epoch_to_millis, epochs_to_millis

_SPREADSHEET_EPOCH = parse_iso("1899-12-30")
_SPREADSHEET_DAYS = range(30_000, 80_000)
"""1982 to 2119 as days in a spreadsheet, but the first day of 1970 as epoch seconds."""

_NUMBER = re.compile(r"-?\d{1,19}(?:\.\d+)?(?P<exponent>e\+?\d\d?)?", re.A | re.I)
_COMPACT = re.compile(r"((?:19|20)\d{6})(\d{6})?", re.A)


class TimeReader:
    def __init__(self, options: ReadOptions, survey: Survey) -> None:
        self._options, self._survey = options, survey

    def read(self, cells: Texts, *, from_spreadsheet: bool) -> tuple[Ints, Bools]:
        """Return epoch milliseconds, and which cells are not a time."""
        starts_run = np.ones(len(cells), dtype=np.bool_)
        starts_run[1:] = cells[1:] != cells[:-1]
        runs = cells[starts_run]
        times, done = iso_times(runs)
        if not done.any() and (epochs := self._epoch_times(runs)) is not None:
            times, done = epochs, ~done
        if not done.all():
            rest = np.flatnonzero(~done)
            distinct, index = np.unique(runs[rest], return_inverse=True)
            values = [self._choose(cell, from_spreadsheet) for cell in distinct.tolist()]
            times[rest] = np.array([value or 0 for value in values])[index]
            done[rest] = np.array([value is not None for value in values])[index]
        run = np.cumsum(starts_run) - 1
        return times[run], ~(done & (times >= EARLIEST) & (times <= LATEST))[run]

    def _epoch_times(self, cells: Texts) -> Ints | None:
        """Read a column of whole epoch times, if none can be taken for anything else."""
        numbers = plain_floats(cells) if np.strings.isdigit(cells).all() else None
        if numbers is None or self._options.date_numbers == "spreadsheet":
            return None
        if not ((numbers >= 1e8) & (numbers < 9e18) & (np.strings.str_len(cells) != 14)).all():
            return None
        return epochs_to_millis(cells.astype(np.int64))

    @cached_property
    def _orders(self) -> set[str]:
        """Those that fit every date of the file."""
        orders = set(ORDERS)
        for cells in self._survey():
            for cell in np.unique(cells[~iso_times(cells)[1]]).tolist():
                readings = time_readings(cell.decode(errors="replace").strip())
                orders.intersection_update(readings or ORDERS)
        return orders

    def _choose(self, cell: bytes, from_spreadsheet: bool) -> int | None:
        choices = self._readings(cell, from_spreadsheet)
        if self._options.date_order:
            return choices.get(self._options.date_order)
        if len(set(choices.values())) > 1:
            choices = {k: time for k, time in choices.items() if k in self._orders} or choices
        if len(set(choices.values())) > 1:
            either = " or ".join(
                f"{format_time(time)[:10]} (--date-order {order})"
                for order, time in choices.items()
            )
            raise Ambiguous(cell, f"could be {either}. Add the option that fits.")
        return next(iter(choices.values()), None)

    def _readings(self, cell: bytes, from_spreadsheet: bool) -> dict[str, int]:
        """The time that the cell means under each date order that fits it."""
        text = cell.decode(errors="replace").strip()
        if number := _NUMBER.fullmatch(text.replace(",", ".")):
            if number["exponent"] and from_spreadsheet:
                return {}  # as in 1.77262E+12: the spreadsheet has rounded the time by hours
            time = self._from_number(cell, number[0], from_spreadsheet)
            return {} if time is None else dict.fromkeys(ORDERS, time)
        return time_readings(text)

    def _from_number(self, cell: bytes, text: str, from_spreadsheet: bool) -> int | None:
        meaning, number = self._options.date_numbers, Decimal(text)
        if abs(number) >= 2**63:
            return None
        if meaning is None and (compact := _COMPACT.fullmatch(text)):
            with suppress(ValueError):
                return parse_iso(f"{compact[1]}T{compact[2] or '00'}")
        if int(number) in _SPREADSHEET_DAYS and meaning != "epoch":
            as_days = _SPREADSHEET_EPOCH + round(number * 86_400) * 1000
            if meaning == "spreadsheet":
                return as_days
            if from_spreadsheet:
                raise Ambiguous(
                    cell,
                    f"could be {format_time(as_days)} (--date-numbers spreadsheet) or seconds "
                    "into 1970 (--date-numbers epoch). Add the option that fits.",
                )
        if meaning == "spreadsheet":
            return None
        return epoch_to_millis(number)
