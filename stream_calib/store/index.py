"""Hash tables that look up a whole column at once.

They number their keys from 1, with no gaps. 0 means "not there", so that a column whose
row 0 holds a default can be read at the result of any look-up.
"""

import numpy as np

from stream_calib.columns import Hashes, Ints, Texts
from stream_calib.store.arrays import GrowableArray, zeros
from stream_calib.store.hashing import GOLDEN, as_words, hash_words, rehash_words

_FEW = 24
"""Below this many keys still probing, a Python loop beats another round of array calls."""


class KeyIndex:
    """Numbers 64-bit keys. Open addressing with triangular probes, at most half full."""

    def __init__(self) -> None:
        self._keys = GrowableArray(np.uint64(0))
        self._slots = zeros(16, np.uint32)

    def __len__(self) -> int:
        """One more than the greatest number."""
        return len(self._keys.values)

    @property
    def keys(self) -> Hashes:
        return self._keys.values

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self._slots.nbytes

    def find(self, keys: Hashes) -> Ints:
        held, slots, mask = self.keys, self._slots, len(self._slots) - 1
        slot = _home(keys, len(slots))
        numbers = slots.take(slot).astype(np.int64)
        probing = ((held.take(numbers) != keys) & (numbers != 0)).nonzero()[0]
        slot, step = slot.take(probing), 1
        while len(probing) > _FEW:
            slot = (slot + step) & mask
            numbers[probing] = found = slots.take(slot)
            again = ((held.take(found) != keys.take(probing)) & (found != 0)).nonzero()[0]
            probing, slot, step = probing.take(again), slot.take(again), step + 1
        for row, at in zip(probing.tolist(), slot.tolist(), strict=True):
            key, stride = keys.item(row), step
            while (number := slots.item(at := (at + stride) & mask)) and held.item(number) != key:
                stride += 1
            numbers[row] = number
        return numbers

    def add(self, keys: Hashes) -> Ints:
        """Number the keys, new ones included. They may repeat."""
        numbers = self.find(keys)
        missing = (numbers == 0).nonzero()[0]
        if len(missing):
            new, place = _one_of_each(keys.take(missing))
            first = len(self)
            numbers[missing] = first + place
            self._keys.extend(len(new), new)
            if 2 * len(self) > len(self._slots):
                self._slots, first = zeros(1 << (2 * len(self)).bit_length(), np.uint32), 1
            for start in range(first, len(self), 1 << 16):
                self._settle(start, min(start + (1 << 16), len(self)))
        return numbers

    def _settle(self, start: int, stop: int) -> None:
        slots, mask = self._slots, len(self._slots) - 1
        numbers = np.arange(start, stop, dtype=np.uint32)
        slot, step = _home(self.keys[start:stop], len(slots)), 1
        while len(numbers) > _FEW:
            taken = slots.take(slot)
            slots[slot] = np.where(taken, taken, numbers)
            lost = (slots.take(slot) != numbers).nonzero()[0]
            numbers, slot, step = numbers.take(lost), (slot.take(lost) + step) & mask, step + 1
        for number, at in zip(numbers.tolist(), slot.tolist(), strict=True):
            stride = step
            while slots.item(at):
                at, stride = (at + stride) & mask, stride + 1
            slots[at] = number


class TextIndex:
    """Numbers texts. Each is stored once, at its own length, and compared in full on a look-up."""

    def __init__(self) -> None:
        self._index = KeyIndex()
        self._words = GrowableArray(np.uint64(0))
        self._ends = GrowableArray(np.uint32(1))

    def __len__(self) -> int:
        return len(self._index)

    @property
    def hashes(self) -> Hashes:
        return self._index.keys

    @property
    def nbytes(self) -> int:
        return self._index.nbytes + self._words.values.nbytes + self._ends.values.nbytes

    def find(self, column: Texts) -> Ints:
        return self._number(as_words(column), add=False)

    def add(self, column: Texts) -> Ints:
        return self._number(as_words(column), add=True)

    def texts(self, numbers: Ints) -> Texts:
        words = self._stored(numbers)
        return words.view(f"S{8 * words.shape[1]}")[:, 0]

    def _number(self, words: Hashes, add: bool) -> Ints:
        numbers, collided = self._try(words, hash_words(words), add)
        attempt = 0
        while len(collided):  # Another text has this hash, so go by a different one.
            attempt, rest = attempt + 1, words.take(collided, axis=0)
            numbers[collided], again = self._try(rest, rehash_words(rest, attempt), add)
            collided = collided.take(again)
        return numbers

    def _try(self, words: Hashes, hashes: Hashes, add: bool) -> tuple[Ints, Ints]:
        """Return the numbers under these hashes, and the rows where that is another text's."""
        known = len(self)
        numbers = self._index.add(hashes) if add else self._index.find(hashes)
        if len(self) > known:
            new = (numbers >= known).nonzero()[0]
            example = np.empty(len(self) - known, dtype=np.int64)
            example[numbers.take(new) - known] = new
            self._store(words.take(example, axis=0))
        stored = self._stored(numbers, least_width=words.shape[1])
        differs = np.zeros(len(numbers), dtype=np.bool_)
        for place, word in enumerate(stored.T):
            differs |= word != (words[:, place] if place < words.shape[1] else 0)
        return numbers, (differs & (numbers != 0)).nonzero()[0]

    def _store(self, words: Hashes) -> None:
        used = words != 0  # Texts hold no NUL, so only padding is 0.
        lengths = np.zeros(len(words), dtype=np.int64)
        for word in used.T:
            lengths += word
        self._ends.extend(len(words), len(self._words.values) + lengths.cumsum())
        self._words.extend(int(lengths.sum()), words[used])

    def _stored(self, numbers: Ints, least_width: int = 1) -> Hashes:
        ends = self._ends.values
        start = ends.take(numbers - 1, mode="clip").astype(np.int64)
        length = ends.take(numbers) - start
        width = max(least_width, int(length.max(initial=0)))
        words = np.empty((len(numbers), width), dtype="<u8")
        for place in range(width):
            words[:, place] = self._words.values.take((start + place) * (length > place))
        return words


def _home(keys: Hashes, slots: int) -> Ints:
    # Folding the high half in first spreads keys that are two small numbers side by side.
    spread = keys * GOLDEN
    spread ^= spread >> np.uint64(32)
    spread *= GOLDEN
    spread >>= np.uint64(65 - slots.bit_length())
    return spread.view(np.int64)


def _one_of_each(keys: Hashes) -> tuple[Hashes, Ints]:
    """As `np.unique` with its inverse, unsorted. Only keys whose slots clash need a sort."""
    rows = np.arange(len(keys), dtype=np.int32)
    scratch = np.empty(1 << (3 * len(keys)).bit_length(), dtype=np.int32)
    slot = _home(keys, len(scratch))
    scratch[slot] = rows
    example = scratch.take(slot)
    clashed = (keys.take(example) != keys).nonzero()[0]
    _, first, place = np.unique(keys.take(clashed), return_index=True, return_inverse=True)
    example[clashed] = clashed.take(first).take(place)
    kept = (example == rows).nonzero()[0]
    rows[kept] = np.arange(len(kept))
    return keys.take(kept), rows.take(example).astype(np.int64)
