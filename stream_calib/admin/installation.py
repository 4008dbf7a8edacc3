"""An installation from outside, as the commands and the console see it."""

from collections.abc import Collection, Iterator
from math import inf
from typing import NamedTuple

from stream_calib.broker.cluster import Cluster, Offsets, TopicPartition
from stream_calib.broker.log_reader import existing_partitions, read_partitions
from stream_calib.broker.registry_store import open_registry
from stream_calib.engine.series import SeriesCalibrations, new_series_index
from stream_calib.engine.store.scores import Updates
from stream_calib.events import Attributes
from stream_calib.formats.schema_registry import open_schema_registry
from stream_calib.registry.log import Registry
from stream_calib.registry.versions import Version
from stream_calib.settings import Settings
from stream_calib.topics.dead_letters import DeadLetter
from stream_calib.topics.inputs import InputProcessor
from stream_calib.topics.lag import Positions, measure_positions, stage_offsets, stage_partitions
from stream_calib.topics.layout import TopicLayout
from stream_calib.topics.metadata import InstallationMetadata, metadata_if_any, read_metadata

_RECORDS_AT_ONCE = 2000


class Gap(NamedTuple):
    """A partition whose committed offset is lost, or lies outside what the partition holds."""

    group: str
    tp: TopicPartition
    start: int
    end: int


class Installation:
    """It only reads, and asks Kafka anew each time. No worker needs to run."""

    def __init__(self, settings: Settings, cluster: Cluster | None = None) -> None:
        self.settings, self.layout = settings, TopicLayout(settings)
        self.cluster = cluster or Cluster(settings.kafka, settings.name)

    def connect(self, timeout_seconds: float = 10.0, fail_fast: bool = False) -> None:
        self.cluster.connect(timeout_seconds, self.layout.metadata, fail_fast)

    def open_registry(self) -> Registry:
        return open_registry(self.settings.registry_location, self.settings.kafka)

    def version_in_force(self) -> Version:
        with self.open_registry() as registry:
            return registry.in_force(self.settings.registry.version)

    def metadata(self) -> InstallationMetadata:
        """Empty until a worker or a load has run."""
        return metadata_if_any(self.cluster, self.layout)

    def require_whole_state(self) -> InstallationMetadata:
        """Refuse while a command is changing the state, or has left it half changed."""
        self.connect()
        (metadata := self.metadata()).require_whole_state()
        return metadata

    def changelog_partitions(self) -> list[TopicPartition]:
        """Those of a state that is whole."""
        self.require_whole_state()
        return existing_partitions(self.cluster, self.layout.changelog)

    def positions(self, before: Positions, now: int) -> Positions:
        """Of both stages."""
        offsets: Offsets = {}
        for stage in self.layout.topics_read:
            offsets |= stage_offsets(self.cluster, self.layout, stage)
        return measure_positions(self.cluster, offsets, before, now)

    def gaps(self, remade: Collection[str] = ()) -> Iterator[Gap]:
        """Every partition of a `remade` topic counts as one."""
        cluster, layout = self.cluster, self.layout
        started = read_metadata(cluster, layout).started
        for stage in layout.topics_read:
            group, read = layout.group(stage), stage_partitions(cluster, layout, stage)
            starts, offsets = cluster.starts(read), cluster.group_offsets(group, read)
            ends = cluster.ends(read)
            for tp in read:
                is_sound = starts[tp] <= offsets.get(tp, -1) <= ends[tp]
                if tp.topic in remade or (not is_sound and (tp in started or tp in offsets)):
                    yield Gap(group, tp, starts[tp], ends[tp])

    def read_opt_outs(self, now: int, starts: Offsets | None = None) -> Iterator[Updates]:
        """Those that a worker would accept from their topics, whether or not one has read them."""
        schemas = open_schema_registry(self.settings.schema_registry)
        without_scores = self.settings.model_copy(update={"sources": [], "attributes": []})
        nothing = SeriesCalibrations(Version(0), new_series_index())
        for topic in self.layout.opt_outs:
            process = InputProcessor(topic, without_scores, schemas)
            partitions = self.cluster.partitions(topic)
            for messages in read_partitions(
                self.cluster, partitions, starts, max_records=_RECORDS_AT_ONCE
            ):
                yield from process(messages, {}, lambda _: nothing, now, room=inf).opt_outs

    def read_retries(
        self, calibrations: SeriesCalibrations, now: int
    ) -> Iterator[Updates | Attributes]:
        """What a worker would make of the replayed dead letters that none has read yet."""
        cluster, layout = self.cluster, self.layout
        schemas = open_schema_registry(self.settings.schema_registry)
        processors = {each: InputProcessor(each, self.settings, schemas) for each in layout.inputs}
        partitions = cluster.partitions(layout.retry)
        starts = cluster.group_offsets(layout.group("calibrate"), partitions)
        for records in read_partitions(cluster, partitions, starts, max_records=_RECORDS_AT_ONCE):
            originals = [DeadLetter.read(each).original for each in records]
            for topic, process in processors.items():
                if messages := [each for each in originals if each.topic() == topic]:
                    processed = process(messages, {}, lambda _: calibrations, now, room=inf)
                    yield from processed.opt_outs
                    yield from processed.attributes
                    yield from (each.updates for each in processed.scores)
