"""Finds the offsets that a worker cannot go on from, and sets them anew when told to."""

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
    tp: TopicPartition
    start: int
    end: int


def gaps(cluster: Cluster, layout: TopicLayout, stage: str) -> list[Gap]:
    partitions = [tp for topic in layout.topics_read[stage] for tp in cluster.partitions(topic)]
    started = read_marks(cluster, layout).started
    starts, offsets = (
        cluster.starts(partitions),
        cluster.group_offsets(layout.group(stage), partitions),
    )
    ends = cluster.ends(partitions)
    return [
        Gap(tp, starts[tp], ends[tp])
        for tp in partitions
        if (tp in started or tp in offsets) and not starts[tp] <= offsets.get(tp, -1) <= ends[tp]
    ]


def reset_lost_offsets(settings: Settings, latest: bool) -> Offsets:
    """The shuffle always goes on from its start, since joining a score again changes nothing."""
    cluster, layout = Cluster(settings.kafka), TopicLayout(settings)
    existing_partitions(cluster, layout.marks)
    moved: Offsets = {}
    for stage in layout.topics_read:
        offsets = {
            tp: end if latest and tp.topic in layout.inputs else start
            for tp, start, end in gaps(cluster, layout, stage)
        }
        if offsets:
            _set_offsets(cluster, layout.group(stage), offsets)
        moved |= offsets
    return moved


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
