"""Finds the offsets that a worker cannot go on from, and sets them anew when told to."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from confluent_kafka import ConsumerGroupTopicPartitions, KafkaError, KafkaException

from stream_calib.broker.cluster import Cluster, Offsets, TopicPartition, to_client
from stream_calib.broker.faults import explained
from stream_calib.broker.log_reader import existing_partitions
from stream_calib.errors import StreamCalibError
from stream_calib.settings import Settings
from stream_calib.topics.layout import TopicLayout
from stream_calib.topics.marks import read_marks


class Gap(NamedTuple):
    group: str
    tp: TopicPartition
    start: int
    end: int


def gaps(cluster: Cluster, layout: TopicLayout) -> Iterator[Gap]:
    started = read_marks(cluster, layout).started
    for stage, topics in layout.topics_read.items():
        group, read = layout.group(stage), [tp for t in topics for tp in cluster.partitions(t)]
        starts, offsets = cluster.starts(read), cluster.group_offsets(group, read)
        ends = cluster.ends(read)
        for tp in (tp for tp in read if tp in started or tp in offsets):
            if not starts[tp] <= offsets.get(tp, -1) <= ends[tp]:
                yield Gap(group, tp, starts[tp], ends[tp])


def reset_lost_offsets(settings: Settings, latest: bool) -> Offsets:
    """The shuffle and opt-outs always go on from their start: joining again changes nothing."""
    cluster, layout = Cluster(settings.kafka), TopicLayout(settings)
    existing_partitions(cluster, layout.marks)
    skippable = set(layout.inputs) - {each.topic for each in settings.suppressions}
    by_group: dict[str, Offsets] = defaultdict(dict)
    for group, tp, start, end in gaps(cluster, layout):
        by_group[group][tp] = end if latest and tp.topic in skippable else start
    for group, offsets in by_group.items():
        _set_offsets(cluster, group, offsets)
    return {tp: at for offsets in by_group.values() for tp, at in offsets.items()}


def _set_offsets(cluster: Cluster, group: str, offsets: Offsets) -> None:
    request = ConsumerGroupTopicPartitions(group, to_client(offsets))
    (answer,) = cluster.admin.alter_consumer_group_offsets([request], request_timeout=10).values()
    try:
        errors = [each.error for each in answer.result().topic_partitions if each.error]
    except KafkaException as failure:
        errors = [failure.args[0]]
    for error in errors:
        if error.code() == KafkaError.UNKNOWN_MEMBER_ID:
            raise StreamCalibError(f"Group {group} has members. Stop all workers, and try again.")
        raise explained(error, f"set the offsets of group {group}")
