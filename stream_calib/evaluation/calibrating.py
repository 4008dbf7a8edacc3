"""Applies a registry version to the scores of a whole file."""

from dataclasses import dataclass

import numpy as np

from stream_calib.calibration import ClassCalibrator, DataError
from stream_calib.calibration.sample import as_class_scores, as_scores
from stream_calib.columns import Bools, Floats, Ints
from stream_calib.evaluation.grouping import SeriesKey, by_series
from stream_calib.evaluation.scores import class_events
from stream_calib.events import Scores
from stream_calib.registry.entries import Calibration
from stream_calib.registry.versions import Version


@dataclass(frozen=True)
class Applied:
    """What a worker would give each row. In a series with a problem, `probability` is NaN."""

    probability: Floats
    positive: Bools
    live: Bools
    problems: dict[SeriesKey, str]


def apply_version(version: Version, scores: Scores) -> Applied:
    none = np.zeros(len(scores), dtype=np.bool_)
    applied = Applied(np.full(len(scores), np.nan), none, none.copy(), {})
    served: dict[Calibration, dict[SeriesKey, Ints]] = {}
    for series, rows in by_series(scores.model, scores.model_version, scores.target):
        if entry := version.calibration_for(*series):
            served.setdefault(entry, {})[series] = rows
        else:
            applied.problems[series] = (
                f"registry version {version.number} has no calibration for it"
            )
    for entry, members in served.items():
        together = isinstance(entry.calibrator, ClassCalibrator)
        for part in [list(members)] if together else [[series] for series in members]:
            rows = np.concatenate([members[series] for series in part])
            try:
                applied.probability[rows], applied.positive[rows] = _decide(
                    entry, scores.take(rows)
                )
            except DataError as error:
                applied.problems.update(dict.fromkeys(part, str(error)))
            else:
                applied.live[rows] = entry.status == "live"
    return applied


def _decide(entry: Calibration, scores: Scores) -> tuple[Floats, Bools]:
    calibrator = entry.calibrator
    if not isinstance(calibrator, ClassCalibrator):
        if scores.class_count.any():
            raise DataError("the scores are multi-class, but their calibration is not")
        raw = as_scores(scores.score)
        return calibrator(raw), raw >= entry.raw_threshold
    classes, rows = class_events(scores)
    if tuple(classes) != calibrator.classes:
        raise DataError(
            f"the scores have the classes {', '.join(classes)}, "
            f"but their calibration has {', '.join(calibrator.classes)}"
        )
    matrix = as_class_scores(scores.score[rows])
    probability, positive = np.empty(len(scores)), np.zeros(len(scores), dtype=np.bool_)
    probability[rows] = calibrator(matrix)
    positive[rows[np.arange(len(rows)), matrix.argmax(axis=1)]] = True
    return probability, positive
