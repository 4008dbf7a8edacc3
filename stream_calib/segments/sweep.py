"""Walks a partition in slices, for the records that a registry change may have touched."""

import numpy as np

from stream_calib.columns import Hashes
from stream_calib.segments.metadata import MembershipRules
from stream_calib.segments.state import State
from stream_calib.store.table import customer_of, item_of

_SKIPS_PER_REFRESH = 10
"""About how many rows can be passed over at the cost of refreshing one."""


class Sweep:
    """First the customers who were combined, then, if need be, scores that combine only now.

    Rows that are added meanwhile come from live events, under the new plan, and need no visit.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self._candidates = len(state.candidates)
        self._rows = self._candidates + (
            len(state.store.scores) if state.metadata.backfilling else 0
        )
        self._cursor = 0

    @property
    def is_done(self) -> bool:
        return self._cursor >= self._rows

    @property
    def share_done(self) -> float:
        return self._cursor / self._rows

    def next_pairs(self, rules: MembershipRules, limit: int) -> tuple[Hashes, int]:
        """Return up to about `limit` pairs of customer and segment, and what finding them cost."""
        start, candidates = self._cursor, self._state.candidates
        contests = rules.plan.contests
        if start < self._candidates:
            keys = candidates.keys[start : self._candidates][:limit]
            is_due = rules.sweeping.take(item_of(keys))
            count = min(len(keys), contests.affordable(item_of(keys) * is_due, limit))
            self._cursor += count
            pairs = keys[:count][is_due[:count] & candidates.is_filled(slice(start, self._cursor))]
        else:
            scores = self._state.store.scores
            keys = scores.keys[start - self._candidates : self._rows - self._candidates][:limit]
            widest = int(contests.cost[rules.backfilling].max(initial=1))
            fan_out = rules.plan.fan_out.take(item_of(keys))
            fed = np.cumsum(fan_out + (fan_out > 0) * (widest - 1))
            keys = keys[: max(1, int(fed.searchsorted(limit, side="right")))]
            self._cursor += len(keys)
            pairs = rules.plan.pairs_fed(customer_of(keys), item_of(keys))
            pairs = pairs[rules.backfilling.take(item_of(pairs))]
            pairs = pairs[~candidates.is_filled(candidates.find(contests.deciding(pairs)))]
        cost = int(contests.cost.take(item_of(pairs)).sum())
        return pairs, cost + (self._cursor - start) // _SKIPS_PER_REFRESH
