"""Asks the cluster how far behind the stages are, and purges what they are done with."""

from stream_calib.broker.cluster import Offsets, Place
from stream_calib.worker.monitoring.stats import Stall
from stream_calib.worker.runtime.context import Context


class Upkeep:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._purged: Offsets = {}

    def measure_lag(self) -> None:
        cluster, vitals, now = self._context.cluster, self._context.vitals, self._context.clock()
        offsets = self._committed()
        ends = cluster.ends(offsets)
        lag = {place: max(0, ends[place] - offset) for place, offset in offsets.items()}
        stable_ends = cluster.stable_ends([place for place in lag if lag[place]])
        stalls = {}
        for place, stable_end in stable_ends.items():
            known = vitals.stalls.get(place)
            since = known.since if known and known.offset == offsets[place] else now
            stalls[place] = Stall(offsets[place], since, stable_end <= offsets[place])
        vitals.lag, vitals.stalls = lag, stalls

    def purge(self) -> None:
        layout = self._context.layout
        done = self._context.superseded | {
            place: offset
            for place, offset in self._committed().items()
            if place.topic in (layout.shuffle, layout.retry)
        }
        if moved := {place: at for place, at in done.items() if at > self._purged.get(place, 0)}:
            self._context.cluster.purge(moved)
            self._purged |= moved

    def _committed(self) -> dict[Place, int]:
        calibrate, join = self._context.vitals.stages.values()
        return calibrate.offsets | join.offsets
