"""Finds the offsets that a worker cannot go on from, and sets them anew when told to."""

from typing import NamedTuple

from confluent_kafka import ConsumerGroupTopicPartitions, KafkaError, KafkaException

from stream_calib.broker.cluster import Cluster, Offsets, Place, to_client
from stream_calib.broker.faults import explained
from stream_calib.broker.log_reader import existing_places
from stream_calib.errors import StreamCalibError
from stream_calib.settings import Settings
from stream_calib.topics.layout import Layout
from stream_calib.topics.marks import read_marks


class Gap(NamedTuple):
    place: Place
    start: int
    end: int


def gaps(cluster: Cluster, layout: Layout, stage: str) -> list[Gap]:
    places = [place for topic in layout.topics_read[stage] for place in cluster.places(topic)]
    started = read_marks(cluster, layout).started
    starts, offsets = cluster.starts(places), cluster.group_offsets(layout.group(stage), places)
    ends = cluster.ends(places)
    return [
        Gap(place, starts[place], ends[place])
        for place in places
        if (place in started or place in offsets)
        and not starts[place] <= offsets.get(place, -1) <= ends[place]
    ]


def mend_offsets(settings: Settings, latest: bool) -> Offsets:
    """The shuffle always goes on from its start, since joining a score again changes nothing."""
    cluster, layout = Cluster(settings.kafka), Layout(settings)
    existing_places(cluster, layout.marks)
    moved: Offsets = {}
    for stage in layout.topics_read:
        offsets = {
            place: end if latest and place.topic in layout.inputs else start
            for place, start, end in gaps(cluster, layout, stage)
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
