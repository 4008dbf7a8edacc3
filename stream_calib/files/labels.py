"""A column of binary labels. The whole file settles what an unusual one means."""

from functools import cached_property

import numpy as np

from stream_calib.columns import Ints, Texts
from stream_calib.files.numbers import Ambiguous, Survey

_ENDS = (b"", b".0", b",0", b".00", b",00")
_ZEROS, _MINUS_ONES = ({start + end for end in _ENDS} for start in (b"0", b"-1"))
_NEGATIVE = {b"false", b"no", b"n", b"f", *_ZEROS}
_POSITIVE = {b"true", b"yes", b"y", b"t", b"+1", *(b"1" + end for end in _ENDS)}
_MOST_LABELS = 10_000


class LabelReader:
    def __init__(self, positive: str | None, survey: Survey) -> None:
        self._positive = positive and positive.strip().lower().encode()
        self._survey = survey
        self._has_positive = False

    def read(self, cells: Texts) -> Ints:
        """1 for positive, 0 for negative, and -1 for a cell that is neither."""
        distinct, index = np.unique(cells, return_inverse=True)
        words = list(map(_word, distinct.tolist()))
        self._has_positive |= self._positive in words
        meanings = map(self._meaning, distinct.tolist(), words)
        return np.fromiter(meanings, np.int64, len(words))[index]

    def _meaning(self, cell: bytes, word: bytes) -> int:
        if not word:
            return -1
        if self._positive:
            if not self._has_positive and self._positive not in self._words:
                raise Ambiguous(cell, f"is negative, as all are: {self._shown}. {_CHOOSE}")
            return word == self._positive
        if word in _POSITIVE or word in _NEGATIVE:
            return word in _POSITIVE
        # Beside 0 and 1, -1 stands for a label that is not known.
        if word in _MINUS_ONES and self._words.isdisjoint(_ZEROS):
            return 0
        if self._words.isdisjoint(_POSITIVE) or self._words.isdisjoint(_NEGATIVE | _MINUS_ONES):
            raise Ambiguous(cell, f"is neither 0 nor 1: {self._shown}. {_CHOOSE}")
        return -1

    @cached_property
    def _words(self) -> set[bytes]:
        words: set[bytes] = set()
        for cells in self._survey():
            if len(words) < _MOST_LABELS:
                words.update(map(_word, np.unique(cells).tolist()))
        return words - {b""}

    @property
    def _shown(self) -> str:
        return "the labels are " + ", ".join(repr(w.decode()[:30]) for w in sorted(self._words)[:6])


_CHOOSE = "Name the one that counts as 1 with --positive-label."


def _word(cell: bytes) -> bytes:
    return cell.decode(errors="replace").lower().replace("\N{MINUS SIGN}", "-").encode()
