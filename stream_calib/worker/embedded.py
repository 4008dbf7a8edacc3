"""Lets one worker run on librdkafka's mock cluster, for the demo. It guarantees nothing."""

from collections.abc import Collection

from stream_calib.broker.cluster import Cluster, Offsets, TopicPartition
from stream_calib.settings import KafkaSettings
from stream_calib.topics.layout import TopicLayout
from stream_calib.topics.provisioning import TopicLimits
from stream_calib.worker.monitoring.stats import WorkerStats


class EmbeddedCluster(Cluster):
    """The mock makes a topic when it is first named, keeps no group's offsets, and cannot purge."""

    def __init__(self, kafka: KafkaSettings, stats: WorkerStats) -> None:
        super().__init__(kafka)
        self._stats = stats

    def provision(self, layout: TopicLayout) -> TopicLimits:
        producer = self.new_producer(**{"allow.auto.create.topics": True})
        for topic in [*layout.inputs, *(spec.name for spec in layout.own_topics)]:
            producer.list_topics(topic, timeout=5)
        return TopicLimits(partitions=len(self.partitions(layout.shuffle)))

    def group_offsets(self, group: str, partitions: Collection[TopicPartition]) -> Offsets:
        return self._stats.stages[group.rpartition(".")[2]].offsets

    def purge(self, before: Offsets) -> None:
        return
