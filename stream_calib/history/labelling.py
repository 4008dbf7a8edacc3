"""From scores and outcomes to a table of labelled scores."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream_calib.evaluation.labels import Feed, doubts, label_closed
from stream_calib.evaluation.scores import JudgedScores, LabelledScores
from stream_calib.times import format_time, wall_clock

_COLUMNS = ("customer_id", "model", "model_version", "target", "score", "event_time", "label")
_CALIBRATED_COLUMNS = ("raw_score", "probability", "threshold")


class Labeller:
    """`until` is how far the outcomes are complete; by default, as far as the slowest feed."""

    def __init__(
        self, feeds: Sequence[Feed], window: int, until: int | None, note: Callable[[str], None]
    ) -> None:
        self.feeds, self.window, self._note = feeds, window, note
        self._is_stated = until is not None
        if until is None:
            until, slowest = min((feed.reach(wall_clock()), feed.name) for feed in feeds)
            note(f"The outcomes in {slowest} reach {format_time(until)}.")
        self.until = until
        self.last_closed = until - window
        """The time of the latest score that can be labelled."""

    def label(self, scores: JudgedScores) -> LabelledScores:
        labelled = label_closed(scores, self.feeds, self.window, self.until)
        if still_open := len(scores) - len(labelled):
            advice = " If the outcomes are complete to a later time, name it with --until."
            advice = "" if self._is_stated else advice
            self._note(f"Left out {still_open:,} whose windows are still open.{advice}")
        for doubt in doubts(labelled, self.feeds, self.window):
            self._note(f"Warning: {doubt}")
        return labelled


def labelled_table(
    labelled: LabelledScores, others: Mapping[str, NDArray[Any]]
) -> dict[str, NDArray[Any]]:
    own = vars(labelled) | {"label": labelled.label.astype(np.int64), "raw_score": labelled.score}
    names = _COLUMNS if labelled.is_raw else _COLUMNS + _CALIBRATED_COLUMNS
    return {name: own[name] for name in names} | dict(others)
