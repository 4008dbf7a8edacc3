"""Lets one worker run on librdkafka's mock cluster, for the demo. It guarantees nothing."""

from collections.abc import Collection

from stream_calib.broker.cluster import Cluster, Offsets, Place
from stream_calib.settings import KafkaSettings
from stream_calib.topics.layout import Layout
from stream_calib.topics.provisioning import Shape
from stream_calib.worker.monitoring.stats import Vitals


class EmbeddedCluster(Cluster):
    """The mock makes a topic when it is first named, keeps no group's offsets, and cannot purge."""

    def __init__(self, kafka: KafkaSettings, vitals: Vitals) -> None:
        super().__init__(kafka)
        self._vitals = vitals

    def provision(self, layout: Layout) -> Shape:
        producer = self.new_producer(**{"allow.auto.create.topics": True})
        for topic in [*layout.inputs, *(spec.name for spec in layout.own_topics)]:
            producer.list_topics(topic, timeout=5)
        return Shape(partitions=len(self.places(layout.shuffle)))

    def group_offsets(self, group: str, places: Collection[Place]) -> Offsets:
        return self._vitals.stages[group.rpartition(".")[2]].offsets

    def purge(self, before: Offsets) -> None:
        return
