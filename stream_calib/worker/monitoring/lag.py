"""Asks the cluster how far behind the stages are."""

from stream_calib.broker.cluster import Cluster
from stream_calib.worker.monitoring.stats import Stall, WorkerStats


def measure_lag(cluster: Cluster, stats: WorkerStats) -> None:
    offsets = {tp: at for stage in stats.stages.values() for tp, at in stage.offsets.items()}
    now, ends = stats.clock(), cluster.ends(offsets)
    lag = {tp: max(0, ends[tp] - offset) for tp, offset in offsets.items()}
    stalls = {}
    for tp, stable_end in cluster.stable_ends([tp for tp in lag if lag[tp]]).items():
        known = stats.stalls.get(tp)
        since = known.since if known and known.offset == offsets[tp] else now
        stalls[tp] = Stall(offsets[tp], since, stable_end <= offsets[tp])
    stats.lag, stats.stalls = lag, stalls
