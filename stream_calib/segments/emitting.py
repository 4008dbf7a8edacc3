"""Compares what is true now with what was last emitted, and says the difference."""

from dataclasses import dataclass, field, replace

import numpy as np

from stream_calib.columns import Bools, Hashes, Ints
from stream_calib.events import MembershipChanges, SegmentScores
from stream_calib.segments.evaluating import Combined, evaluate
from stream_calib.segments.holding import HELD, held_flags, reasons_held
from stream_calib.segments.metadata import MembershipRules
from stream_calib.segments.plan import Plan
from stream_calib.segments.state import EMITTED, MEMBER, State
from stream_calib.store.hashing import mix
from stream_calib.store.table import customer_of, item_of

_REASONS = np.array([b"score", b"cut", b"expired", b"registry", b"suppressed"])
BY_SCORE, BY_CUT, BY_EXPIRY, BY_REGISTRY, BY_OPT_OUT = range(len(_REASONS))
_CHANGES = np.array([b"left", b"entered"])


@dataclass
class Outbox:
    """Events in the order in which they must be written."""

    wants_membership: bool = True
    records: list[SegmentScores] = field(default_factory=list)
    """A NaN probability stands for a tombstone."""
    membership: list[MembershipChanges] = field(default_factory=list)


def refresh(
    state: State,
    rules: MembershipRules,
    pairs: Hashes,
    reason: Ints | int,
    now: int,
    outbox: Outbox,
    holds_entries: bool = False,
) -> Combined:
    """Bring distinct pairs of customer and segment up to date; return those that changed."""
    plan, store, table = rules.plan, state.store, state.candidates
    found = evaluate(plan, store, customer_of(pairs), item_of(pairs), now)
    combined = found.probability >= 0
    if combined.all():
        rows = table.add(pairs)
    else:
        rows = np.empty(len(pairs), dtype=np.int64)
        rows[combined], rows[~combined] = table.add(pairs[combined]), table.find(pairs[~combined])
    before = table["flags"].take(rows)
    hashes = store.customers.hashes.take(found.customer)
    member = rules.members(found.segment, found.probability, hashes, (before & MEMBER) > 0)
    emitted = member | (combined & plan.emits_all.take(found.segment))
    flags = member * np.uint8(MEMBER) | emitted * np.uint8(EMITTED)
    digest = _digest(plan, found) * combined
    differs = digest != table["digest"].take(rows)
    expires_at = found.expires_at
    if holds_entries or before.max() > MEMBER | EMITTED:
        earlier = reasons_held(before)
        reason = np.where((earlier < 0) | differs | (reason == BY_REGISTRY), reason, earlier)
        is_held = holds_entries & ((flags & ~before) > 0)
        flags = np.where(is_held, flags & before, flags) | held_flags(is_held, reason)
        member, emitted = (flags & MEMBER) > 0, (flags & EMITTED) > 0
        expires_at = np.where(is_held, HELD, expires_at)

    changed = (differs | (flags != before)).nonzero()[0]
    table.write(
        rows.take(changed),
        {
            "probability": found.probability.take(changed),
            "digest": digest.take(changed),
            "expires_at": expires_at.take(changed),
            "flags": flags.take(changed),
        },
    )
    is_news = differs | (((flags ^ before) & (MEMBER | EMITTED)) > 0)
    told = (is_news & (((flags | before) & EMITTED) > 0)).nonzero()[0]
    if len(told):
        records = found.take(told).records(plan, store, member.take(told))
        kept = np.where(emitted.take(told), records.probability, np.nan)
        outbox.records.append(replace(records, probability=kept))
        moved = ((flags ^ before).take(told) & MEMBER) > 0
        if outbox.wants_membership and moved.any():
            reasons = np.broadcast_to(reason, len(pairs))[told]
            outbox.membership.append(_membership(records, moved, reasons, now))
    return replace(found, expires_at=expires_at).take(changed)


def _digest(plan: Plan, found: Combined) -> Hashes:
    """A hash of each record's fields, which takes a fifth of their memory."""
    worth = np.where(plan.value >= 0, plan.value, -1.0).take(found.segment)
    worth = np.where(worth >= 0, worth * found.probability, worth)
    digest = mix(found.probability.view(np.uint64))
    for column in (found.raw_score, found.event_time, found.expires_at, worth):
        digest = mix(digest + column.view(np.uint64))
    return digest


def _membership(records: SegmentScores, moved: Bools, reasons: Ints, now: int) -> MembershipChanges:
    rows = moved.nonzero()[0]
    return MembershipChanges(
        segment=records.segment.take(rows),
        customer_id=records.customer_id.take(rows),
        change=_CHANGES.take(records.member.take(rows)),
        reason=_REASONS.take(reasons.take(rows)),
        probability=records.probability.take(rows),
        registry_version=records.registry_version.take(rows),
        changed_at=np.full(len(rows), now),
    )
