"""Notices labelled rows that were down-sampled as the training data were, and have no weights."""

import numpy as np

from stream_calib.calibration.prior import ClassPrior, Prior
from stream_calib.calibration.sample import ClassSample, DataError, Sample
from stream_calib.columns import Floats

_NEAR = 0.2
"""Of the way from the sampled rates to the original ones."""
_DECISIVE_LOG_LIKELIHOOD = 10


class DownSampled(DataError):
    """A fit to these rows would undo the prior's correction."""


def refuse_down_sampled(sample: Sample, prior: Prior) -> None:
    if prior.positive_weight:
        return  # No rows were dropped in training, so there is no such holdout.
    weights = sample.weights / sample.weights.sum()
    corrected = prior(sample.scores)
    observed = sample.positives.sum() / sample.weights.sum()
    sampled = prior.sampled_rate or weights @ sample.scores
    original = prior.original_rate or weights @ corrected
    if _looks_down_sampled(sample, corrected, observed - sampled, original - sampled):
        raise DownSampled(
            f"the rows look down-sampled: {observed:.1%} are positive, which is near the "
            f"{sampled:.1%} of training and far from the true {original:.1%}"
        )


def refuse_down_sampled_classes(sample: ClassSample, prior: ClassPrior) -> None:
    count = len(sample.classes)
    observed = np.bincount(sample.labels, sample.weights, count) / sample.weights.sum()
    sampled = np.array(list((prior.sampled_rates or {}).values()) or [1 / count] * count)
    original = np.array(list(prior.original_rates.values()))
    if _looks_down_sampled(sample, prior(sample.scores), observed - sampled, original - sampled):
        raise DownSampled(
            "the rows look down-sampled: the classes have the shares of training, and not "
            "their true ones"
        )


def _looks_down_sampled(
    sample: Sample | ClassSample,
    corrected: Floats,
    observed_gap: Floats | float,
    original_gap: Floats | float,
) -> bool:
    """Rows that were picked for their high scores have a high rate too, but suit the prior."""
    raw_is_better_by = sample.log_loss(corrected) - sample.log_loss(sample.scores)
    return bool(
        np.abs(observed_gap).sum() < _NEAR * np.abs(original_gap).sum()
        and raw_is_better_by * sample.weights.sum() > _DECISIVE_LOG_LIKELIHOOD
    )
