"""Keeps a worker from starting with settings that contradict what its topics already hold."""

from confluent_kafka import KafkaError

from stream_calib.broker.cluster import TIMEOUT_SECONDS, Cluster
from stream_calib.broker.faults import explained
from stream_calib.errors import StreamCalibError, Unavailable
from stream_calib.topics.layout import TopicLayout
from stream_calib.topics.marks import Marks, outputs_mark
from stream_calib.worker.runtime.registry_watcher import RegistryWatcher


def check_against_marks(
    marks: Marks, cluster: Cluster, layout: TopicLayout, versions: RegistryWatcher
) -> None:
    settings = layout.settings
    if newest := max(marks.digests, default=0):
        versions.require(newest)
        versions.verify(newest, marks.digests[newest])

    outputs = {kind: settings.output_topic(kind) for kind in ("segments", "membership")}
    outputs["format"] = settings.output.format
    if outputs == marks.outputs:
        return
    if marks.outputs and any(cluster.ends(cluster.partitions(layout.shuffle)).values()):
        for key, value in outputs.items():
            if value and value != marks.outputs[key]:
                raise StreamCalibError(
                    f"output.{key} was {marks.outputs[key] or 'false'}, and is now {value}. "
                    "Workers only emit changes, so that output would lack all that came before. "
                    "Set it back, or start over under a new `name`."
                )
    mark = outputs_mark(layout, outputs)
    errors: list[KafkaError | None] = []
    producer = cluster.new_producer(on_delivery=lambda error, _: errors.append(error))
    producer.produce(mark.topic, mark.value, mark.key, mark.partition)
    if producer.flush(2 * TIMEOUT_SECONDS):
        raise Unavailable(f"Kafka could not write to topic {mark.topic}: no answer in time.")
    for error in filter(None, errors):
        raise explained(error, f"write to topic {mark.topic}")
