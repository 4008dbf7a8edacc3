"""Finds the registry's entries by the names that a person gives."""

from stream_calib.errors import StreamCalibError, UsageError, did_you_mean
from stream_calib.registry.entries import CalibrationKey, Segment
from stream_calib.registry.versions import Version


def require_segment(version: Version, name: str) -> Segment:
    if name not in version.segments_by_name:
        hint = did_you_mean(name, version.segments_by_name) or " See `stream-calib segment list`."
        raise StreamCalibError(f"Registry version {version.number} has no segment {name!r}.{hint}")
    return version.segments_by_name[name]


def calibration_keys(version: Version, *wanted: str | None) -> list[CalibrationKey]:
    """`wanted` is a model, a model version and a target. None matches any."""
    keys = list(version.calibrations_by_key)
    for at, (part, name) in enumerate(zip(("model", "version", "target"), wanted, strict=True)):
        known = {key[at] or "" for key in keys}
        if name is not None and name not in known:
            raise UsageError(
                f"No calibration matches {part} {name!r}.{did_you_mean(name, known)} "
                "See `stream-calib registry show`."
            )
        keys = [key for key in keys if name in (None, key[at] or "")]
    return keys
