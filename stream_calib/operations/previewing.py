"""Previews a change of the registry on the scores that the workers hold, or on a file of scores."""

import time
from collections.abc import Callable
from math import inf
from pathlib import Path

import numpy as np

from stream_calib.batch.job import Job
from stream_calib.batch.previewing import Preview, preview, touched_segments
from stream_calib.batch.ranking import Ranker
from stream_calib.broker.cluster import Cluster
from stream_calib.broker.log_reader import OutOfTime
from stream_calib.errors import StreamCalibError, Unavailable
from stream_calib.files.options import ReadOptions
from stream_calib.files.reading import read_scores
from stream_calib.operations.state_reader import read_state
from stream_calib.registry.log import Change
from stream_calib.segments.plan import Catalog, Plan
from stream_calib.segments.state import State
from stream_calib.settings import Settings
from stream_calib.topics.layout import TopicLayout

_CONNECT_SECONDS = 0.5
PATIENCE_SECONDS = 3.0
"""For reading the held scores. What has not been read by then is left out of the sample."""
MAX_EVALUATIONS = 3_000_000


def preview_on_file(
    change: Change,
    path: Path,
    options: ReadOptions,
    settings: Settings | None,
    now: int,
    note: Callable[[str], None],
) -> Preview:
    """As two runs of `apply` would differ."""
    before, after = (
        Job(each, now, settings, keeps_all=True) for each in (change.before, change.after)
    )
    used = rejected = 0
    for chunk in read_scores(path, options):
        used += max(len(job.add_scores(chunk.scores).events) for job in (before, after))
        rejected += len(chunk.rejections)
    if not used:
        raise StreamCalibError(
            f"Neither version calibrates any score of {path}, so it shows nothing."
        )
    if rejected:
        note(f"The preview leaves out {rejected:,} bad rows of {path}, which `apply` would list.")
    return preview(before.ranker(), after.ranker(), touched_segments(change))


def preview_on_state(
    change: Change, settings: Settings, now: int, must_succeed: bool
) -> Preview | None:
    """None where no score is held. Raise Unavailable where none could be read in time."""
    names, catalog = touched_segments(change), Catalog()
    if not (names or change.retired):
        return Preview([], 1, 0)
    state, held_share = _sample_of_state(settings, catalog, must_succeed)
    if not state.store.scores.filled:
        return None
    plans = [Plan(each, catalog, settings.join.retention) for each in (change.before, change.after)]
    plans[0].sync()  # The second may have added names.
    whole = [Ranker(plan, state.store, now) for plan in plans]
    work = max(each.evaluations(names) for each in whole)
    kept_share = min(1, MAX_EVALUATIONS / max(work, 1))
    before, after = (Ranker(plan, state.store, now, held_share, kept_share) for plan in plans)
    return preview(before, after, names)


def _sample_of_state(
    settings: Settings, catalog: Catalog, must_succeed: bool
) -> tuple[State, float]:
    """The scores of as many partitions as there is time for, and their share of all."""
    cluster, sample = Cluster(settings.kafka), State(catalog)
    if must_succeed:
        cluster.connect()
    else:
        cluster.connect(_CONNECT_SECONDS)
    partitions, count = cluster.partitions(TopicLayout(settings).changelog), 0
    deadline = time.monotonic() + PATIENCE_SECONDS
    for tp in partitions:
        is_needed = must_succeed and not sample.store.scores.filled
        try:
            state = read_state(cluster, tp, catalog, inf if is_needed else deadline)
        except OutOfTime:
            if sample.store.scores.filled:
                break
            raise Unavailable(
                f"The held scores take over {PATIENCE_SECONDS:g} s to read. "
                "To wait for them, give --dry-run or --max-change."
            ) from None
        sample.load([state.dump("scores", np.flatnonzero(state.store.scores.is_filled()))])
        count += 1
    return sample, count / len(partitions) if partitions else 1
