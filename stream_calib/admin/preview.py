"""Tries a change of the registry on the held scores, or on a file, and refuses too large a one."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from math import inf
from pathlib import Path
from typing import NamedTuple

from stream_calib.admin.installation import Installation
from stream_calib.admin.state_reader import read_state
from stream_calib.broker.cluster import Cluster, TopicPartition
from stream_calib.broker.log_reader import OutOfTime
from stream_calib.engine.batch import Job, Ranker
from stream_calib.engine.conditions import unmet_conditions
from stream_calib.engine.plan import Catalog, Plan
from stream_calib.engine.preview import (
    Preview,
    first_few,
    guarded_segments,
    new_live_versions,
    preview,
    refuse_beyond,
    touched_segments,
    unmatched_versions,
)
from stream_calib.engine.series import model_versions_in
from stream_calib.engine.state import State
from stream_calib.errors import StreamCalibError, Unavailable, UsageError
from stream_calib.formats.file_sources import read_scores
from stream_calib.mapping.options import DEFAULT_OPTIONS, ReadOptions
from stream_calib.registry.checks import unread_attributes
from stream_calib.registry.entries import Segment
from stream_calib.registry.log import Change
from stream_calib.settings import KAFKA_SCHEME, Settings, optional_settings
from stream_calib.times import wall_clock


class Budget(NamedTuple):
    """What has not been read in time, or is too much to rank, is left out of the sample."""

    connect_seconds: float
    read_seconds: float
    evaluations: int
    """Pairs of a customer and a segment."""
    total_seconds: float
    """After this, there is no preview."""


QUICK = Budget(0.5, 2.5, 2_000_000, 4)
"""For a plain change, which is stored even if this gives no preview."""
THOROUGH = Budget(10, 20, 50_000_000, inf)
"""For a limit, a dry run or JSON. It goes on until one partition has been read."""


@dataclass
class Review:
    """Stands before every change of the registry at `location`, and keeps what it last saw."""

    location: str
    config: Path
    max_change: float | None
    """None leaves it to the settings."""
    scores: Path | None = None
    options: ReadOptions = DEFAULT_OPTIONS
    is_patient: bool = False
    note: Callable[[str], None] = lambda text: None
    change: Change | None = None
    found: Preview | None = None
    warnings: list[str] = field(default_factory=list)
    """Of the conditions that nobody can meet."""

    def guard(self, change: Change) -> None:
        """Preview only what a limit applies to, and new conditions."""
        self._review(change, always_previews=False)

    def show(self, change: Change) -> None:
        self._review(change, always_previews=True)

    def _review(self, change: Change, always_previews: bool) -> None:
        if self.max_change is not None and not self.max_change >= 0:
            raise UsageError("--max-change is a share of 0 or more, such as 0.2, or inf.")
        self.change, self.found, self.warnings = change, None, []
        limit = self.max_change if guarded_segments(change) else inf
        settings = self._settings(may_set_limit=limit is None)
        if limit is None and settings:
            limit = settings.registry.max_change
        if settings:
            self.warnings += unread_attributes(_with_where(change), settings.attribute_names)
        if limit is not None and limit < inf:
            self.found = found = self._preview(change, settings, is_needed=True)
            is_all = bool(found and found.sampled_share == 1 and not self.scores)
            refuse_beyond(limit, change, found, is_all)
        elif always_previews or _with_where(change):
            self.found = self._preview(change, settings, is_needed=False)

    def _settings(self, may_set_limit: bool) -> Settings | None:
        """Those of the installation that follows this registry. A folder works without any."""
        try:
            settings = optional_settings(self.config)
        except UsageError as error:
            if may_set_limit:
                raise UsageError(
                    f"The settings may limit this change, so nothing was stored. {error} "
                    "To go on without them, give --max-change inf."
                ) from None
            self.note(f"No preview: {error}")
            return None
        if settings is None or self.location == settings.registry_location:
            return settings
        is_same = (
            not self.location.startswith(KAFKA_SCHEME)
            and Path(self.location).resolve() == Path(settings.registry_location).resolve()
        )
        return settings if is_same else None

    def _preview(
        self, change: Change, settings: Settings | None, is_needed: bool
    ) -> Preview | None:
        now = wall_clock()
        if self.scores:
            return preview_on_file(change, self.scores, self.options, settings, now, self.note)
        if not settings:
            if is_needed:
                raise UsageError(
                    "--max-change needs scores to try the change on. Give --scores FILE, or the "
                    "settings of the installation that follows this registry."
                )
            return None
        budget = THOROUGH if is_needed or self.is_patient else QUICK
        try:
            return preview_on_state(change, settings, now, budget, is_needed, self.warnings.append)
        except StreamCalibError as error:
            if is_needed:
                raise StreamCalibError(
                    f"The change cannot be checked, so nothing was stored. {error}"
                ) from None
            self.note(f"No preview: {error}")
            return None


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
    scored: set[tuple[str, str]] = set()
    for chunk in read_scores(path, options):
        used += max(len(job.add_scores(chunk.scores).events) for job in (before, after))
        rejected += len(chunk.rejections)
        scored |= model_versions_in(chunk.scores)
    if not used:
        fault = f"Neither version calibrates any score of {path}, so it shows nothing."
        raise StreamCalibError(" ".join([fault, *unmatched_versions(change, scored)[:1]]))
    if rejected:
        note(f"The preview leaves out {rejected:,} bad rows of {path}, which `apply` would list.")
    names, unknown = touched_segments(change), _decided_by_attributes(change)
    found = preview(before.ranker(), after.ranker(), (n for n in names if n not in unknown))
    if left_out := [name for name in names if name in unknown]:
        note(f"{path} has no attributes, so the preview leaves out {first_few(left_out)}.")
    unscored = found.unscored + [name for name in guarded_segments(change) if name in unknown]
    return replace(found, model_versions=scored, unscored=unscored)


def _with_where(change: Change) -> list[Segment]:
    """The segments that have conditions, and did not have the same before."""
    earlier = {each.name: each.where for each in change.before.segments}
    return [
        each
        for each in change.after.segments
        if each.where and each.where != earlier.get(each.name)
    ]


def _decided_by_attributes(change: Change) -> set[str]:
    """The segments that have conditions in either version, and the others of their groups."""
    segments = [*change.before.segments, *change.after.segments]
    groups = {each.group for each in segments if each.where and each.group}
    return {each.name for each in segments if each.where or each.group in groups}


def preview_on_state(
    change: Change,
    settings: Settings,
    now: int,
    budget: Budget,
    is_needed: bool,
    warn: Callable[[str], None],
) -> Preview | None:
    """None where no score is held. Raise Unavailable where the budget allows none."""
    names, catalog = touched_segments(change), Catalog()
    known = {each.model for each in change.before.calibrations}
    if not (names or change.retired or known & {model for model, _ in new_live_versions(change)}):
        return Preview([], 1, 0, [], set())
    installation, deadline = Installation(settings), time.monotonic() + budget.total_seconds
    cluster = installation.cluster
    installation.connect(budget.connect_seconds, fail_fast=not is_needed)
    installation.metadata().require_whole_state()
    partitions = cluster.partitions(installation.layout.changelog)
    try:
        state, held_share = _sample(cluster, partitions, catalog, budget)
        if (held := state.store.attributes).table.filled or state.store.scores.filled:
            whose = "that the workers hold" if held_share == 1 else "in the preview's sample"
            names_read = settings.attribute_names  # Any other has been named already.
            segments = [
                replace(each, where=tuple(c for c in each.where if c.attribute in names_read))
                for each in _with_where(change)
            ]
            for text in unmet_conditions(segments, held, names_read, whose):
                warn(text)
        if not state.store.scores.filled:
            return None
        versions = change.before, change.after
        plans = [Plan(each, catalog, settings.join.retention) for each in versions]
        plans[0].sync()  # The second may have added names.
        work = max(Ranker(plan, state.store, now).evaluations(names) for plan in plans)
        kept_share = min(1, budget.evaluations / max(work, 1))
        before, after = (Ranker(plan, state.store, now, held_share, kept_share) for plan in plans)
        return preview(before, after, _until(deadline, names))
    except OutOfTime:
        raise Unavailable(
            "It would take too long. To wait for it, give --dry-run or --max-change."
        ) from None


def _sample(
    cluster: Cluster, partitions: list[TopicPartition], catalog: Catalog, budget: Budget
) -> tuple[State, float]:
    """The scores and attributes of as many partitions as there is time for, and their share."""
    sample, began = State(catalog), time.monotonic()
    for count, tp in enumerate(partitions):
        is_enough = sample.store.scores.filled > 0
        must_go_on = budget.total_seconds == inf and not is_enough
        try:
            state = read_state(
                cluster, tp, catalog, inf if must_go_on else began + budget.read_seconds
            )
        except OutOfTime:
            if is_enough:
                return sample, count / len(partitions)
            raise
        for name in ("scores", "attributes"):
            for rows in state.tables[name].slices(state.tables[name].empty):
                sample.load([state.dump(name, rows.latest())])
    return sample, 1


def _until(deadline: float, names: list[str]) -> Iterator[str]:
    for name in names:
        if time.monotonic() > deadline:
            raise OutOfTime
        yield name
