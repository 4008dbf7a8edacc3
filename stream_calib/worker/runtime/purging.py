"""Asks the cluster how far behind the stages are, and purges what they are done with."""

from stream_calib.broker.cluster import Offsets, TopicPartition
from stream_calib.worker.monitoring.stats import Stall
from stream_calib.worker.runtime.context import Context


class Upkeep:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._purged: Offsets = {}

    def measure_lag(self) -> None:
        cluster, stats, now = self._context.cluster, self._context.stats, self._context.clock()
        offsets = self._committed()
        ends = cluster.ends(offsets)
        lag = {tp: max(0, ends[tp] - offset) for tp, offset in offsets.items()}
        stable_ends = cluster.stable_ends([tp for tp in lag if lag[tp]])
        stalls = {}
        for tp, stable_end in stable_ends.items():
            known = stats.stalls.get(tp)
            since = known.since if known and known.offset == offsets[tp] else now
            stalls[tp] = Stall(offsets[tp], since, stable_end <= offsets[tp])
        stats.lag, stats.stalls = lag, stalls

    def purge(self) -> None:
        layout = self._context.layout
        done = self._context.superseded | {
            tp: offset
            for tp, offset in self._committed().items()
            if tp.topic in (layout.shuffle, layout.retry)
        }
        if moved := {tp: at for tp, at in done.items() if at > self._purged.get(tp, 0)}:
            self._context.cluster.purge(moved)
            self._purged |= moved

    def _committed(self) -> dict[TopicPartition, int]:
        calibrate, join = self._context.stats.stages.values()
        return calibrate.offsets | join.offsets
