"""What holds for every method. A new one is found, fitted and tested with no change here."""

import tomllib

import numpy as np
import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from stream_calib import calibration
from stream_calib.calibration import (
    METHODS,
    Calibrator,
    CalibratorBank,
    ClassCalibrator,
    ClassPrior,
    Identity,
    Prior,
    parse_calibrator,
)
from stream_calib.calibration.base import Method
from stream_calib.calibration.sample import ClassSample, Sample
from tests.support.labelled import made_up, made_up_classes

UNFITTED = {
    Prior: [Prior(original_rate=0.002, sampled_rate=0.5), Prior(positive_weight=1e-100)],
    Identity: [Identity()],
    ClassPrior: [ClassPrior({"a": 0.9, "b": 0.09, "c": 0.01})],
}
HARD_SCORES = [0.0, 5e-324, 1e-320, 1e-300, 1e-17, 0.5, 1 - 2**-53, 1.0]
SCORES = np.sort(np.append(np.random.default_rng(0).random(300), HARD_SCORES))
CLASS_SCORES = np.vstack([made_up_classes(300)[0], np.eye(3), [[1e-320, 0.5, 0.5]]])


def examples(method):
    if method in UNFITTED:
        return UNFITTED[method]
    if issubclass(method, ClassCalibrator):
        scores, labels = made_up_classes(500)
        return [method.fit(ClassSample.of(list("abc"), scores, labels))]
    scores, labels = made_up(500, slope=0.6, offset=-1)
    like_a_forest, like_naive_bayes = scores.round(1), scores**150
    return [
        method.fit(Sample.of(each, labels)) for each in (scores, like_a_forest, like_naive_bayes)
    ]


EVERY = [each for method in METHODS for each in examples(method)]
BINARY = [each for each in EVERY if isinstance(each, Calibrator)]
every = pytest.mark.parametrize("calibrator", EVERY, ids=lambda each: type(each).__name__)


def scores_for(calibrator):
    return SCORES if isinstance(calibrator, Calibrator) else CLASS_SCORES


def test_no_method_is_missing_from_the_list():
    def named(kind):
        own = {kind} if "method" in vars(kind) else set()
        return own.union(*map(named, kind.__subclasses__()))

    assert named(Method) == set(METHODS)
    assert {method.__name__ for method in METHODS} <= set(calibration.__all__)


@every
@pytest.mark.filterwarnings("error")
def test_gives_finite_probabilities(calibrator):
    scores = scores_for(calibrator)
    probabilities = calibrator(scores)
    assert probabilities.shape == scores.shape
    assert ((probabilities >= 0) & (probabilities <= 1)).all()
    assert scores.ndim == 1 or probabilities.sum(axis=1) == pytest.approx(1)
    assert len(calibrator(scores[:0])) == 0


@every
def test_keeps_order(calibrator):
    if isinstance(calibrator, Calibrator):
        rising = calibrator(SCORES)
    else:
        rising = calibrator(np.column_stack([SCORES, (1 - SCORES) / 2, (1 - SCORES) / 2]))[:, 0]
    assert (np.diff(rising) >= 0).all()
    assert rising[-1] > rising[0]


@every
def test_is_the_same_after_a_trip_through_toml(calibrator):
    before = calibrator(scores_for(calibrator))
    copy = parse_calibrator(tomllib.loads(tomli_w.dumps(calibrator.parameters())))
    assert copy == calibrator
    assert hash(copy) == hash(calibrator)
    assert np.array_equal(copy(scores_for(calibrator)), before)


@every
def test_is_the_same_alone_and_in_a_batch(calibrator):
    scores = scores_for(calibrator)
    together = calibrator(scores)
    assert np.array_equal([calibrator(score) for score in scores], together)
    assert np.array_equal(calibrator(np.asfortranarray(scores)[::-3]), together[::-3])


@given(st.lists(st.sampled_from(BINARY), min_size=1, max_size=12), st.integers(0, 2**32))
def test_a_bank_gives_what_each_calibrator_gives(calibrators, seed):
    index = np.random.default_rng(seed).integers(len(calibrators), size=len(SCORES))
    each_alone = np.array([calibrator(SCORES) for calibrator in calibrators])
    expected = each_alone[index, np.arange(len(SCORES))]
    assert np.array_equal(CalibratorBank(calibrators)(index, SCORES), expected)


def test_an_empty_bank_serves_an_empty_batch():
    assert len(CalibratorBank([])(np.zeros(0, dtype=np.int64), np.zeros(0))) == 0


@every
@pytest.mark.parametrize("wrong", [float("nan"), float("inf"), 10**400, "0.5", True, [], {}])
def test_refuses_a_parameter_that_is_no_number(calibrator, wrong):
    for key in calibrator.parameters():
        with pytest.raises(ValueError, match=key):
            parse_calibrator(calibrator.parameters() | {key: wrong})


@pytest.mark.parametrize(
    ("method", "keys", "message"),
    [
        ("plat", {}, "Did you mean 'platt'"),
        (None, {}, "method is missing"),
        ("prior", {}, "none of them"),
        ("prior", {"original_rate": 0.1}, "original_rate with sampled_rate"),
        ("prior", {"positive_weight": 2, "negative_keep_rate": 0.5}, "alone"),
        ("prior", {"orignal_rate": 0.1}, "Did you mean 'original_rate'"),
        ("prior", {"original_rate": 10, "sampled_rate": 0.5}, "for 10%, write 0.1"),
        ("prior", {"original_rate": 0, "sampled_rate": 0.5}, "above 0"),
        ("prior", {"negative_keep_rate": 20}, "at most 1"),
        ("prior", {"original_rates": {"a": 0.5, "b": 0.2}}, "sum to 1"),
        (
            "prior",
            {"original_rates": {"a": 0.5, "b": 0.5}, "sampled_rates": {"a": 0.5, "c": 0.5}},
            "same classes",
        ),
        ("platt", {"slope": 1}, "needs offset"),
        ("platt", {"slope": -1, "offset": 0}, "slope must be above 0"),
        ("intercept", {"offset": 0, "clamp": 0.5}, "clamp"),
        ("beta", {"a": -1, "b": 1, "c": 0}, "keep order"),
        ("isotonic", {"scores": [0.1, 0.2], "probabilities": [0.3, 0.2]}, "ascending"),
        ("isotonic", {"scores": [0.1, 0.1], "probabilities": [0.2, 0.3]}, "differ"),
        ("isotonic", {"scores": [0.1], "probabilities": [0.2, 0.3]}, "one for each"),
    ],
)
def test_a_wrong_entry_is_explained(method, keys, message):
    with pytest.raises(ValueError, match=message):
        parse_calibrator({"method": method} | keys)
