"""A segment's definition in words."""

from stream_calib.registry.entries import Exclusion, Segment, SegmentInput


def feed_name(each: SegmentInput | Exclusion) -> str:
    return each.model if each.target is None else f"{each.model}[{each.target}]"


def input_name(each: SegmentInput) -> str:
    return f"not {feed_name(each)}" if each.negate else feed_name(each)


def formula(segment: Segment) -> str:
    names = [input_name(each) for each in segment.inputs]
    if segment.combine == "mean":
        return f"mean of {', '.join(names)}"
    if segment.combine == "logistic":
        weights = segment.weights or [1] * len(names)
        terms = "".join(
            f" {'−' if weight < 0 else '+'} {abs(weight):.4g} × logit({name})"
            for weight, name in zip(weights, names, strict=True)
        )
        return f"logistic({segment.offset or 0:.4g}{terms})"
    return (" × " if segment.combine == "product" else " or ").join(names)


def cut_rule(segment: Segment) -> str:
    rules = (
        segment.top_share and f"top {100 * segment.top_share:g}%",
        segment.top_n and f"top {segment.top_n:,}",
        segment.min_probability is not None and f"at least {segment.min_probability:g}",
    )
    return " and ".join(each for each in rules if each) or "everyone"
