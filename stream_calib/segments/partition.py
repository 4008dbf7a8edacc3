"""One join partition: live updates, and the work between them that keeps segments right."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from stream_calib.columns import Bools, Hashes, Ints
from stream_calib.events import NEVER
from stream_calib.segments import emitting
from stream_calib.segments.cuts import RankSummary, summarize_ranks
from stream_calib.segments.emitting import Outbox
from stream_calib.segments.healing import Healing, Phase
from stream_calib.segments.holding import HELD
from stream_calib.segments.metadata import MembershipRules
from stream_calib.segments.plan import Plan
from stream_calib.segments.state import INSIDE, State
from stream_calib.store.arrays import distinct
from stream_calib.store.scores import NO_TIME
from stream_calib.store.table import customer_of, item_of
from stream_calib.store.updates import FIRST_SCORED, Updates

_EXPIRY_PAUSE = 1000
"""Finding what has expired is a scan, so it runs at most this often, in milliseconds."""


class Partition:
    """The scores and segments of the customers whose ids hash to one partition.

    It emits a record only where what is true differs from what it last emitted. Only the `State`
    lasts: what remains to be done is found again from it after a restore or an undo, which is
    safe because refreshing a record that is up to date emits nothing.
    """

    stale_summaries: set[str]
    _next_cleanup: int

    def __init__(self, state: State, plan: Plan) -> None:
        self.state = state
        self.plan = plan
        self.holds_entries = False
        """While this is set, customers leave as usual, but nobody enters."""
        self._rules: MembershipRules | None = None
        self._reset_progress()

    @property
    def rules(self) -> MembershipRules:
        self.plan.sync()
        known = self._rules
        if not (
            known
            and known.metadata is self.state.metadata
            and known.plan is self.plan
            and len(known.sweeping) == len(self.plan.names)
        ):
            known = self._rules = MembershipRules(self.plan, self.state.metadata)
        return known

    @property
    def is_healed(self) -> bool:
        """Whether the plan is carried out, down to a first cut of each ranked segment."""
        return self.healing.pending <= {Phase.CROSSING}

    @property
    def is_settled(self) -> bool:
        """Whether, apart from the clock, nothing is left to do."""
        return self.healing.phase is Phase.STEADY and not self.stale_summaries

    def undo(self) -> None:
        self.state.undo()
        self._reset_progress()

    def adopt(self, plan: Plan) -> set[str]:
        """Come under a plan; return the segments that it changes or removes."""
        self.plan = plan
        metadata = self.state.metadata
        if metadata.plan == plan.digest:
            return set()
        changed = self.healing.begin(plan)
        self.stale_summaries = (self.stale_summaries | changed).intersection(plan.ranked)
        return changed & metadata.fingerprints.keys()

    def apply(self, updates: Updates, now: int, outbox: Outbox) -> None:
        store, facts = self.state.store, self.rules.plan.calibrations.facts
        is_opt_out = updates.series < FIRST_SCORED
        if is_opt_out.any():
            self._apply_opt_outs(updates.take(is_opt_out), now, outbox)
        unwanted = is_opt_out | facts.retired.take(updates.series)
        if self.plan.retention:
            unwanted |= updates.event_time < now - self.plan.retention
        if unwanted.any():
            updates = updates.take(~unwanted)
        if not len(updates):
            return
        customer = store.customers.add(updates.customer_id)
        pairs = self.plan.pairs_fed(customer, updates.series)
        self._catch_up(pairs, now, outbox)
        store.merge_scores(customer, updates)
        self._refresh(pairs, emitting.BY_SCORE, now, outbox)
        self._next_cleanup = min(self._next_cleanup, self._cleanup_time(updates.event_time))

    def has_work(self, now: int) -> bool:
        is_due = (
            now > max(self.state.next_expiry, self._expiry_rests_until) or now > self._next_cleanup
        )
        return is_due or self.healing.phase < Phase.AWAITING_CUTS

    def maintain(self, now: int, limit: int, outbox: Outbox) -> int:
        """Do one slice of the most urgent work, of about `limit` rows; return its size."""
        if now > max(self.state.next_expiry, self._expiry_rests_until):
            return self._expire(now, limit, outbox)
        if self.healing.phase is Phase.CROSSING:
            return self._cross(now, limit, outbox)
        if self.healing.phase is Phase.SWEEPING:
            pairs, effort = self.healing.sweep.next_pairs(self.rules, limit)
            self._refresh(pairs, self._overdue_reasons(pairs, now), now, outbox)
            self.healing.set_done(Phase.SWEEPING, self.healing.sweep.is_done)
            return effort
        return self._clean(now, limit)

    def take_summaries(self, names: set[str]) -> Iterator[tuple[str, RankSummary]]:
        self.stale_summaries -= names
        table, numbers = self.state.candidates, self.rules.plan.numbers
        wanted = np.zeros(len(numbers), dtype=np.bool_)
        wanted[[numbers[name] for name in names]] = True
        rows = (wanted.take(item_of(table.keys)) & table.is_filled()).nonzero()[0]
        segment = item_of(table.keys.take(rows)).astype(np.min_scalar_type(len(numbers)))
        rows = rows.take(segment.argsort(kind="stable"))
        ends = np.bincount(segment, minlength=len(numbers)).cumsum()
        for name in sorted(names):
            own = rows[ends[numbers[name] - 1] : ends[numbers[name]]]
            hashes = self.state.store.customers.hashes.take(customer_of(table.keys.take(own)))
            yield name, summarize_ranks(table["probability"].take(own), hashes)

    def _reset_progress(self) -> None:
        self.healing = Healing(self.state, self.plan)
        self.stale_summaries = set(self.plan.ranked)
        self.state.next_expiry = int(self.state.candidates["expires_at"].min())
        self._expiry_rests_until = NO_TIME
        self._next_cleanup = NEVER

    def _apply_opt_outs(self, updates: Updates, now: int, outbox: Outbox) -> None:
        state, store = self.state, self.state.store
        customer = store.customers.add(updates.customer_id)
        held = store.scores.keys[store.rows_of(store.scores, customer)]
        listed = state.candidates.keys[store.rows_of(state.candidates, customer)]
        fed = self.plan.pairs_fed(customer_of(held), item_of(held))
        pairs = distinct(np.concatenate([fed, listed]))
        # Whoever opts out now must not enter first, for a reason that was waiting its turn.
        staying = ~np.isin(customer_of(pairs), customer[updates.score == 1])
        self._catch_up(pairs[staying], now, outbox)
        if store.merge_opt_outs(customer, updates):
            state.metadata = replace(state.metadata, erasures=state.metadata.erasures + 1)
        self._refresh(pairs, emitting.BY_OPT_OUT, now, outbox)

    def _catch_up(self, pairs: Hashes, now: int, outbox: Outbox) -> None:
        """Settle what was already due, so that a live event is not given as its reason."""
        if self.healing.phase <= Phase.SWEEPING or now > self.state.next_expiry:
            rows = self.state.candidates.find(pairs)
            due = self.rules.sweeping.take(item_of(pairs)) | self._crosses(rows)
            pairs = pairs[due | (self._due_at(pairs) < now)]
            self._refresh(pairs, self._overdue_reasons(pairs, now), now, outbox)

    def _overdue_reasons(self, pairs: Hashes, now: int) -> Ints:
        rules = self.rules
        by_registry = (rules.sweeping | rules.recutting).take(item_of(pairs))
        reasons = np.where(by_registry, emitting.BY_REGISTRY, emitting.BY_CUT)
        if now > self.state.next_expiry:
            due_at = self._due_at(pairs)
            is_swept = (due_at == HELD) & rules.sweeping.take(item_of(pairs))
            reasons[(due_at < now) & ~is_swept] = emitting.BY_EXPIRY
        return reasons

    def _due_at(self, pairs: Hashes) -> Ints:
        """The time of each pair's own timer or of its contest's, whichever is the earlier."""
        table, contests = self.state.candidates, self.plan.contests
        due_at: Ints = table["expires_at"].take(table.find(pairs))
        if contests.exist:
            due_at = np.minimum(due_at, table["expires_at"][table.find(contests.deciding(pairs))])
        return due_at

    def _refresh(self, pairs: Hashes, reason: Ints | int, now: int, outbox: Outbox) -> None:
        if not len(pairs):
            return
        changed = emitting.refresh(
            self.state, self.rules, pairs, reason, now, outbox, self.holds_entries
        )
        if len(self.stale_summaries) < len(self.plan.ranked):
            touched = distinct(changed)
            ranked = touched[self.plan.is_ranked.take(touched)].tolist()
            self.stale_summaries.update(map(self.plan.names.__getitem__, ranked))

    def _crosses(self, rows: Ints | slice) -> Bools:
        table = self.state.candidates
        keys, was_member = table.keys[rows], (table["flags"][rows] & INSIDE) > 0
        segment = item_of(keys)
        hashes = self.state.store.customers.hashes.take(customer_of(keys))
        member = self.rules.members(segment, table["probability"][rows], hashes, was_member)
        crosses: Bools = (member != was_member) & self.plan.is_ranked.take(segment)
        crosses &= table["expires_at"][rows] != HELD
        return crosses

    def _cross(self, now: int, limit: int, outbox: Outbox) -> int:
        rows = self._crosses(slice(None)).nonzero()[0]
        pairs = self.state.candidates.keys[rows[:limit]]
        stale = set(self.stale_summaries)
        reasons = self._overdue_reasons(pairs, now)
        self._refresh(pairs, reasons, now, outbox)
        if now <= self.state.next_expiry and not (reasons == emitting.BY_EXPIRY).any():
            self.stale_summaries = stale  # Crossing a cut changes no probability.
        self.healing.set_done(Phase.CROSSING, len(rows) <= limit)
        return len(pairs)

    def _expire(self, now: int, limit: int, outbox: Outbox) -> int:
        table = self.state.candidates
        rows = (table["expires_at"] < now).nonzero()[0]
        if self.holds_entries:
            rows = rows[table["expires_at"].take(rows) != HELD]
        pairs = table.keys[rows[:limit]]
        pairs = pairs[: self.rules.plan.contests.affordable(item_of(pairs), limit)]
        self._refresh(pairs, self._overdue_reasons(pairs, now), now, outbox)
        if len(rows) == len(pairs):
            self.state.next_expiry = int(table["expires_at"].min())
            self._expiry_rests_until = now + _EXPIRY_PAUSE
        return len(rows) if len(rows) == len(pairs) else limit

    def _clean(self, now: int, limit: int) -> int:
        """Free the scores of retired versions and those past retention: neither counts any more."""
        table, plan = self.state.store.scores, self.rules.plan
        rows = np.empty(0, dtype=np.int64)
        self._next_cleanup = NEVER
        if plan.retention or plan.calibrations.facts.retired.any():
            series = item_of(table.keys)
            scored = table.is_filled() & (series >= FIRST_SCORED)
            gone = plan.calibrations.facts.retired.take(series)
            if plan.retention:
                gone |= table["event_time"] < now - plan.retention
            rows = (scored & gone).nonzero()[0]
            table.clear(rows[:limit])
            if len(rows) <= limit:
                self._next_cleanup = self._cleanup_time(table["event_time"][scored & ~gone])
        self.healing.set_done(Phase.CLEANING, len(rows) <= limit)
        return min(len(rows), limit)

    def _cleanup_time(self, event_times: Ints) -> int:
        """When the oldest passes retention: a little late, so that one scan finds many."""
        if not ((retention := self.plan.retention) and len(event_times)):
            return NEVER
        return int(event_times.min()) + retention + max(_EXPIRY_PAUSE, retention // 1000)
