"""Labels scores by the outcomes that followed them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from stream_calib.columns import Bools, Ints
from stream_calib.errors import StreamCalibError
from stream_calib.evaluation.cohorts import Cohort
from stream_calib.evaluation.grouping import by_series, codes
from stream_calib.evaluation.scores import JudgedScores, LabelledScores
from stream_calib.events import Outcomes, Scores
from stream_calib.times import format_duration, format_time

_MAX_FUTURE = 3_600_000


@dataclass(frozen=True)
class Feed:
    """A file or a topic of outcomes."""

    name: str
    outcomes: Outcomes | None
    """The cohort's."""
    max_future: int = _MAX_FUTURE
    newest: int | None = None
    """The time of the newest credible outcome of any customer."""

    @classmethod
    def of(
        cls,
        name: str,
        batches: Iterable[Outcomes],
        cohort: Cohort,
        now: int,
        max_future: int = _MAX_FUTURE,
    ) -> Self:
        parts, ends = [], []
        for batch in batches:
            parts.append(batch.take(cohort.rows(batch.customer_id)))
            ends += _newest(batch, now + max_future)
        outcomes = Outcomes.concat(parts) if any(map(len, parts)) else None
        return cls(name, outcomes, max_future, max(ends, default=None))

    def reach(self, now: int) -> int:
        """How far it has got. One outcome dated in the future must not close every window."""
        ends = _newest(self.outcomes, now + self.max_future) if self.outcomes else []
        ends += [] if self.newest is None else [self.newest]
        if not ends:
            raise StreamCalibError(
                f"There is no outcome up to now in {self.name}, so no window is known to have "
                "closed. If nothing really happened, say up to when with --until TIME."
            )
        return max(ends)


def _newest(outcomes: Outcomes, latest: int) -> list[int]:
    credible = outcomes.event_time[outcomes.event_time <= latest]
    return [int(credible.max())] if len(credible) else []


def all_outcomes(feeds: Sequence[Feed]) -> Outcomes | None:
    parts = [feed.outcomes for feed in feeds if feed.outcomes]
    return Outcomes.concat(parts) if parts else None


def label_closed(
    scores: JudgedScores, feeds: Sequence[Feed], window: int, complete_until: int
) -> LabelledScores:
    """Label the scores whose windows have closed, and leave out the rest.

    A score with an early outcome waits too: labelled alone, it would inflate the observed rate.
    """
    closed = scores.take(scores.event_time <= complete_until - window)
    if not len(closed):
        raise StreamCalibError(
            f"Every window is still open: the outcomes reach {format_time(complete_until)}, less "
            f"than {format_duration(window)} after the first score, of "
            f"{format_time(scores.event_time.min())}. Wait for more outcomes or, if they are "
            "complete up to a later time, name it with --until."
        )
    label = np.zeros(len(closed), dtype=np.bool_)
    if outcomes := all_outcomes(feeds):
        label = followed_by_outcome(closed, outcomes, window)
    return LabelledScores(**vars(closed), label=label, weight=np.ones(len(closed)))


def doubts(labelled: LabelledScores, feeds: Sequence[Feed], window: int) -> Iterator[str]:
    """Signs that outcomes are missing or misspelt, which would otherwise pass for drift."""
    every = by_series(labelled.model, labelled.model_version, labelled.target)
    if barren := [series for series, rows in every if not labelled.label[rows].any()]:
        others = f" or {len(barren) - 1:,} more" if len(barren) > 1 else ""
        yield (
            f"no outcome matches a score of {barren[0]}{others}. "
            "Ids, models and targets must be spelt exactly alike."
        )
    for feed in feeds:
        if not (outcomes := feed.outcomes):
            continue
        for name in ("customer_id", "model", "target"):
            theirs, ours = getattr(outcomes, name), getattr(labelled, name)
            if len(unknown := theirs[(theirs != b"") & ~np.isin(theirs, ours)]):
                yield (
                    f"in {len(unknown):,} of the {len(outcomes):,} outcomes in {feed.name}, the "
                    f"{name} is that of no labelled score, such as {unknown[0].decode()!r}."
                )
        first = outcomes.event_time.min()
        if early := (labelled.event_time < first - window).sum():
            yield (
                f"the windows of {early:,} scores end before the first outcome in {feed.name}, "
                f"of {format_time(first)}. If earlier outcomes are missing, leave those scores "
                "out with --since."
            )


def followed_by_outcome(scores: Scores, outcomes: Outcomes, window: int) -> Bools:
    """Mark the scores with a matching outcome from their own time to `window` later, inclusive.

    An outcome without a model matches every model, and likewise without a target. One outcome
    may answer several scores.
    """
    customer, model, target = (
        codes(np.concatenate([getattr(scores, name), getattr(outcomes, name)]))
        for name in ("customer_id", "model", "target")
    )
    count = len(scores)
    followed = np.zeros(count, dtype=np.bool_)
    names_model, names_target = outcomes.model != b"", outcomes.target != b""
    for by_model in (True, False):
        for by_target in (True, False):
            chosen = (names_model == by_model) & (names_target == by_target)
            if chosen.any():
                key = codes(customer, model * by_model, target * by_target)
                followed |= _next_is_within(
                    key[:count],
                    scores.event_time,
                    key[count:][chosen],
                    outcomes.event_time[chosen],
                    window,
                )
    return followed


def _next_is_within(key: Ints, time: Ints, other_key: Ints, other_time: Ints, window: int) -> Bools:
    place = codes(np.concatenate([key, other_key]), np.concatenate([time, other_time]))
    order = np.argsort(place[len(key) :])
    found = np.searchsorted(place[len(key) :][order], place[: len(key)])
    nearest = order[np.minimum(found, len(order) - 1)]
    delay = other_time[nearest] - time
    matched: Bools = (other_key[nearest] == key) & (delay >= 0) & (delay <= window)
    return matched
