"""Each segment's size, its members, and who has entered or left."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from confluent_kafka import Message

from stream_calib.broker.cluster import Cluster, TopicPartition
from stream_calib.broker.log_reader import existing_partitions, read_partitions, read_topic
from stream_calib.columns import texts
from stream_calib.events import MembershipChanges, SegmentScores
from stream_calib.operations.outputs import open_output
from stream_calib.operations.state_reader import read_state
from stream_calib.registry.versions import Version
from stream_calib.segments.cuts import rank_order
from stream_calib.segments.describing import cut_rule
from stream_calib.segments.plan import Catalog, segment_fingerprints
from stream_calib.segments.state import MEMBER
from stream_calib.settings import Settings
from stream_calib.store.hashing import hash_texts
from stream_calib.store.table import item_of
from stream_calib.topics.layout import TopicLayout


@dataclass(frozen=True)
class Audience:
    segment: str
    rule: str
    size: int
    combined: int
    cut: float | None
    """The least probability of a member."""
    expected_conversions: float
    expected_value: float | None
    is_current: bool
    """False until the workers have brought it under the registry version."""


def audiences(settings: Settings, version: Version, now: int) -> list[Audience]:
    cluster, catalog = Cluster(settings.kafka), Catalog()
    numbers = catalog.segments.add(texts(version.segments_by_name))
    count = len(catalog.segments)
    size, combined, conversions = np.zeros((3, count))
    cut = np.full(count, np.inf)
    definitions = segment_fingerprints(version, settings.join.retention)
    behind: set[str] = set()
    for tp in existing_partitions(cluster, TopicLayout(settings).changelog):
        state = read_state(cluster, tp, catalog)
        table, metadata = state.candidates, state.metadata
        segment = item_of(table.keys)
        counts = table.is_filled() & (table["expires_at"] >= now) & (segment < count)
        member = counts & (table["flags"] & MEMBER > 0)
        combined += np.bincount(segment[counts], minlength=count)
        size += np.bincount(segment[member], minlength=count)
        conversions += np.bincount(segment[member], table["probability"][member], count)
        np.minimum.at(cut, segment[member], table["probability"][member])
        behind |= {name for name, _ in definitions.items() - metadata.fingerprints.items()}
        behind |= metadata.sweeping | metadata.recutting
    found = [
        Audience(
            segment=each.name,
            rule=cut_rule(each),
            size=int(size[at]),
            combined=int(combined[at]),
            cut=float(cut[at]) if size[at] else None,
            expected_conversions=float(conversions[at]),
            expected_value=None if each.value is None else each.value * float(conversions[at]),
            is_current=each.name not in behind,
        )
        for each, at in zip(version.segments_by_name.values(), numbers, strict=True)
    ]
    return sorted(found, key=lambda each: each.segment)


def export_table(
    settings: Settings, version: Version, name: str, since: int | None, now: int
) -> tuple[dict[str, Any], bool]:
    """The ranked members, or the changes since a time; and whether none can be missing."""
    if since is not None:
        changes, is_whole = changes_since(settings, name, since)
        if not len(changes):  # A segment that was removed still has those who left it.
            version.segment(name)
        return vars(changes), is_whole
    records = members(settings, version.segment(name).name, now)
    columns = {key: column for key, column in vars(records).items() if key != "member"}
    return {"rank": np.arange(1, len(records) + 1)} | columns, True


def members(settings: Settings, name: str, now: int) -> SegmentScores:
    """From the first in rank to the last."""
    topic, reader = open_output(settings, "segments")
    newest: dict[bytes | None, Message] = {}
    for messages in read_topic(settings.kafka, topic):
        newest.update((message.key(), message) for message in _of_segment(messages, name))
    records: SegmentScores = reader.columns([each for each in newest.values() if each.value()])
    records = records.take(records.member & (records.expires_at >= now))
    if not len(records):
        return records
    return records.take(rank_order(records.probability, hash_texts(records.customer_id)))


def changes_since(settings: Settings, name: str, since: int) -> tuple[MembershipChanges, bool]:
    """The last change of each customer who is not as they were; and whether none can be missing."""
    topic, reader = open_output(settings, "membership")
    cluster = Cluster(settings.kafka)
    partitions = existing_partitions(cluster, topic)
    trimmed = {tp for tp, start in cluster.starts(partitions).items() if start}
    parts = [reader.columns([])]
    for messages in read_partitions(cluster, partitions):
        if trimmed:
            trimmed -= {TopicPartition.of(m) for m in messages if m.timestamp()[1] <= since}
        events: MembershipChanges = reader.columns(_of_segment(messages, name))
        parts.append(events.take(events.changed_at >= since))
    changes = MembershipChanges.concat(parts)
    # Changes alternate, so an even number of them cancels out.
    _, from_end, count = np.unique(changes.customer_id[::-1], return_index=True, return_counts=True)
    net = changes.take(len(changes) - 1 - from_end[count % 2 == 1])
    return net.take(np.lexsort((net.changed_at, net.change))), not trimmed


def _of_segment(messages: list[Message], name: str) -> list[Message]:
    prefix = f"{name}/".encode()
    return [message for message in messages if (message.key() or b"").startswith(prefix)]
