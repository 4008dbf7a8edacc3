import pytest

from stream_calib.registry.entries import Calibration, Segment, SegmentInput
from stream_calib.registry.versions import Version
from tests.support.entries import prior, segment

CLASSES = {"model": "m", "model_version": 1, "method": "prior"}
CLASSES["original_rates"] = {"a": 0.9, "b": 0.1}


def test_the_threshold_is_the_sampled_rate_unless_given():
    assert prior("m", sampled_rate=0.3).raw_threshold == 0.3
    assert prior("m", sampled_rate=0.3, threshold=0).raw_threshold == 0


def test_an_integer_means_its_text():
    assert prior("m", 7, version=3).key == ("m", "3", "7")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"version": 3.10}, "model_version: write it in quotes"),
        ({"version": True}, "model_version: must be text"),
        ({"target": ""}, "target: must be 1 to 256 bytes"),
        ({"target": "é" * 129}, "target: must be 1 to 256 bytes"),
        ({"treshold": 0.5}, "unknown key 'treshold'. Did you mean 'threshold'"),
        ({"sample_rate": 0.5}, "Did you mean 'sampled_rate'"),
        ({"threshold": 1.5}, "threshold: .*less than or equal to 1"),
        ({"threshold": float("nan")}, "threshold: .*finite"),
        ({"status": "off"}, "status: .*'live', 'shadow' or 'retired'"),
        ({"rate": 0}, "original_rate"),
    ],
)
def test_a_bad_calibration_names_its_key(keys, message):
    with pytest.raises(ValueError, match=message):
        prior("m", **keys)


@pytest.mark.parametrize("keys", [{"target": "a"}, {"threshold": 0.5}])
def test_a_multi_class_entry_has_no_target_or_threshold(keys):
    with pytest.raises(ValueError, match=f"{next(iter(keys))}: leave it out"):
        Calibration.from_dict(CLASSES | keys)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"name": "a/b"}, "name: cannot hold '/'"),
        ({"inputs": []}, "inputs: give 1 to"),
        ({"inputs": "m"}, "inputs: .*a list"),
        ({"inputs": ["m"]}, r"inputs\[0\]: must be a table"),
        ({"inputs": [{"model": "m", "negated": True}]}, r"inputs\[0\]: .*Did you mean 'negate'"),
        ({"inputs": [{"model": "m", "default": 2}]}, r"inputs\[0\]: default"),
        ({"inputs": [{"model": "m"}] * 2}, "twice"),
        ({"top_share": 0.1, "top_n": 5}, "top_share and top_n each set the cut"),
        ({"top_share": 10}, "top_share"),
        ({"top_n": True}, "top_n"),
        ({"weights": [1]}, "only apply with"),
        ({"combine": "mean", "weights": [1, 2]}, "one for each"),
        ({"combine": "mean", "weights": [0]}, r"weights\[0\]"),
        ({"offset": 1}, "offset: it only applies with"),
        ({"combine": "any", "event": "all"}, "event: it only applies with"),
        ({"combine": "logistic", "event": "both"}, "event: .*'all' or 'any'"),
        ({"combine": "logistic", "weights": [1, 2]}, "one for each"),
        ({"exclude": [{"model": "m", "negate": True}]}, r"exclude\[0\]: unknown key 'negate'"),
        ({"control_share": 10}, "control_share"),
        ({"control_salt": "spring"}, "only applies with a control_share"),
        ({"max_age": 30}, "max_age: .*not a duration"),
        ({"topshare": 0.1}, "Did you mean 'top_share'"),
    ],
)
def test_a_bad_segment_names_its_key(keys, message):
    with pytest.raises(ValueError, match=message):
        Segment.from_dict({"name": "s", "inputs": [{"model": "m"}]} | keys)


def test_zeros_are_not_taken_for_defaults():
    values = {"name": "s", "inputs": [{"model": "m", "default": 0.0, "negate": True}]}
    values |= {"min_probability": 0.0, "value": 0.0, "max_age": "30d", "emit": "all"}
    parsed = Segment.from_dict(values)
    assert parsed.inputs == (SegmentInput("m", None, True, 0.0),)
    assert parsed.to_dict() == values


def test_a_targets_own_entry_comes_before_the_general_one():
    own, general = prior("m", "acme", status="retired"), prior("m")
    version = Version(1, (general, own))
    found = [version.calibration_for("m", "1", target) for target in ("acme", "other", None)]
    assert found == [own, general, general]
    assert version.calibration_for("m", "2", "acme") is None


def test_the_digest_follows_the_entries_and_nothing_else():
    a, b = prior("a"), prior("b")
    digest = Version(1, (a, b)).digest
    assert Version(2, (b, a), message="again", published_at=5).digest == digest
    assert Version(1, (a, b), (segment("s", "a"),)).digest != digest
