"""The customers whom an analysis is to look at."""

from dataclasses import dataclass

import numpy as np

from stream_calib.columns import Bools, Texts
from stream_calib.errors import UsageError
from stream_calib.store.hashing import hash_texts, mix

_SAMPLE_SALT = np.uint64(0x73616D706C65)
"""Keeps a sample apart from the partitions and the ties of a ranking, which use the plain hash."""


@dataclass(frozen=True)
class Cohort:
    share: float = 1.0
    """The same customers in every file and run. A greater share holds those of a smaller."""

    def __post_init__(self) -> None:
        if not 0 < self.share <= 1:
            raise UsageError("--sample is a share above 0, up to 1. For 5%, write 0.05.")

    def rows(self, customer_id: Texts) -> Bools:
        if self == EVERYONE:
            return np.ones(len(customer_id), dtype=np.bool_)
        if (customer_id == b"").any():
            raise UsageError(f"To take {self}, every row needs a customer_id.")
        return mix(hash_texts(customer_id) ^ _SAMPLE_SALT) < self.share * 2.0**64

    def __str__(self) -> str:
        return f"a sample of {100 * self.share:g}% of the customers"


EVERYONE = Cohort()
