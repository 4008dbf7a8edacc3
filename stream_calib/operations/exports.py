"""A segment's members, or who has entered or left it, from the output topics."""

import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np
from confluent_kafka import Message

from stream_calib.broker.cluster import Cluster, TopicPartition
from stream_calib.broker.log_reader import existing_partitions, read_partitions, read_topic
from stream_calib.errors import StreamCalibError
from stream_calib.events import NEVER, MembershipChanges, SegmentScores
from stream_calib.operations.outputs import open_output
from stream_calib.registry.versions import Version
from stream_calib.segments.cuts import rank_order
from stream_calib.segments.plan import Catalog, Plan
from stream_calib.settings import Settings
from stream_calib.store.hashing import hash_texts
from stream_calib.times import format_time, wall_clock
from stream_calib.topics.layout import TopicLayout
from stream_calib.topics.rank_summaries import RankSummaryTopic

_CATCH_UP_SECONDS = 2
"""Workers that keep up pass any given offset within this time."""


def members_table(settings: Settings, name: str, now: int) -> dict[str, Any]:
    """From the first in rank to the last."""
    topic, reader = open_output(settings, "segments")
    newest: dict[bytes | None, Message] = {}
    for messages in read_topic(settings.kafka, topic):
        newest.update((message.key(), message) for message in _of_segment(messages, name))
    records: SegmentScores = reader.columns([each for each in newest.values() if each.value()])
    records = records.take(records.member & (records.expires_at >= now))
    if len(records):
        records = records.take(rank_order(records.probability, hash_texts(records.customer_id)))
    columns = {key: column for key, column in vars(records).items() if key != "member"}
    return {"rank": np.arange(1, len(records) + 1)} | columns


def net_changes(settings: Settings, name: str, since: int, until: int | None) -> MembershipChanges:
    """The last change of each customer who is not, just before `until`, as they were at `since`."""
    changes, whole_from = read_changes(settings, "membership", name, since, until or NEVER)
    if whole_from > since:
        reach = (
            "nothing" if whole_from == NEVER else f"only those from {format_time(whole_from)} on"
        )
        raise StreamCalibError(
            f"Retention has deleted changes that may be of this period: a partition of the "
            f"membership topic holds {reach}. Export the whole segment, without --since."
        )
    # Changes alternate, so an even number of them cancels out.
    _, from_end, count = np.unique(changes.customer_id[::-1], return_index=True, return_counts=True)
    net = changes.take(len(changes) - 1 - from_end[count % 2 == 1])
    return net.take(np.lexsort((net.changed_at, net.change)))


def read_changes(
    settings: Settings, kind: str, name: str, since: int = 0, until: int = NEVER
) -> tuple[MembershipChanges, int]:
    """Each customer's in order; and the time from which retention has surely deleted none."""
    topic, reader = open_output(settings, kind)
    cluster = Cluster(settings.kafka)
    partitions = existing_partitions(cluster, topic)
    oldest = {tp: NEVER for tp, start in cluster.starts(partitions).items() if start}
    parts = [reader.columns([])]
    for messages in read_partitions(cluster, partitions):
        for message in messages if NEVER in oldest.values() else ():
            if oldest.get(tp := TopicPartition.of(message)) == NEVER:
                oldest[tp] = message.timestamp()[1]
        events: MembershipChanges = reader.columns(_of_segment(messages, name))
        parts.append(events.take((events.changed_at >= since) & (events.changed_at < until)))
    if NEVER in oldest.values():
        horizon = _aged_out_before(cluster, TopicLayout(settings), topic)
        oldest = {tp: horizon if at == NEVER else at for tp, at in oldest.items()}
    return MembershipChanges.concat(parts), max(oldest.values(), default=0)


def export_warnings(settings: Settings, version: Version) -> Iterator[str]:
    """Why the outputs may not yet show all that has been sent and published."""
    cluster, layout = Cluster(settings.kafka), TopicLayout(settings)
    deadline = time.monotonic() + _CATCH_UP_SECONDS
    for stage, topics in layout.topics_read.items():
        ends = cluster.ends([tp for topic in topics for tp in cluster.partitions(topic)])
        while True:
            offsets = cluster.group_offsets(layout.group(stage), ends)
            unread = sum(max(0, end - offsets.get(tp, 0)) for tp, end in ends.items())
            if not unread or time.monotonic() > deadline:
                break
            time.sleep(0.1)
        if unread:
            yield f"The workers lag: {unread:,} records wait for the {stage} stage."
    count = len(existing_partitions(cluster, layout.changelog))
    with closing(RankSummaryTopic(cluster, layout.rank_summaries, count)) as topic:
        topic.catch_up()
        if not topic.is_healed(Plan(version, Catalog(), settings.join.retention)):
            yield f"The workers have not finished healing to registry version {version.number}."


def _aged_out_before(cluster: Cluster, layout: TopicLayout, topic: str) -> int:
    """A quiet partition loses every record to age, and so none that is younger than this.

    If the installation is itself younger, somebody has deleted them, and nothing is known.
    """
    retention = int(cluster.topic_config(topic)["retention.ms"])
    marks = (each for batch in read_topic(cluster, layout.marks) for each in batch)
    started = min((each.timestamp()[1] for each in marks), default=NEVER)
    return horizon if retention >= 0 and (horizon := wall_clock() - retention) > started else NEVER


def _of_segment(messages: list[Message], name: str) -> list[Message]:
    prefix = f"{name}/".encode()
    return [message for message in messages if (message.key() or b"").startswith(prefix)]
