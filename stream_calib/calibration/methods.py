"""The list of methods, and the way from a registry entry's keys to one of them."""

from collections.abc import Mapping
from dataclasses import MISSING, fields
from typing import Any

from stream_calib.calibration.base import Calibrator, ClassCalibrator
from stream_calib.calibration.identity import Identity
from stream_calib.calibration.isotonic import Isotonic
from stream_calib.calibration.logistic import Beta, Intercept, Platt
from stream_calib.calibration.prior import ClassPrior, Prior
from stream_calib.calibration.spline import Spline
from stream_calib.calibration.temperature import Temperature
from stream_calib.errors import did_you_mean

METHODS: tuple[type[Calibrator] | type[ClassCalibrator], ...] = (
    Prior,
    Identity,
    Intercept,
    Platt,
    Beta,
    Spline,
    Isotonic,
    ClassPrior,
    Temperature,
)


def parse_calibrator(parameters: Mapping[str, Any]) -> Calibrator | ClassCalibrator:
    """Build a calibrator from `method` and that method's keys; raise ValueError if one is wrong."""
    given = dict(parameters)
    name = given.pop("method", None)
    candidates = [method for method in METHODS if method.method == name]
    if not candidates:
        names = list(dict.fromkeys(method.method for method in METHODS))
        problem = "method is missing" if name is None else f"unknown method {name!r}"
        raise ValueError(f"{problem}: use {', '.join(names)}.{did_you_mean(str(name), names)}")

    # The binary and the multi-class prior share a name, and differ in their keys.
    method = max(candidates, key=lambda kind: sum(field.name in given for field in fields(kind)))
    known = [field.name for field in fields(method)]
    for key in given:
        if key not in known:
            raise ValueError(
                f"unknown key {key!r}: method {name!r} takes {', '.join(known) or 'none'}."
                + did_you_mean(key, known)
            )
    if missing := [f.name for f in fields(method) if f.default is MISSING and f.name not in given]:
        raise ValueError(f"method {name!r} needs {' and '.join(missing)}")
    return method(**given)
