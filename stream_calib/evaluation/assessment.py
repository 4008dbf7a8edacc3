"""Everything that a report says, as numbers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from stream_calib.calibration import DataError
from stream_calib.columns import Ints, Texts
from stream_calib.evaluation.calibrating import Applied, apply_version
from stream_calib.evaluation.cohorts import EVERYONE, Cohort
from stream_calib.evaluation.decisions import (
    Decisions,
    decisions_of_entry,
    decisions_of_output,
    without_class_thresholds,
)
from stream_calib.evaluation.grouping import SeriesKey, by_series
from stream_calib.evaluation.joining import SegmentJoin
from stream_calib.evaluation.judging import Judge, Judgement
from stream_calib.evaluation.parts import Split
from stream_calib.evaluation.scores import LabelledScores, customer_numbers
from stream_calib.evaluation.verdicts import Verdict
from stream_calib.events import Revenue
from stream_calib.registry.entries import Segment
from stream_calib.registry.versions import Version

DEFAULT_TOLERANCE = 0.1


@dataclass(frozen=True)
class ModelAssessment(Judgement):
    model: str
    model_version: str
    target: str | None
    method: str | None = None
    decisions: Decisions | None = None

    @property
    def series(self) -> SeriesKey:
        return SeriesKey(self.model, self.model_version, self.target)

    def __str__(self) -> str:
        return str(self.series)


@dataclass(frozen=True)
class SegmentAssessment(Judgement):
    """Over every customer whom the segment combines, member or not."""

    segment: str
    combine: str
    value: float | None
    observed: float | None = None
    expected: float | None = None

    def __str__(self) -> str:
        return f"segment {self.segment}"


@dataclass(frozen=True)
class Totals:
    """Over the models, or the segments, that are judged."""

    rows: int
    weight: float
    positives: float
    raw_expected: float
    expected: float
    raw_log_loss: float
    log_loss: float


@dataclass(frozen=True)
class Assessment:
    tolerance: float
    registry_version: int | None
    """None where the probabilities are the file's own, or there are none."""
    is_calibrated: bool
    is_weighted: bool
    is_clustered: bool
    period: tuple[int, int] | None
    totals: Totals | None
    models: list[ModelAssessment]
    """Worst first, as are the segments."""
    segments: list[SegmentAssessment]
    segment_totals: Totals | None
    segments_version: int | None
    by_revenue: bool
    by_column: str | None
    cohort: str | None
    """In words, where not every customer was read."""

    @property
    def entries(self) -> list[Judgement]:
        return [*self.models, *self.segments]

    @property
    def drifted(self) -> list[Judgement]:
        off = (Verdict.DRIFT, Verdict.DRIFT_IN_PART)
        return [each for each in self.entries if each.verdict in off]


def assess(
    labelled: LabelledScores,
    version: Version | None,
    tolerance: float = DEFAULT_TOLERANCE,
    *,
    segments_of: Version | None = None,
    revenue: Revenue | None = None,
    by: tuple[str, Texts] | None = None,
    cohort: Cohort = EVERYONE,
) -> Assessment:
    """Judge the scores as `version` calibrates them; else by their own probabilities, or raw.

    The segments are those of `version` or, without it, of `segments_of`.
    """
    counted = labelled.weight > 0
    labelled = labelled if counted.all() else labelled.take(counted)
    applied = apply_version(version, labelled) if version else None
    if applied:
        labelled = replace(labelled, probability=applied.probability)
    else:
        labelled = without_class_thresholds(labelled)
    is_calibrated = applied is not None or not labelled.is_raw
    segments_of = version or segments_of or Version(0)
    every = list(by_series(labelled.model, labelled.model_version, labelled.target))
    judge = Judge(
        tolerance,
        len(every) + len(segments_of.segments),
        Split.by_time(labelled.event_time),
        Split.by_value(by[0], by[1][counted]) if by else None,
    )
    models = [_model(judge, *each, labelled, is_calibrated, version, applied) for each in every]
    segments: list[SegmentAssessment] = []
    if segments_of.segments:
        join = SegmentJoin(labelled, applied or apply_version(segments_of, labelled), revenue)
        segments += _segments(judge, segments_of.segments, join)
    times = labelled.event_time
    return Assessment(
        tolerance=tolerance,
        registry_version=version.number if version else None,
        is_calibrated=is_calibrated,
        is_weighted=bool((labelled.weight != 1).any()),
        is_clustered=bool((labelled.customer_id != b"").any()),
        period=(int(times.min()), int(times.max())) if times.any() else None,
        totals=_totals(models),
        models=sorted(models, key=Judgement.worst_first),
        segments=sorted(segments, key=Judgement.worst_first),
        segment_totals=_totals(segments),
        segments_version=segments_of.number or None,
        by_revenue=revenue is not None,
        by_column=by[0] if by else None,
        cohort=None if cohort == EVERYONE else str(cohort),
    )


def _model(
    judge: Judge,
    series: SeriesKey,
    members: Ints,
    labelled: LabelledScores,
    is_calibrated: bool,
    version: Version | None,
    applied: Applied | None,
) -> ModelAssessment:
    rows, unjudged = labelled.take(members), ModelAssessment(*series, rows=len(members))
    truth = rows.label.astype(np.float64), rows.weight, customer_numbers(rows)
    try:
        model = judge.with_raw(unjudged, rows.score, *truth)
        if applied and series in applied.problems:
            return replace(model, problem=applied.problems[series])
        if not is_calibrated:
            return replace(judge.with_verdict(model, members, rows.score, *truth), calibrated=None)
        if np.isnan(rows.probability).any():
            return replace(model, problem="some of its rows have no probability")
        model = judge.with_verdict(model, members, rows.probability, *truth)
    except DataError as error:
        return replace(unjudged, problem=str(error))
    if applied and version and (entry := version.calibration_for(*series)):
        decisions = decisions_of_entry(rows, applied.positive[members], entry)
        return replace(model, method=entry.calibrator.method, decisions=decisions)
    return replace(model, decisions=decisions_of_output(rows))


def _segments(
    judge: Judge, segments: Sequence[Segment], join: SegmentJoin
) -> Iterator[SegmentAssessment]:
    for segment in segments:
        found = SegmentAssessment(segment.name, segment.combine, segment.value)
        try:
            rows = join.labelled_rows(segment)
            truth = rows.label, rows.weight, rows.customer
            found = judge.with_raw(found, rows.raw_score, *truth)
            found = judge.with_verdict(found, rows.newest, rows.probability, *truth)
        except DataError as error:
            yield replace(found, problem=str(error))
        else:
            expected = float(rows.weight @ rows.probability)
            yield replace(found, observed=found.positives, expected=expected)


def _totals(entries: Sequence[Judgement]) -> Totals | None:
    parts = [(each, each.raw, each.judged) for each in entries if each.raw and each.judged]
    if not parts:
        return None
    weight = sum(each.weight for each, _, _ in parts)
    return Totals(
        rows=sum(each.rows for each, _, _ in parts),
        weight=weight,
        positives=sum(each.positives for each, _, _ in parts),
        raw_expected=sum(raw.expected for _, raw, _ in parts),
        expected=sum(judged.expected for _, _, judged in parts),
        raw_log_loss=sum(each.weight * raw.log_loss for each, raw, _ in parts) / weight,
        log_loss=sum(each.weight * judged.log_loss for each, _, judged in parts) / weight,
    )
