"""Finding our columns among a file's headings, however those are spelt."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from stream_calib.errors import UsageError, did_you_mean
from stream_calib.files.options import COLUMN_NAMES, ReadOptions

MAX_COLUMNS = 20_000
OTHER = "+"
"""Stands before the heading of a column that is only carried along, to make our name for it."""
_SHOWN_HEADINGS = 15


class Unreadable(UsageError):
    """The file as a whole cannot be read. The reader puts the file's name before the text."""


@dataclass(frozen=True)
class FileLayout:
    """The columns of one kind of file."""

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    one_of: tuple[str, ...] = ()
    """At least one of these is needed. The first is the one to ask for."""
    maps: tuple[str, ...] = ()
    """Those of the above that hold a map, which CSV cannot."""
    names: tuple[str, ...] = ("customer_id", "model", "model_version", "target", "segment")
    """Those that hold a name, which a float or a boolean cannot stand for."""
    keeps_others: bool = False


def plain(heading: str) -> str:
    """Make `Customer ID`, `customerId` and `customer-id` equal."""
    return re.sub(r"[\W_]+", "", heading).casefold() or heading


class Headings:
    """Matches a layout, under the user's column mapping, to the headings that a file has."""

    def __init__(self, layout: FileLayout, options: ReadOptions, *, with_maps: bool = True) -> None:
        self.layout = layout
        self._options = options
        self.theirs = {
            ours: options.columns.get(ours, ours.removeprefix(OTHER))
            for ours in layout.required + layout.one_of + layout.optional
            if ours not in options.constants and (with_maps or ours not in layout.maps)
        }

    def count(self, headings: Sequence[str]) -> int:
        return len(set(map(plain, headings)) & set(map(plain, self.theirs.values())))

    def find(self, headings: Sequence[str]) -> dict[str, int]:
        """The place of each of our columns that is there."""
        if len(headings) > MAX_COLUMNS:
            raise Unreadable(f"it has over {MAX_COLUMNS:,} columns, which is the limit.")
        plains = list(map(plain, headings))
        places = {}
        for ours, theirs in self.theirs.items():
            wanted = plain(theirs)
            matches = [place for place, heading in enumerate(plains) if heading == wanted]
            exact = [place for place in matches if headings[place] == theirs]
            if len(exact or matches) > 1:
                first, second, *_ = (headings[place] for place in exact or matches)
                raise Unreadable(
                    f"both {first!r} and {second!r} could be the column {ours}. Rename one."
                )
            if matches:
                places[ours] = (exact or matches)[0]
        if self.layout.keeps_others:
            taken = {"", *map(plain, (*self.theirs, *self._options.constants, "label"))}
            for place in sorted(set(range(len(headings))).difference(places.values())):
                if plains[place] not in taken:
                    places.setdefault(OTHER + headings[place], place)
        return places

    def missing(self, found: Collection[str]) -> str | None:
        have = {*found, *self._options.constants}
        needed = [*self.layout.required, *(n for n in self._options.columns if n in self.theirs)]
        if have.isdisjoint(self.layout.one_of):
            needed += self.layout.one_of[:1]
        return next((name for name in needed if name not in have), None)

    def refusal(self, headings: Sequence[str], found: Collection[str]) -> Unreadable:
        """Name the column that is `missing`, and the ways to give it."""
        ours = self.missing(found) or ""
        used = {plain(self.theirs[name]) for name in found if name in self.theirs}
        unused = [each[:60] for each in headings if plain(each) not in used]
        shown = ", ".join(repr(each[:60]) for each in headings[:_SHOWN_HEADINGS])
        remedy = (
            f" Name yours with --column {ours}=NAME, "
            f"or give every row one value with --constant {ours}=VALUE."
        )
        return Unreadable(
            f"it has no column {self.theirs[ours]!r}.{did_you_mean(self.theirs[ours], unused)} "
            f"Its columns are {shown}{', …' * (len(headings) > _SHOWN_HEADINGS)}."
            + (remedy if ours in COLUMN_NAMES else "")
        )
