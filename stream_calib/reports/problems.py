"""What a report opens with: what is wrong, what that costs, and what mends it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stream_calib.evaluation.assessment import Assessment, SegmentAssessment
from stream_calib.evaluation.judging import Judgement
from stream_calib.evaluation.verdicts import Verdict
from stream_calib.reports.wording import count, counted, listed

_OFF = (Verdict.DRIFT, Verdict.WRONG_SLOPE)


class Remedies(NamedTuple):
    """Commands, or a notebook's calls."""

    fit: str = "stream-calib fit FILE --out fit.toml"
    refit: str = "stream-calib refit FILE --out refit.toml"
    segment_fit: str = "stream-calib segment fit FILE --out fitted-segments.toml"
    segment_refit: str | None = None
    """Where `refit` does not fit segments too."""


class Problem(NamedTuple):
    verdict: Verdict
    what: str
    cost: str
    advice: str
    command: str = ""


def problems(assessment: Assessment, remedies: Remedies) -> Iterator[Problem]:
    """In the order in which to mend them: a segment's weights belong to its inputs."""
    if models := [each for each in assessment.models if each.verdict in _OFF]:
        command = remedies.refit if assessment.is_calibrated else remedies.fit
        yield _off_target(models, "model", "Fit them anew, and publish the result:", command)
    off = [each for each in assessment.segments if each.verdict in _OFF]
    if plain := [each for each in off if each.combine != "logistic"]:
        advice = "Fixed rules take their inputs to be independent. Fit their weights"
        advice += ", after the models," if models else ","
        advice += " and publish the result:"
        yield _off_target(plain, "segment", advice, remedies.segment_fit)
    if fitted := [each for each in off if each.combine == "logistic"]:
        advice = "Fit their weights anew, and publish the result:"
        yield _off_target(
            fitted, "fitted segment", advice, remedies.segment_refit or remedies.refit
        )
    if uneven := [each for each in assessment.entries if each.verdict is Verdict.DRIFT_IN_PART]:
        values = listed(sorted({name or "empty" for each in uneven for name in each.off_in}))
        yield Problem(
            Verdict.DRIFT_IN_PART,
            f"Off target where {assessment.by_column} is {values}, though not overall: "
            f"{listed(list(map(str, uneven)))}.",
            _cost(uneven),
            "No calibration mends this, as it sees only the score. "
            f"Train the model again with {assessment.by_column} as a feature.",
        )


def _off_target(entries: Sequence[Judgement], noun: str, advice: str, command: str) -> Problem:
    names = listed([str(each).removeprefix("segment ") for each in entries])
    what = f"{counted(len(entries), noun)} {'is' if len(entries) == 1 else 'are'} off: {names}."
    expected = sum(each.judged.expected for each in entries if each.judged)
    observed = sum(each.positives for each in entries)
    totals = f"{count(expected)} conversions were expected, and {count(observed)} happened."
    return Problem(entries[0].verdict, what, f"{totals} {_cost(entries)}", advice, command)


def _cost(entries: Sequence[Judgement]) -> str:
    """Errors in both directions add up, since each misprices its own customers."""
    miscount = sum(each.miscount for each in entries)
    net = abs(sum(each.positives - each.judged.expected for each in entries if each.judged))
    lead = (
        "That miscounts"
        if miscount < net + 1
        else "With no error cancelling another, that miscounts"
    )
    cost = f"{lead} {count(miscount)} conversions"
    valued = [each for each in entries if isinstance(each, SegmentAssessment) and each.value]
    if not valued:
        return f"{cost}."
    money = sum(each.miscount * (each.value or 0) for each in valued)
    return f"{cost}, worth {money:,.2f} in expected value."
