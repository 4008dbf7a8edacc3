"""The second stage: parcels into state, segment records and membership changes."""

import logging
from collections import Counter, defaultdict

import numpy as np
from confluent_kafka import Message

from stream_calib.broker.cluster import Offsets, Place
from stream_calib.events import MembershipChanges, SegmentScores
from stream_calib.segments.emitting import Outbox
from stream_calib.segments.plan import Catalog, Plan
from stream_calib.store.updates import FIRST_SCORED, Updates
from stream_calib.topics.rank_summaries import Board
from stream_calib.topics.shuffle import open_parcel
from stream_calib.topics.transactions import Bulk, Writes
from stream_calib.worker.join.restoring import Restorer
from stream_calib.worker.join.task import Task
from stream_calib.worker.monitoring.stats import PartitionFigures
from stream_calib.worker.runtime.context import Context

_log = logging.getLogger(__name__)

LIVE_ROWS = 100_000
TENDED_ROWS = 100_000
"""What one transaction may hold of live updates, and of sweeps, expiry, cuts and rewrites."""
_LADDER_TRAVEL = 1000
"""Workers merge ladders this many milliseconds after all have posted them, and so agree."""


class JoinStage:
    name = "join"
    most_messages = 256

    def __init__(self, context: Context) -> None:
        self._context = context
        self._catalog = Catalog()
        self._plan = Plan(context.versions.current, self._catalog, context.settings.join.retention)
        self._segments = context.writer("segments")
        self._membership = context.writer("membership")
        self._restorer = Restorer(context.cluster, context.layout.changelog, self._catalog)
        self._board: Board | None = None
        self._offsets: dict[int, int] = {}
        self._tasks: dict[int, Task] = {}
        self._ready: set[int] = set()
        self._in_doubt = False
        self._written: Counter[str] = Counter()
        self._posted_in = self._merged_in = -1
        """The last cut interval, counted from the epoch, in which each was done."""

    @property
    def is_busy(self) -> bool:
        now = self._context.clock()
        return bool(self._restorer.running) or any(t.has_work(now) for t in self._tasks.values())

    def open(self, offsets: Offsets) -> None:
        self._restorer.begin([place.partition for place in offsets], self._context.clock())
        self._offsets |= {place.partition: offset for place, offset in offsets.items()}

    def take_ready(self) -> list[Place]:
        try:
            for number in self._restorer.advance():
                self._finish_restore(number)
        finally:
            for number, restore in self._restorer.running.items():
                share, state = self._restorer.share_done(number), restore.replay.state
                figures = PartitionFigures("restoring", share, state.holdings.scores.filled, 0)
                self._context.vitals.partitions[number] = figures
        ready, self._ready = self._ready, set()
        return [self._place(number) for number in ready]

    def drop(self, place: Place) -> None:
        self._restorer.drop(place.partition)
        self._tasks.pop(place.partition, None)
        self._ready.discard(place.partition)
        self._context.vitals.partitions.pop(place.partition, None)

    def prepare(self, messages: list[Message], writes: Writes) -> tuple[int, set[Place]]:
        used, updates = self._unpack(messages)
        board = self._read_board()
        plan, now = self._current_plan(), self._context.clock()
        outbox = Outbox(wants_membership=self._membership is not None)
        self._in_doubt = True
        for task in self._tasks.values():
            task.adopt(plan)
            if task.partition.state.standing.sweeping:
                self._context.vitals.partitions[task.number] = task.figures
        self._move_cuts(board, now)
        for number, parts in updates.items():
            self._tasks[number].partition.apply(Updates.concat(parts), now, outbox)
        self._tend(now, outbox)
        interval = now // self._context.settings.join.cut_interval
        is_time = interval != self._posted_in or self._context.hurry.is_set()
        self._posted_in = interval
        written = set()
        for number, task in self._tasks.items():
            task.post_ladders(is_time)
            if records := task.records():
                writes.records += records
                written.add(self._place(number))
        self._encode(outbox, writes)
        return used, written

    def committed(self) -> None:
        vitals = self._context.vitals
        for number, task in self._tasks.items():
            if task.commit() or vitals.partitions[number].phase != "live":
                vitals.partitions[number] = task.figures
        vitals.written.update(self._written)
        self._in_doubt, self._written = False, Counter()

    def undo(self) -> None:
        for task in self._tasks.values() if self._in_doubt else ():
            task.undo()
        self._in_doubt, self._written = False, Counter()

    def close(self) -> None:
        for number in [*self._tasks, *self._restorer.running]:
            self.drop(self._place(number))
        self.undo()
        if self._board:
            self._board.close()
        self._board = None

    def _place(self, number: int) -> Place:
        return Place(self._context.layout.shuffle, number)

    def _current_plan(self) -> Plan:
        version = self._context.versions.current
        if version is not self._plan.version:
            self._plan = Plan(version, self._catalog, self._plan.retention)
        self._plan.sync()
        return self._plan

    def _finish_restore(self, number: int) -> None:
        context, restore = self._context, self._restorer.running[number]
        state = restore.replay.state
        changelog = restore.replay.finish(context.shape.value_bytes, self._offsets[number] > 0)
        if state.standing.registry_version:
            context.versions.require(state.standing.registry_version)
            context.versions.verify(state.standing.registry_version, state.standing.registry_digest)
        self._tasks[number] = task = Task(state, changelog, self._current_plan(), context)
        self._restorer.drop(number)
        self._ready.add(number)
        context.vitals.partitions[number] = task.figures
        seconds = (context.clock() - restore.began_at) / 1000
        _log.info(
            "Partition %d restored: %d scores in %.2f s.", number, task.figures.scores, seconds
        )

    def _unpack(self, messages: list[Message]) -> tuple[int, dict[int, list[Updates]]]:
        by_partition = defaultdict(list)
        used = weight = 0
        while used < len(messages) and weight < LIVE_ROWS:
            parcel = open_parcel(messages[used])
            self._context.versions.require(parcel.registry_version)
            updates = parcel.updates(self._catalog.series)
            by_partition[messages[used].partition() or 0].append(updates)
            plan = self._current_plan()
            fed = int(plan.fan_out.take(updates.series).sum())
            fed += int((updates.series < FIRST_SCORED).sum()) * len(plan.version.segments)
            used, weight = used + 1, weight + max(len(updates), fed)
        return used, by_partition

    def _read_board(self) -> Board:
        context = self._context
        if not self._board:
            self._board = Board(context.cluster, context.layout.ladders, context.shape.partitions)
        self._board.read()
        return self._board

    def _move_cuts(self, board: Board, now: int) -> None:
        plan, every = self._plan, self._context.settings.join.cut_interval
        if not (plan.ranked and board.is_caught_up):
            return
        interval = (now - min(_LADDER_TRAVEL, every // 2)) // every
        is_time = interval != self._merged_in or self._context.hurry.is_set()
        self._merged_in = interval
        for task in self._tasks.values():
            standing = task.partition.state.standing
            names = plan.ranked.keys() - (() if is_time else standing.cuts) - standing.sweeping
            task.partition.move_cuts({n: cut for n in names if (cut := board.cut(plan, n))})

    def _tend(self, now: int, outbox: Outbox) -> None:
        budget = TENDED_ROWS
        for number, task in list(self._tasks.items()):
            if budget > 0 and task.has_work(now):
                budget -= task.tend(now, budget, outbox)
                self._tasks[number] = self._tasks.pop(number)  # To the back of the queue.

    def _encode(self, outbox: Outbox, writes: Writes) -> None:
        if self._segments and outbox.records:
            topic, writer = self._segments
            records = SegmentScores.concat(outbox.records)
            kept = records.probability >= 0
            values: list[bytes | None]
            if kept.all():
                values = list(writer.encode(records))
            else:
                column = np.full(len(records), None)
                column[kept] = np.array(writer.encode(records.take(kept)), dtype=object)
                values = column.tolist()
            writes.bulks.append(Bulk(topic, values, _keys(records)))
            self._written["segments"] += len(records)
        if self._membership and outbox.membership:
            topic, writer = self._membership
            changes = MembershipChanges.concat(outbox.membership)
            writes.bulks.append(Bulk(topic, writer.encode(changes), _keys(changes)))
            self._written["membership"] += len(changes)


def _keys(events: SegmentScores | MembershipChanges) -> list[bytes]:
    keys: list[bytes] = (events.segment + b"/" + events.customer_id).tolist()
    return keys
