"""The join's committed state, read from the changelog. No worker needs to run."""

from math import inf

from stream_calib.broker.cluster import Cluster, TopicPartition
from stream_calib.broker.log_reader import read_partitions
from stream_calib.segments.plan import Catalog
from stream_calib.segments.state import State
from stream_calib.topics.changelog_loader import ChangelogLoader, ChangelogTruncated

_TRIES = 3


def read_state(
    cluster: Cluster,
    tp: TopicPartition,
    catalog: Catalog,
    deadline: float = inf,
    tries: int = _TRIES,
) -> State:
    loader = ChangelogLoader(tp, catalog)
    for messages in read_partitions(cluster, [tp], max_records=64, deadline=deadline):
        loader.feed(messages)
    try:
        loader.finish()
    except ChangelogTruncated:
        if tries == 1:
            raise
        # A worker may have purged meanwhile.
        return read_state(cluster, tp, catalog, deadline, tries - 1)
    return loader.state
