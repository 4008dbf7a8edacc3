"""A segment's definition in words."""

from stream_calib.registry.entries import Segment, SegmentInput


def input_name(each: SegmentInput) -> str:
    name = each.model if each.target is None else f"{each.model}[{each.target}]"
    return f"not {name}" if each.negate else name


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
    if segment.top_share is not None:
        return f"top {100 * segment.top_share:g}%"
    if segment.top_n is not None:
        return f"top {segment.top_n:,}"
    if segment.min_probability is not None:
        return f"at least {segment.min_probability:g}"
    return "everyone"
