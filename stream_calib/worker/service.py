"""The worker: a thread for each stage, and the caller's thread to watch over them."""

import ctypes
import errno
import gc
import logging
import platform
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from threading import Event, Thread

from stream_calib.broker.cluster import Cluster
from stream_calib.broker.registry_store import open_registry
from stream_calib.engine.store.memory import prepare_folder
from stream_calib.errors import StreamCalibError, Unavailable
from stream_calib.formats.schema_registry import open_schema_registry
from stream_calib.settings import Settings
from stream_calib.times import Clock, wall_clock
from stream_calib.topics.conflicts import conflicts
from stream_calib.topics.layout import TopicLayout
from stream_calib.topics.metadata import InstallationMetadata
from stream_calib.topics.provisioning import provision
from stream_calib.worker.calibrate import CalibrateStage
from stream_calib.worker.embedded import EmbeddedCluster
from stream_calib.worker.join.stage import JoinStage
from stream_calib.worker.join.state_folder import StateFolder
from stream_calib.worker.monitoring.endpoints import serving
from stream_calib.worker.monitoring.probes import measure_lag, watch_topics
from stream_calib.worker.monitoring.stats import MEMORY_REMEDIES, Problem, WorkerStats
from stream_calib.worker.runtime.context import Context
from stream_calib.worker.runtime.housekeeping import Purger, Roller
from stream_calib.worker.runtime.idleness import IdleDetector
from stream_calib.worker.runtime.loop import Runner, Stage
from stream_calib.worker.runtime.registry_watcher import RegistryWatcher

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_log = logging.getLogger(__name__)
_TICK_SECONDS = 0.2
_SHUTDOWN_SECONDS = 20


class Worker:
    """`run` blocks until `stop` is called from another thread or a signal handler."""

    def __init__(
        self, settings: Settings, embedded: bool = False, clock: Clock = wall_clock
    ) -> None:
        self.stats = WorkerStats(clock)
        self.went_idle = False
        self._settings = settings
        self._embedded, self._clock = embedded, clock
        self._stages: dict[str, Stage] = {}
        self._stop_asked = False
        self._stopping = Event()
        self._failures: list[BaseException] = []

    def stop(self) -> None:
        self._stop_asked = True  # A signal handler must take no lock, so no Event is set here.

    def run(self, until_idle: bool = False) -> None:
        if root := self._settings.join.state_dir:
            prepare_folder(root)
        with ExitStack() as stack:
            if self._settings.http.listen:
                stack.enter_context(serving(self._settings, self.stats))
            if context := self._start(until_idle):
                folder = stack.enter_context(closing(StateFolder(root, context))) if root else None
                self._run(context, folder, until_idle)

    def _start(self, fail_fast: bool) -> Context | None:
        """A service waits for Kafka. A run that is meant to end reports its absence."""
        while not self._stop_asked:
            try:
                return self._connect()
            except Unavailable as fault:
                if fail_fast:
                    raise
                self._kafka_failed(fault)
                time.sleep(1)
        return None

    def _connect(self) -> Context:
        settings, layout = self._settings, TopicLayout(self._settings)
        cluster: Cluster
        if self._embedded:
            cluster = EmbeddedCluster(settings.kafka, self._stages)
            limits, metadata = cluster.provision(layout)
        else:
            cluster = Cluster(settings.kafka, settings.name)
            limits, metadata = provision(cluster, layout)
        registry = open_registry(settings.registry_location, settings.kafka)
        versions = RegistryWatcher(registry, settings.registry.version, self.stats)
        ids = check_against_metadata(metadata, cluster, layout, versions)
        schemas = open_schema_registry(settings.schema_registry)
        self.stats.kafka_fault = None
        shared = layout, cluster, limits, versions, schemas, self.stats, self._clock
        return Context(*shared, ids, metadata)

    def _run(self, context: Context, folder: StateFolder | None, until_idle: bool) -> None:
        join = JoinStage(context, folder)
        self._stages |= {"calibrate": CalibrateStage(context), "join": join}
        threads = [
            Thread(target=self._run_stage, args=(stage, context), name=name, daemon=True)
            for name, stage in self._stages.items()
        ]
        purge = partial(Purger(context).purge, self._stages.values())
        _log.info("Reading %s.", ", ".join(context.layout.inputs))
        for thread in threads:
            thread.start()
        try:
            with ExitStack() as stack:
                jobs: dict[Callable[[], object], float] = {
                    partial(context.require_same_topics, context.layout.all_topics): 2,
                    context.versions.refresh: 0,
                    partial(measure_lag, context.cluster, context.layout, self.stats): 2,
                    join.opt_out_lag.measure: 0.3,
                    purge: 5,
                }
                if not self._embedded:  # The mock gives its readers aborted records.
                    jobs[partial(watch_topics, context.cluster, context.layout, self.stats)] = 30
                    jobs[Roller(context).roll] = 1
                if folder:
                    jobs[folder.remove_abandoned] = 10
                if until_idle:
                    idleness = stack.enter_context(closing(IdleDetector(context, join.flush)))
                    jobs[partial(self._stop_if_idle, idleness)] = 0
                is_reachable = self._watch(jobs)
        finally:
            self._stopping.set()
            deadline = time.monotonic() + _SHUTDOWN_SECONDS
            for thread in threads:
                thread.join(max(0, deadline - time.monotonic()))
        if self._failures:
            raise self._failures[0]
        if folder and not any(thread.is_alive() for thread in threads):
            folder.save(join.kept)
        if is_reachable:
            with suppress(Unavailable):
                purge()
        written = ", ".join(f"{count:,} {name}" for name, count in self.stats.written.items())
        _log.info(
            "Stopped. This worker read %s records, and wrote %s and %s dead letters.",
            f"{self.stats.read.total():,}",
            written or "no events",
            f"{self.stats.dead_letters.total():,}",
        )

    def _stop_if_idle(self, idleness: IdleDetector) -> None:
        if idleness.is_idle():
            self.went_idle = True
            self._stopping.set()

    def _run_stage(self, stage: Stage, context: Context) -> None:
        try:
            Runner(stage, context, self._stopping).run()
        except BaseException as failure:
            if isinstance(failure, MemoryError) or getattr(failure, "errno", 0) == errno.ENOMEM:
                refused = "The system refused more memory, and nothing is lost."
                failure = StreamCalibError(f"{refused} {MEMORY_REMEDIES}")
            self._failures.append(failure)
            self._stopping.set()

    def _watch(self, seconds_between: dict[Callable[[], object], float]) -> bool:
        """Run periodic jobs until the worker stops; return whether their last runs worked."""
        due = dict.fromkeys(seconds_between, 0.0)
        failing = set()
        while not (self._stop_asked or self._stopping.wait(_TICK_SECONDS)):
            for job, seconds in seconds_between.items():
                if time.monotonic() >= due[job] and not self._stop_asked:
                    try:
                        job()
                        failing.discard(job)
                    except Unavailable as fault:
                        failing.add(job)
                        self._kafka_failed(fault)
                    due[job] = time.monotonic() + seconds
            if not failing:
                self.stats.kafka_fault = None
        return not failing

    def _kafka_failed(self, fault: StreamCalibError) -> None:
        stats = self.stats
        since = stats.kafka_fault.at if stats.kafka_fault else stats.clock()
        stats.kafka_fault = Problem(since, str(fault))
        stats.problem("kafka", str(fault))


def check_against_metadata(
    metadata: InstallationMetadata, cluster: Cluster, layout: TopicLayout, versions: RegistryWatcher
) -> dict[str, str]:
    """Refuse a start that contradicts what is stored. Return the ids that topics must keep."""
    ids = cluster.topic_ids(layout.all_topics)
    for conflict in conflicts(cluster, layout, metadata):
        raise StreamCalibError(conflict)
    if newest := max(metadata.digests, default=0):
        versions.require(newest)
        versions.verify(newest, metadata.digests[newest])
    return ids


def tune_process() -> None:
    # A batch makes many short-lived objects and no cycles, so frequent collections find nothing.
    gc.freeze()
    gc.set_threshold(200_000)
    # Or each batch's arrays go back to the system, and the next batch faults their pages in anew.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 16 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)
        mallopt(_M_ARENA_MAX, 2)  # Or each thread keeps the pages of its own largest batch.
