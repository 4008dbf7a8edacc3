"""The join's committed state, read from the changelog. No worker needs to run."""

from stream_calib.broker.cluster import Cluster, Place
from stream_calib.broker.log_reader import read_places
from stream_calib.segments.plan import Catalog
from stream_calib.segments.state import State
from stream_calib.topics.changelog import Incomplete, Replay

_TRIES = 3


def read_state(cluster: Cluster, place: Place, catalog: Catalog, tries: int = _TRIES) -> State:
    replay = Replay(place, catalog)
    for messages in read_places(cluster, [place], most=64):
        replay.feed(messages)
    try:
        replay.finish()
    except Incomplete:
        if tries == 1:
            raise
        return read_state(cluster, place, catalog, tries - 1)  # A worker may have purged meanwhile.
    return replay.state
