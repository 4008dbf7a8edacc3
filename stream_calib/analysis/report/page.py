"""The report: what is wrong and what mends it, as one self-contained HTML page or as JSON."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import msgspec
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined, Template

from stream_calib.analysis import verdicts
from stream_calib.analysis.assessment import Assessment, SegmentAssessment, unjudged
from stream_calib.analysis.refit.estimates import SLOPES
from stream_calib.analysis.report import charts, wording
from stream_calib.analysis.report.wording import (
    count,
    listed,
    models_and_segments,
    sentence,
)
from stream_calib.analysis.verdicts import Judgement, Verdict
from stream_calib.errors import counted
from stream_calib.times import HOUR, format_duration, format_time

JSON_FORMAT = 1
MOST_CHARTED = 100
"""Every entry has a verdict, and the worst have charts: more would make the page slow to open."""
_MOST_CAUSES = 3


class Remedies(NamedTuple):
    """Commands, or a notebook's calls."""

    fit: str = "stream-calib fit FILE --out fit.toml"
    refit: str | None = "stream-calib refit FILE --out refit.toml"
    """A notebook has none."""
    segment_fit: str = "stream-calib segment fit FILE --out fitted-segments.toml"


class Problem(NamedTuple):
    verdict: Verdict
    what: str
    detail: str
    advice: str
    command: str = ""


def problems(assessment: Assessment, remedies: Remedies) -> Iterator[Problem]:
    """What was not judged, and then what is off. Only what a fit would change gets a command."""
    yield from _not_judged(assessment, remedies)
    mended, recovered, unfit, lately, steadily = [], [], [], [], []
    for entry in (each for each in assessment.entries if each.is_off):
        if entry.mended_by:
            mended.append(entry)
        elif entry.has_recovered:
            recovered.append(entry)
        elif not _can_be_fitted(entry):
            unfit.append(entry)
        elif entry.latest_differs:
            lately.append(entry)
        else:
            steadily.append(entry)
    if unfit:
        advice = (
            "No fit mends this: no positive came, or higher scores are not shown to come true "
            "more often. Check the outcomes, and then the model."
        )
        yield _off_target(unfit, advice)
    yield from _off_throughout(steadily, assessment, remedies)
    yield from _off_lately(lately, assessment, remedies)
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
    if mended:
        advice = f"Registry version {mended[0].mended_by} has mended this. There is nothing to fit."
        yield _off_target(mended, advice, past=True)
    if recovered:
        advice = "The latest period does not show this error, so there is nothing to fit."
        yield _off_target(recovered, advice, past=True)


def _not_judged(assessment: Assessment, remedies: Remedies) -> Iterator[Problem]:
    def problem(
        names: list[str], noun: str, detail: str, advice: str = "", command: str = ""
    ) -> Problem:
        what = f"{counted(len(names), noun)} {'was' if len(names) == 1 else 'were'} not judged"
        return Problem(Verdict.NOT_JUDGED, f"{what}: {listed(names)}.", detail, advice, command)

    models = unjudged(assessment.models)
    if new := [each for each in models if each.lacks_calibration]:
        advice = "Publish their priors. Or fit them, and publish the result:"
        detail = f"Registry version {assessment.registry_version} has no calibration for them."
        yield problem(_names(new), "model", detail, advice, remedies.fit)
    if broken := [each for each in models if not each.lacks_calibration]:
        yield problem(_names(broken), "model", _causes(broken))
    if assessment.absent:
        detail = "The registry has a live calibration for each, but the file has no score."
        advice = "If one is no longer in use, retire it. If it is, check the version that it sends."
        yield problem(assessment.absent, "live model", detail, advice)
    if segments := unjudged(assessment.segments):
        yield problem(_names(segments), "segment", _causes(segments))
    if assessment.registry_problem:
        what = "The registry could not be read, so no segment was judged."
        yield Problem(Verdict.NOT_JUDGED, what, assessment.registry_problem, "")


def _causes(entries: Sequence[Judgement]) -> str:
    causes = list(dict.fromkeys(sentence(each.problem or "") for each in entries))
    more = ["The table has the other causes."] if len(causes) > _MOST_CAUSES else []
    return " ".join(causes[:_MOST_CAUSES] + more)


def _can_be_fitted(entry: Judgement) -> bool:
    if not (entry.latest.observed if entry.latest and entry.latest_differs else entry.positives):
        return False
    slope = entry.raw.slope if entry.raw else None
    return isinstance(entry, SegmentAssessment) or (slope is not None and slope > 0)


def _off_throughout(
    entries: Sequence[Judgement], assessment: Assessment, remedies: Remedies
) -> Iterator[Problem]:
    """In the order in which to mend them: a segment's weights belong to its inputs."""
    refitted, others = _by_remedy(entries, assessment, remedies)
    models = [each for each in others if not isinstance(each, SegmentAssessment)]
    if models:
        yield _off_target(models, "Fit them anew, and publish the result:", remedies.fit)
    if refitted and remedies.refit:
        advice = (
            "Adjust them, and publish the result. One that has learn = false, or that a person "
            "changed after these scores, needs a new fit instead."
        )
        yield _off_target(refitted, advice, remedies.refit)
    if segments := [each for each in others if isinstance(each, SegmentAssessment)]:
        after = ", after the models" if len(segments) < len(entries) else ""
        advice = f"Fit their weights{after}, and publish the result:"
        yield _off_target(segments, advice, remedies.segment_fit)


def _by_remedy(
    entries: Sequence[Judgement], assessment: Assessment, remedies: Remedies
) -> tuple[list[Judgement], list[Judgement]]:
    """Those that `refit` can mend, and those that need another shape."""

    def can_refit(entry: Judgement) -> bool:
        if not isinstance(entry, SegmentAssessment):
            slope = (entry.judged and entry.judged.slope) or 1
            return assessment.is_calibrated and SLOPES[0] <= slope - 1 <= SLOPES[1]
        # It keeps a segment to the event that it was fitted to, which may not be revenue.
        if assessment.by_revenue or entry.verdict is Verdict.WRONG_SLOPE:
            return False
        # An overlap can only raise a product, and lower an `any`.
        is_too_low = (entry.ratio or 1) > 1
        return entry.combine in ("logistic", "product" if is_too_low else "any")

    refitted: list[Judgement] = []
    others: list[Judgement] = []
    for entry in entries:
        (refitted if remedies.refit and can_refit(entry) else others).append(entry)
    return refitted, others


def _off_lately(
    entries: Sequence[Judgement], assessment: Assessment, remedies: Remedies
) -> Iterator[Problem]:
    """A fit to the whole file would settle between the old level and the new one."""
    check = "Check that the period's outcomes are complete. If they are,"
    refitted, others = _by_remedy(entries, assessment, remedies)
    if refitted and assessment.period:
        start = min(each.latest.start for each in refitted if each.latest)
        hours = max(math.ceil((assessment.period[1] - start) / HOUR), 1)
        command = f"{remedies.refit} --recent {format_duration(hours * HOUR)}"
        advice = f"{check} adjust to that period alone, and publish the result:"
        yield _off_in_latest(refitted, advice, command)
    if others:
        advice = f"{check} label only the scores of that period, and fit on those: models first."
        yield _off_in_latest(others, advice)


def _off_in_latest(entries: Sequence[Judgement], advice: str, command: str = "") -> Problem:
    periods = [each.latest for each in entries if each.latest]
    expected = count(sum(each.expected for each in periods))
    observed = count(sum(each.observed for each in periods))
    since = min(each.name for each in periods)
    what = f"{_subject(entries)} off in the latest period: {listed(_names(entries))}."
    detail = f"Since {since}, {expected} conversions were expected, and {observed} happened."
    return Problem(Verdict.DRIFT_LATELY, what, detail, advice, command)


def _off_target(
    entries: Sequence[Judgement], advice: str, command: str = "", *, past: bool = False
) -> Problem:
    what = f"{_subject(entries, past)} off: {listed(_names(entries))}."
    expected = sum(each.judged.expected for each in entries if each.judged)
    observed = sum(each.positives for each in entries)
    totals = f"{count(expected)} conversions were expected, and {count(observed)} happened."
    tone = Verdict.WATCH if past else entries[0].verdict
    return Problem(tone, what, f"{totals} {_cost(entries)}", advice, command)


def _subject(entries: Sequence[Judgement], past: bool = False) -> str:
    """Such as "2 models and 1 segment are"."""
    segments = sum(isinstance(each, SegmentAssessment) for each in entries)
    one, many = ("was", "were") if past else ("is", "are")
    verb = one if len(entries) == 1 else many
    return f"{models_and_segments(len(entries) - segments, segments)} {verb}"


def _names(entries: Sequence[Judgement]) -> list[str]:
    return [str(each).removeprefix("segment ") for each in entries]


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


def templates(*packages: str) -> Environment:
    """Those of the packages and then the report's, with its ways to write a number."""
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(each) for each in (*packages, __package__ or "")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for number in (wording.count, wording.percent, wording.decimal, wording.significant):
        environment.filters[number.__name__] = number
    return environment


@cache
def _report_template() -> Template:
    environment = templates()
    environment.filters["day"] = lambda time: format_time(time)[:10]
    environment.globals |= {"charts": charts, "wording": wording, "verdicts": verdicts}
    return environment.get_template("report.html")


def render_report(assessment: Assessment, source: str, remedies: Remedies | None = None) -> str:
    """`source` names the file of labelled scores."""
    return _report_template().render(
        report=assessment,
        source=source,
        problems=list(problems(assessment, remedies or Remedies())),
        most_charted=MOST_CHARTED,
    )


def report_json(assessment: Assessment) -> dict[str, Any]:
    heading = {
        "format": JSON_FORMAT,
        "headline": wording.headline(assessment),
        "passed": assessment.passed,
        "drift": bool(assessment.drifted),
    }
    return heading | dict(msgspec.to_builtins(assessment))
