"""Counts what a reader had to leave out."""

from collections.abc import Callable
from typing import TypeVar

from stream_calib.columns import Columns
from stream_calib.errors import StreamCalibError
from stream_calib.evaluation.cohorts import EVERYONE, Cohort
from stream_calib.times import format_time

_EXAMPLES = 3
Rows = TypeVar("Rows", bound=Columns)


class Tally:
    def __init__(self, source: object, note: Callable[[str], None]) -> None:
        self.has_rows = False
        """Whether any row was good, be it of the cohort or not."""
        self._source, self._note = source, note
        self._count = 0
        self._examples: list[str] = []

    def leave_out(self, place: str, cause: str) -> None:
        self._count += 1
        if len(self._examples) < _EXAMPLES:
            self._examples.append(f"{place}: {cause}")

    def report(self) -> None:
        """Note the bad rows, or raise where there were no others."""
        if not self._count:
            return
        if not self.has_rows:
            raise StreamCalibError(f"No row of {self._source} can be used. {self._examples[0]}.")
        rows = "1 bad row" if self._count == 1 else f"{self._count:,} bad rows"
        self._note(f"Left out {rows} of {self._source}{', such as' * (self._count > _EXAMPLES)}:")
        for example in self._examples:
            self._note(f"  {example}")


def nothing(cohort: Cohort, since: int | None) -> str:
    """The words for an empty selection."""
    start = "no rows" if since is None else f"no scores from {format_time(since)} on"
    return start if cohort == EVERYONE else f"{start} of {cohort}"
