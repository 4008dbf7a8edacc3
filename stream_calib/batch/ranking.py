"""Every customer of a segment at once, so that the ranking and its cut are exact."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from stream_calib.columns import Bools, Columns, Floats, Ints
from stream_calib.events import SegmentScores
from stream_calib.registry.entries import Segment
from stream_calib.segments.contests import NO_CLAIM
from stream_calib.segments.control import SAMPLE_SALT, in_share, is_withheld
from stream_calib.segments.cuts import rank_order, wanted_size
from stream_calib.segments.evaluating import Combined, evaluate
from stream_calib.segments.plan import Plan
from stream_calib.store.arrays import distinct
from stream_calib.store.scores import ScoreStore
from stream_calib.store.table import customer_of, item_of

_SLICE = 1 << 16


@dataclass(frozen=True)
class Ranking(Columns):
    """A segment's combined customers, the best first."""

    customer: Ints
    probability: Floats
    member: Bools
    withheld: Bools


class Ranker:
    """The store holds `held_share` of all customers, and `kept_share` of those are ranked."""

    def __init__(
        self, plan: Plan, store: ScoreStore, now: int, held_share: float = 1, kept_share: float = 1
    ) -> None:
        self.plan, self.store = plan, store
        self.held_share, self.share = held_share, held_share * kept_share
        self._now, self._kept_share = now, kept_share
        self._winners: dict[str, Ints] = {}

    def ranking(self, segment: Segment) -> Ranking:
        customers = self._scored(segment)
        if segment.group:
            winner = self._winners_of(segment.group)
            customers = customers[winner.take(customers) == self.plan.numbers[segment.name]]
        probability = self._probability(segment, customers)
        customers, probability = customers[probability >= 0], probability[probability >= 0]
        order = rank_order(probability, self.store.customers.hashes.take(customers))
        customers, probability = customers.take(order), probability.take(order)
        top_n = segment.top_n and max(1, round(segment.top_n * self.share))
        member = np.arange(len(order)) < wanted_size(replace(segment, top_n=top_n), len(order))
        withheld = np.zeros(len(order), dtype=np.bool_)
        if segment.control_share:
            withheld = is_withheld(segment, self.store.customers.texts(customers))
        member &= probability >= (segment.min_probability or 0)
        return Ranking(customers, probability, member, withheld)

    def records(self, segment: Segment, ranking: Ranking) -> Iterator[SegmentScores]:
        for start, found in self._evaluated(segment, ranking.customer):
            yield found.records(self.plan, self.store, ranking.member[start : start + _SLICE])

    def evaluations(self, names: Iterable[str]) -> int:
        """How many scores feed those of these segments that the plan has."""
        (_, ends), segments = self._by_series, self.plan.version.segments_by_name
        series = (
            each for name in names if name in segments for each in self._feeding(segments[name])
        )
        return sum(int(ends[each] - ends[each - 1]) for each in series)

    @cached_property
    def _by_series(self) -> tuple[Ints, Ints]:
        """The store's rows by series, and where each series ends. Those not kept count as 0."""
        count, keys = len(self.plan.catalog.series), self.store.scores.keys
        series = item_of(keys).astype(np.min_scalar_type(count))
        if self._kept_share < 1:
            ids = self.store.customers.texts(np.arange(len(self.store.customers)))
            series *= in_share(ids, SAMPLE_SALT, self._kept_share).take(customer_of(keys))
        return series.argsort(kind="stable"), np.bincount(series, minlength=count).cumsum()

    def _feeding(self, segment: Segment) -> set[int]:
        first = self.plan.inputs.start[self.plan.numbers[segment.name]]
        return set(
            self.plan.live_series[:, first : first + len(segment.inputs)].ravel().tolist()
        ) - {0}

    def _scored(self, segment: Segment) -> Ints:
        order, ends = self._by_series
        parts = (order[ends[each - 1] : ends[each]] for each in self._feeding(segment))
        return distinct(
            customer_of(self.store.scores.keys.take(np.concatenate([order[:0], *parts])))
        )

    def _winners_of(self, group: str) -> Ints:
        """Each customer's segment of the group, or 0."""
        if group not in self._winners:
            best = np.full(len(self.store.customers), NO_CLAIM)
            winner = np.zeros(len(best), dtype=np.min_scalar_type(len(self.plan.names)))
            for segment in self.plan.version.groups[group]:
                customers, number = self._scored(segment), self.plan.numbers[segment.name]
                probability = self._probability(segment, customers)
                claim = self.plan.contests.claims(np.full(len(customers), number), probability)
                wins = claim > best.take(customers)
                best[customers[wins]], winner[customers[wins]] = claim[wins], number
            self._winners[group] = winner
        return self._winners[group]

    def _probability(self, segment: Segment, customers: Ints) -> Floats:
        parts = (found.probability for _, found in self._evaluated(segment, customers))
        return np.concatenate([np.zeros(0), *parts])

    def _evaluated(self, segment: Segment, customers: Ints) -> Iterator[tuple[int, Combined]]:
        for start in range(0, len(customers), _SLICE):
            some = customers[start : start + _SLICE]
            number = np.full(len(some), self.plan.numbers[segment.name])
            yield start, evaluate(self.plan, self.store, some, number, self._now)
