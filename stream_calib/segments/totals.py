"""Each segment's size and expected conversions in one partition."""

from dataclasses import dataclass

import numpy as np

from stream_calib.columns import Columns, Floats, Hashes, Ints, texts
from stream_calib.segments.control import name_hash
from stream_calib.segments.holding import HELD
from stream_calib.segments.state import MEMBER, WITHHELD, State
from stream_calib.store.table import item_of


@dataclass(frozen=True)
class Totals(Columns):
    """A row for each segment. Names and fingerprints are hashed, so that a row is small."""

    name: Hashes
    definition: Hashes
    """0 while the segment heals."""
    combined: Ints
    members: Ints
    """Without the control group, as are `conversions` and `least`."""
    control: Ints
    conversions: Floats
    least: Floats


def count_totals(state: State, now: int) -> Totals:
    """Of the segments that the state follows, by name."""
    fingerprints = state.metadata.fingerprints
    names = sorted(name for name in fingerprints if "/" not in name)
    numbers, size = state.catalog.segments.find(texts(names)), len(state.catalog.segments)
    table, healing = state.candidates, state.metadata.sweeping | state.metadata.recutting
    segment = item_of(table.keys)
    counts = table.is_filled() & ((table["expires_at"] >= now) | (table["expires_at"] == HELD))
    flags = table["flags"] * counts
    member = (flags & MEMBER).nonzero()[0]
    own, probability = segment.take(member), table["probability"].take(member)
    least = np.full(size, np.inf)
    np.minimum.at(least, own, probability)
    definitions = (0 if name in healing else name_hash(fingerprints[name]) for name in names)
    return Totals(
        name=np.fromiter(map(name_hash, names), np.uint64),
        definition=np.fromiter(definitions, np.uint64),
        combined=np.bincount(segment[counts], minlength=size).take(numbers),
        members=np.bincount(own, minlength=size).take(numbers),
        control=np.bincount(segment[flags & WITHHELD > 0], minlength=size).take(numbers),
        conversions=np.bincount(own, probability, size).take(numbers).astype(np.float64),
        least=least.take(numbers),
    )


def summed(parts: list[Totals], fingerprints: dict[str, str]) -> Totals:
    """Add up the partitions, for the names in their order. A definition must be that of all."""
    name = np.fromiter(map(name_hash, fingerprints), np.uint64)
    definition = np.fromiter(map(name_hash, fingerprints.values()), np.uint64)
    combined, members, control, agreeing = np.zeros((4, len(name)), dtype=np.int64)
    conversions, least = np.zeros(len(name)), np.full(len(name), np.inf)
    for part in parts:
        _, ours, theirs = np.intersect1d(name, part.name, return_indices=True)
        own = part.take(theirs)
        agreeing[ours] += own.definition == definition[ours]
        combined[ours] += own.combined
        members[ours] += own.members
        control[ours] += own.control
        conversions[ours] += own.conversions
        least[ours] = np.minimum(least[ours], own.least)
    definition[agreeing < len(parts)] = 0
    return Totals(name, definition, combined, members, control, conversions, least)
