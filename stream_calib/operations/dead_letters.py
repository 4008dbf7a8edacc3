"""Lists dead letters, and moves them to the workers' retry topic."""

from collections.abc import Iterator

from stream_calib.broker.cluster import Cluster, Offsets, TopicPartition
from stream_calib.broker.log_reader import existing_partitions, read_partitions
from stream_calib.errors import StreamCalibError
from stream_calib.topics.dead_letters import DeadLetter
from stream_calib.topics.layout import TopicLayout
from stream_calib.topics.marks import read_marks, replayed_mark
from stream_calib.topics.provisioning import provision
from stream_calib.topics.transactions import TransactionalProducer, Writes


def dead_letters(
    cluster: Cluster, layout: TopicLayout, replayed_too: bool = False
) -> Iterator[DeadLetter]:
    partitions = existing_partitions(cluster, layout.dead_letters)
    starts = {} if replayed_too else _replayed(cluster, layout)
    for messages in read_partitions(cluster, partitions, starts):
        yield from map(DeadLetter.read, messages)


def replay_dead_letters(cluster: Cluster, layout: TopicLayout) -> tuple[int, int]:
    """Return how many were moved, and how many could not be, as they were cut short."""
    partitions = existing_partitions(cluster, layout.dead_letters)
    limits, _ = provision(cluster, layout)
    # All replays share one id, so that a second fences the first before it reads the marks.
    producer = TransactionalProducer(cluster, layout.group("replay"), limits.batch_bytes, _give_up)
    starts, moved, truncated = _replayed(cluster, layout), 0, 0
    for messages in read_partitions(cluster, partitions, starts, max_records=5000):
        whole = [each for each in map(DeadLetter.read, messages) if not each.truncated]
        records = [each.record(layout.retry, limits.dead_letter_bytes) for each in whole]
        reached = {TopicPartition.of(message): (message.offset() or 0) + 1 for message in messages}
        records += [replayed_mark(layout, tp, offset) for tp, offset in reached.items()]
        producer.commit(Writes(records))
        moved, truncated = moved + len(whole), truncated + len(messages) - len(whole)
    return moved, truncated


def _replayed(cluster: Cluster, layout: TopicLayout) -> Offsets:
    """A mark beyond the end is of a topic that has since been made anew."""
    marks, ends = read_marks(cluster, layout), cluster.ends(cluster.partitions(layout.dead_letters))
    return {tp: at for tp, at in marks.replayed.items() if at <= ends.get(tp, -1)}


def _give_up(cause: str) -> None:
    raise StreamCalibError(f"{cause}. Run the replay again: it doubles nothing.")
