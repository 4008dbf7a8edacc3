"""Numbers and verdicts as a reader would say them."""

import math

from stream_calib.evaluation.assessment import Assessment, ModelAssessment
from stream_calib.evaluation.judging import Judgement
from stream_calib.evaluation.verdicts import Verdict, is_telling

MISSING = "–"
VERDICT_NAMES = {
    Verdict.DRIFT: "Drifted",
    Verdict.DRIFT_IN_PART: "Off in part",
    Verdict.WRONG_SLOPE: "Wrong slope",
    Verdict.NOT_JUDGED: "Not judged",
    Verdict.WATCH: "Watch",
    Verdict.TOO_FEW: "Too few outcomes",
    Verdict.ON_TARGET: "On target",
}


def count(value: float | None) -> str:
    if value is None:
        return MISSING
    return f"{value:,.0f}" if value >= 10 or value == round(value) else f"{value:.2g}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def scores(rows: int) -> str:
    return counted(rows, "score")


def listed(names: list[str]) -> str:
    shown = names if len(names) <= 4 else [*names[:3], f"{len(names) - 3:,} more"]
    return " and ".join(filter(None, (", ".join(shown[:-1]), shown[-1])))


def short_count(value: float) -> str:
    """At most four characters, to stand over a narrow bar."""
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= 0.9995 * size:
            return f"{value / size:.{0 if value >= 9.95 * size else 1}f}{letter}"
    return f"{value:.0f}"


def percent(share: float | None) -> str:
    if share is None:
        return MISSING
    return "<0.0001%" if 0 < share < 1e-6 else f"{100 * share:.3g}%"


def decimal(value: float | None, places: int = 2) -> str:
    if value is None:
        return MISSING
    return f"{value:.{places}f}" if abs(value) < 1e4 else f"{value:.1e}"


def significant(value: float | None) -> str:
    return MISSING if value is None else f"{value:#.3g}".rstrip(".")


def ratio(model: Judgement) -> str:
    """Observed ÷ expected, with its interval."""
    value = model.judged.observed_over_expected if model.judged else None
    if value is None or model.interval is None:
        return MISSING
    return f"{decimal(value)} ({' to '.join(map(decimal, model.interval))})"


def verdict_name(entry: Judgement, is_calibrated: bool) -> str:
    """Only a calibrated model has something to drift from."""
    can_drift = is_calibrated and isinstance(entry, ModelAssessment)
    is_off = entry.verdict is Verdict.DRIFT and not can_drift
    return "Off target" if is_off else VERDICT_NAMES[entry.verdict]


def finding(model: Judgement) -> str:
    """One sentence that gives the reason for the verdict."""
    judged = model.judged
    if judged is None:
        problem = model.problem or ""
        return f"{problem[:1].upper()}{problem[1:]}."
    if model.verdict is Verdict.WRONG_SLOPE:
        slope = judged.slope or 0
        fault = "Too extreme" if slope < 1 else "Too cautious"
        return f"{fault if slope > 0 else 'No guide'}: the slope is {slope:.2f}."
    if model.verdict is Verdict.DRIFT_IN_PART:
        off = (each for each in model.by if each.name in model.off_in)
        worst = max(off, key=lambda each: abs(each.observed - each.expected))
        others = f" It is off for {len(model.off_in) - 1} more." * (len(model.off_in) > 1)
        return (
            f"For {worst.name or 'the empty value'}, expected {count(worst.expected)} positives, "
            f"and saw {count(worst.observed)}.{others}"
        )
    if model.verdict is Verdict.WATCH and not is_telling(model.slope_interval):
        predicts = against_what_happened(judged.expected, model.positives)
        return f"Predicts {predicts}, and is not shown to tell customers apart."
    if model.verdict is Verdict.TOO_FEW or not model.positives or judged.expected < 0.005:
        return f"Expected {count(judged.expected)} positives, and saw {count(model.positives)}."
    return f"Predicts {against_what_happened(judged.expected, model.positives)}."


def against_what_happened(expected: float, observed: float) -> str:
    times = expected / observed
    if times >= 1.95:
        return f"{times:,.1f} times what happened"
    if math.isclose(times, 1, abs_tol=0.005):
        return "what happened"
    return f"{abs(times - 1):.0%} {'more' if times > 1 else 'less'} than happened"


def headline(assessment: Assessment) -> str:
    models, segments = (
        [each.verdict for each in entries if each.judged]
        for entries in (assessment.models, assessment.segments)
    )
    if not models:
        return "No model could be judged"
    faults = _fault(models, "model", assessment.is_calibrated), _fault(segments, "segment", False)
    if text := ", and ".join(filter(None, faults)):
        return text[0].upper() + text[1:]
    if {*models, *segments} == {Verdict.TOO_FEW}:
        return "Too few outcomes to tell yet"
    scope = counted(len(models), "model")
    scope += f" and {counted(len(segments), 'segment')}" if segments else ""
    return "No drift found" + (f" in {scope}" if len(models + segments) > 1 else "")


def _fault(verdicts: list[Verdict], noun: str, can_drift: bool) -> str:
    phrases = {
        Verdict.DRIFT: ("has", "have", "drifted") if can_drift else ("is", "are", "off target"),
        Verdict.DRIFT_IN_PART: ("is", "are", "off in part"),
        Verdict.WRONG_SLOPE: ("has", "have", "the wrong slope"),
    }
    for verdict, (one, many, state) in phrases.items():
        if faulty := verdicts.count(verdict):
            who = (
                f"the {noun}" if len(verdicts) == 1 else f"{faulty:,} of {len(verdicts):,} {noun}s"
            )
            return f"{who} {one if faulty == 1 else many} {state}"
    return ""
