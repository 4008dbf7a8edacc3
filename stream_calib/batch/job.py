"""All scores in one process, so that every ranking is exact."""

from collections.abc import Iterator

import numpy as np

from stream_calib.columns import Ints
from stream_calib.events import Scores, SegmentScores, Suppressions
from stream_calib.registry.entries import Segment
from stream_calib.registry.versions import Version
from stream_calib.segments.calibrating import Calibrated, calibrate
from stream_calib.segments.cuts import rank_order, wanted_size
from stream_calib.segments.evaluating import Combined, evaluate
from stream_calib.segments.plan import Catalog, Plan, is_ranked
from stream_calib.segments.validity import up_to
from stream_calib.settings import DEFAULT_MAX_FUTURE, Settings
from stream_calib.store.arrays import distinct
from stream_calib.store.scores import ScoreStore
from stream_calib.store.table import customer_of, item_of
from stream_calib.store.updates import suppression_updates

_SLICE = 1 << 16


class Job:
    def __init__(self, version: Version, now: int, settings: Settings | None) -> None:
        self._plan = Plan(version, Catalog(), settings.join.retention if settings else None)
        self._store = ScoreStore()
        self._now = now
        self._latest = now + (settings.sources[0].max_future if settings else DEFAULT_MAX_FUTURE)

    def add_scores(self, scores: Scores) -> Calibrated:
        result = calibrate(scores, self._plan.calibrations, self._latest)
        self._plan.sync()
        used = result.updates.take(self._plan.fan_out.take(result.updates.series) > 0)
        if result.updates.class_count.any():  # A class is calibrated with all of its event.
            used = result.updates
        if len(used):
            self._store.merge_scores(self._store.customers.add(used.customer_id), used)
            self._store.scores.commit()
        return result

    def add_suppressions(self, events: Suppressions) -> int:
        """Return how many are left out, as they lie in the future."""
        events, too_new = up_to(events, self._latest)
        if len(events):
            updates = suppression_updates(events)
            self._store.merge_opt_outs(self._store.customers.add(updates.customer_id), updates)
            self._store.scores.commit()
        return len(too_new)

    def segment_records(self) -> Iterator[SegmentScores]:
        """What the segments topic would hold: by segment, and then by rank."""
        plan, keys = self._plan, self._store.scores.keys
        series = item_of(keys).astype(np.min_scalar_type(len(plan.catalog.series)))
        by_series = series.argsort(kind="stable")
        ends = np.bincount(series, minlength=len(plan.catalog.series)).cumsum()
        for name, segment in sorted(plan.version.segments_by_name.items()):
            number = plan.numbers[name]
            first = plan.inputs.start[number]
            feeding = set(plan.live_series[:, first : first + len(segment.inputs)].flat) - {0}
            if feeding:
                rows = np.concatenate([by_series[ends[each - 1] : ends[each]] for each in feeding])
                yield from self._ranked(segment, distinct(customer_of(keys.take(rows))))

    def _ranked(self, segment: Segment, customers: Ints) -> Iterator[SegmentScores]:
        probability = np.concatenate(
            [each.probability for _, each in self._evaluated(segment, customers)]
        )
        customers, probability = customers[probability >= 0], probability[probability >= 0]
        order = rank_order(probability, self._store.customers.hashes.take(customers))
        if is_ranked(segment):
            members = wanted_size(segment, len(order))
        else:
            members = int(np.count_nonzero(probability >= (segment.min_probability or 0)))
        emitted = customers.take(order if segment.emit == "all" else order[:members])
        for start, found in self._evaluated(segment, emitted):
            is_member = start + np.arange(len(found)) < members
            yield found.records(self._plan, self._store, is_member)

    def _evaluated(self, segment: Segment, customers: Ints) -> Iterator[tuple[int, Combined]]:
        for start in range(0, len(customers), _SLICE):
            some = customers[start : start + _SLICE]
            number = np.full(len(some), self._plan.numbers[segment.name])
            yield start, evaluate(self._plan, self._store, some, number, self._now)
