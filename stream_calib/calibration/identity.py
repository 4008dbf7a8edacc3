"""The method for flags, and for scores that are true probabilities already."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stream_calib.calibration.base import FormulaCalibrator
from stream_calib.columns import Floats


@dataclass(frozen=True)
class Identity(FormulaCalibrator):
    """Gives each score back as it is."""

    method = "identity"

    def coefficients(self) -> tuple[float, ...]:
        return ()

    @staticmethod
    def formula(scores: Floats, coefficients: Sequence[float] | Sequence[Floats]) -> Floats:
        return np.abs(scores)  # A copy, in which -0.0 is 0.0.
