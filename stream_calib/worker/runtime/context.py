"""What the stages of one worker share."""

from dataclasses import dataclass

from stream_calib.broker.cluster import Cluster
from stream_calib.settings import Settings
from stream_calib.times import Clock
from stream_calib.topics.layout import TopicLayout
from stream_calib.topics.provisioning import TopicLimits
from stream_calib.topics.rank_summaries import RankSummaryTopic
from stream_calib.wire.outputs import EventWriter
from stream_calib.wire.schema_registry import SchemaRegistry
from stream_calib.worker.monitoring.stats import WorkerStats
from stream_calib.worker.runtime.registry_watcher import RegistryWatcher


@dataclass(frozen=True)
class Context:
    layout: TopicLayout
    cluster: Cluster
    limits: TopicLimits
    versions: RegistryWatcher
    schema_registry: SchemaRegistry | None
    stats: WorkerStats
    clock: Clock

    @property
    def settings(self) -> Settings:
        return self.layout.settings

    def open_rank_topic(self) -> RankSummaryTopic:
        return RankSummaryTopic(self.cluster, self.layout.rank_summaries, self.limits.partitions)

    def writer(self, kind: str) -> tuple[str, EventWriter] | None:
        """The topic and the encoder of an output; None if it is switched off."""
        topic = self.settings.output_topic(kind)
        if topic is None:
            return None
        return topic, EventWriter(kind, topic, self.settings.output.format, self.schema_registry)
