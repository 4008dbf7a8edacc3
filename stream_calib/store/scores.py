"""The raw scores and opt-outs that are held, merged so that their order of arrival has no say."""

import numpy as np

from stream_calib.columns import Bools, Floats, Hashes, Ints
from stream_calib.store.arrays import distinct, run_starts
from stream_calib.store.index import TextIndex
from stream_calib.store.table import StateTable, customer_of, item_of, pair
from stream_calib.store.updates import ERASURE, FIRST_SCORED, SUPPRESSION, Updates

NO_TIME = -(2**62)


class ScoreStore:
    def __init__(self) -> None:
        self.customers = TextIndex()
        self.scores = StateTable({"score": np.float64("nan"), "event_time": np.int64(NO_TIME)})
        self.has_opt_outs = False
        """False spares a look-up per customer."""

    def merge_scores(self, customer: Ints, updates: Updates) -> None:
        if self.has_opt_outs:
            later = updates.event_time > self.erased_until(customer)
            customer, updates = customer[later], updates.take(later)
        if not updates.class_count.any():
            self._keep_newest(customer, updates, 1)
            return
        for count in distinct(updates.class_count):
            rows = updates.class_count == count
            self._keep_newest(customer[rows], updates.take(rows), max(int(count), 1))

    def merge_opt_outs(self, customer: Ints, updates: Updates) -> bool:
        """Return whether a customer was erased."""
        self.has_opt_outs = True
        written = self._keep_newest(customer, updates, 1)
        changed = self.scores.keys[written]
        erased = customer_of(changed[item_of(changed) == ERASURE])
        if len(erased):
            rows = self.rows_of(self.scores, erased)
            keys = self.scores.keys[rows]
            old = self.scores["event_time"][rows] <= self.erased_until(customer_of(keys))
            self.scores.clear(rows[old & (item_of(keys) >= FIRST_SCORED)])
        return len(erased) > 0

    def is_suppressed(self, customer: Ints) -> Bools:
        suppressed: Bools = self.scores["score"][self._rows(customer, SUPPRESSION)] == 1
        return suppressed

    def erased_until(self, customer: Ints) -> Ints:
        times: Ints = self.scores["event_time"][self._rows(customer, ERASURE)]
        return times

    def rows_of(self, table: StateTable, customer: Ints) -> Ints:
        """The filled rows of some customers. A scan, so that no index by customer costs memory."""
        wanted = np.zeros(len(self.customers), dtype=np.bool_)
        wanted[customer] = True
        rows = wanted.take(customer_of(table.keys)).nonzero()[0]
        return rows[table.is_filled(rows)]

    def note_loaded(self, keys: Hashes) -> None:
        self.has_opt_outs |= bool((item_of(keys) < FIRST_SCORED).any())

    def _rows(self, customer: Ints, series: int) -> Ints:
        return self.scores.find(pair(customer, np.full(len(customer), series)))

    def _keep_newest(self, customer: Ints, updates: Updates, width: int) -> Ints:
        """Merge events of `width` rows each: the later wins, and then the greater scores."""
        rows = self.scores.add(pair(customer, updates.series)).reshape(-1, width)
        score, time = updates.score.reshape(-1, width), updates.event_time[::width]
        held_time = self.scores["event_time"].take(rows[:, 0])
        wins = time > held_time
        tied = (time == held_time).nonzero()[0]
        if len(tied):
            wins[tied] = _greater(score[tied], self.scores["score"][rows[tied]])
        wins[_beaten_in_batch(rows[:, 0], time, score)] = False
        winners = wins.nonzero()[0]
        written = rows.take(winners, axis=0).ravel()
        self.scores.write(
            written,
            {
                "score": score.take(winners, axis=0).ravel(),
                "event_time": time.take(winners).repeat(width),
            },
        )
        return written


def _greater(left: Floats, right: Floats) -> Bools:
    """Compare rows by their first difference."""
    at = np.arange(len(left)), (left != right).argmax(axis=1)
    greater: Bools = left[at] > right[at]
    return greater


def _beaten_in_batch(row: Ints, time: Ints, score: Floats) -> Ints:
    ordered = np.sort(row)
    repeated = ordered[~run_starts(ordered)]
    if not len(repeated):
        return repeated
    rivals = (repeated.take(repeated.searchsorted(row), mode="clip") == row).nonzero()[0]
    best_first = rivals[np.lexsort((*score[rivals].T[::-1], time[rivals], row[rivals]))[::-1]]
    beaten: Ints = best_first[~run_starts(row[best_first])]
    return beaten
