"""Finds the registry's entries by the names that a person gives."""

from stream_calib.errors import UsageError, did_you_mean
from stream_calib.registry.entries import CalibrationKey
from stream_calib.registry.versions import Version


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
