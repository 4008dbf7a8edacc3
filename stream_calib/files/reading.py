"""Each kind of file, as a stream of chunks with bounded memory.

A bad row becomes a `Rejection` whose origin is its line. A file that cannot be read at all, or
that has two readings, raises `UsageError`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from stream_calib.columns import Bools, Columns, Floats, Ints, Texts
from stream_calib.events import Outcomes, Reason, Rejection, Scores, Suppressions
from stream_calib.files.blocks import Block
from stream_calib.files.cells import CellReader
from stream_calib.files.headers import FileLayout
from stream_calib.files.maps import has_map, spread
from stream_calib.files.options import DEFAULT_OPTIONS, ReadOptions
from stream_calib.files.tables import read_table

_MAPS = ("scores", "class_scores")
_ANY_SCORE = ("score", *_MAPS, "raw_score")
_SCORES = FileLayout(
    ("customer_id", "model", "model_version", "event_time"),
    optional=("target", "probability"),
    one_of=_ANY_SCORE,
    maps=_MAPS,
)
_LABELLED = FileLayout(
    ("model", "model_version", "label"),
    optional=("customer_id", "target", "event_time", "weight", "probability", "threshold"),
    one_of=("score", "class_scores", "raw_score"),
    maps=("class_scores",),
)
_UNLABELLED = FileLayout(_SCORES.required, (*_SCORES.optional, "threshold"), _ANY_SCORE, _MAPS)
_OUTCOMES = FileLayout(("customer_id", "event_time"), optional=("model", "target"))
_REVENUE = FileLayout(("segment", "customer_id", "event_time", "revenue"))
_SUPPRESSIONS = FileLayout(("customer_id", "action", "event_time"))

_LABELS = {b"0": 0, b"1": 1, b"false": 0, b"true": 1, b"no": 0, b"yes": 1}
_LABELS |= {b"n": 0, b"y": 1, b"f": 0, b"t": 1}
_LABELS |= {b"%d%s" % (n, end): n for n in (0, 1) for end in (b".0", b",0", b".00", b",00")}
_ACTIONS = (b"suppress", b"allow", b"erase")


@dataclass(frozen=True)
class Revenue(Columns):
    origin: Ints
    segment: Texts
    customer_id: Texts
    event_time: Ints
    revenue: Floats


@dataclass(frozen=True)
class Chunk:
    rejections: list[Rejection]
    progress: float
    """The share of the file read so far; 0 for a pipe."""
    original: Callable[[int], dict[str, Any]]
    """The row at an origin of this chunk, as the file had it, and under our column names too.
    A line that could not be split is given as `text`."""


@dataclass(frozen=True)
class ScoreChunk(Chunk):
    scores: Scores


@dataclass(frozen=True)
class JudgedChunk(ScoreChunk):
    """Scores that may come from calibrated output. Each array has a value per row of `scores`."""

    probability: Floats
    """NaN where the file has none."""
    threshold: Floats
    """On the calibrated scale, as in calibrated output. NaN where the file has none."""


@dataclass(frozen=True)
class LabelledChunk(JudgedChunk):
    """Where the file has no such column, `customer_id` is empty and `event_time` is 0."""

    label: Bools
    weight: Floats


@dataclass(frozen=True)
class OutcomeChunk(Chunk):
    outcomes: Outcomes


@dataclass(frozen=True)
class RevenueChunk(Chunk):
    revenue: Revenue


@dataclass(frozen=True)
class SuppressionChunk(Chunk):
    suppressions: Suppressions


def read_scores(path: Path, options: ReadOptions = DEFAULT_OPTIONS) -> Iterator[ScoreChunk]:
    """Raw scores. Calibrated output is rejected, unless `score` is mapped to `raw_score`."""
    cells = CellReader(path, options)
    for block in read_table(path, _SCORES, options):
        if options.columns.get("score") != "raw_score":
            block.reject(
                (block.column("raw_score") != b"") & (block.column("probability") != b""),
                Reason.ALREADY_CALIBRATED,
                "the row has probability and raw_score, so it is calibrated already",
            )
        scores, _ = _scores(block, cells, _SCORES)
        yield ScoreChunk(*_common(block), scores)


def read_unlabelled(path: Path, options: ReadOptions = DEFAULT_OPTIONS) -> Iterator[JudgedChunk]:
    """Raw scores or calibrated output, to be labelled."""
    cells = CellReader(path, options)
    for block in read_table(path, _UNLABELLED, options):
        probability, threshold = _judgement(block, cells)
        scores, rows = _scores(block, cells, _UNLABELLED)
        yield JudgedChunk(*_common(block), scores, probability[rows], threshold[rows])


def read_labelled(path: Path, options: ReadOptions = DEFAULT_OPTIONS) -> Iterator[LabelledChunk]:
    """Scores with a label. That of `class_scores` is the true class, and marks that class's row."""
    cells = CellReader(path, options)
    for block in read_table(path, _LABELLED, options):
        is_binary = ~has_map(block)
        label = cells.choice(block, "label", _LABELS, is_binary) == 1
        true_class = block.column("label")
        for row in np.flatnonzero(~is_binary).tolist():
            classes = block.maps["class_scores"][row]
            if isinstance(classes, dict) and true_class[row] not in (
                str(c).encode() for c in classes
            ):
                block.reject_row(row, Reason.INVALID_FIELD, "label is none of the row's classes")
        weight = cells.number(block, "weight") if "weight" in block.cells else np.ones(len(block))
        usable = np.isfinite(weight) & (weight >= 0)
        block.reject(~usable, Reason.INVALID_FIELD, "weight must be finite, and 0 or more")
        probability, threshold = _judgement(block, cells)
        scores, rows = _scores(block, cells, _LABELLED)
        label = np.where(is_binary[rows], label[rows], scores.target == true_class[rows])
        yield LabelledChunk(
            *_common(block), scores, probability[rows], threshold[rows], label, weight[rows]
        )


def read_outcomes(path: Path, options: ReadOptions = DEFAULT_OPTIONS) -> Iterator[OutcomeChunk]:
    cells = CellReader(path, options)
    for block in read_table(path, _OUTCOMES, options):
        outcomes = Outcomes(
            block.lines,
            cells.text(block, "customer_id"),
            cells.text(block, "model", required=False),
            cells.text(block, "target", required=False),
            cells.time(block, "event_time"),
        )
        yield OutcomeChunk(*_common(block), outcomes.take(block.accepted()))


def read_revenue(path: Path, options: ReadOptions = DEFAULT_OPTIONS) -> Iterator[RevenueChunk]:
    cells = CellReader(path, options)
    for block in read_table(path, _REVENUE, options):
        revenue = Revenue(
            block.lines,
            cells.text(block, "segment"),
            cells.text(block, "customer_id"),
            cells.time(block, "event_time"),
            cells.number(block, "revenue"),
        )
        block.reject(~np.isfinite(revenue.revenue), Reason.INVALID_FIELD, "revenue is not finite")
        yield RevenueChunk(*_common(block), revenue.take(block.accepted()))


def read_suppressions(
    path: Path, options: ReadOptions = DEFAULT_OPTIONS
) -> Iterator[SuppressionChunk]:
    cells = CellReader(path, options)
    codes = {action: code for code, action in enumerate(_ACTIONS)}
    for block in read_table(path, _SUPPRESSIONS, options):
        suppressions = Suppressions(
            block.lines,
            cells.text(block, "customer_id"),
            np.array(_ACTIONS)[cells.choice(block, "action", codes)],
            cells.time(block, "event_time"),
        )
        yield SuppressionChunk(*_common(block), suppressions.take(block.accepted()))


def _common(block: Block) -> tuple[list[Rejection], float, Callable[[int], dict[str, Any]]]:
    return block.sorted_rejections(), block.progress, block.original


def _judgement(block: Block, cells: CellReader) -> list[Floats]:
    """`probability` and `threshold`, which only mean ours beside a `raw_score`."""
    return [
        cells.number(block, name, required=False)
        if {name, "raw_score"} <= block.cells.keys()
        else np.full(len(block), np.nan)
        for name in ("probability", "threshold")
    ]


def _scores(
    block: Block, cells: CellReader, layout: FileLayout
) -> tuple[Scores, Ints | Bools | slice]:
    """The scores of the rows that pass, and the block's row for each. Make other checks first."""
    if "raw_score" in block.cells:
        score = block.column("score")
        use_raw = (score == b"") & ~has_map(block)
        block.cells["score"] = np.where(use_raw, block.cells["raw_score"], score)
    has_time = "event_time" in layout.required or block.column("event_time").any()
    scores = Scores(
        origin=block.lines,
        customer_id=cells.text(block, "customer_id", required="customer_id" in layout.required),
        model=cells.text(block, "model"),
        model_version=cells.text(block, "model_version"),
        target=cells.text(block, "target", required=False),
        score=cells.number(block, "score", required=~has_map(block)),
        event_time=cells.time(block, "event_time") if has_time else np.zeros_like(block.lines),
        class_count=np.zeros_like(block.lines),
    )
    if not block.maps:
        accepted = block.accepted()
        return scores.take(accepted), accepted
    each = spread(block, scores.target, scores.score)
    shared = scores.take(each.row)
    whole = replace(shared, target=each.target, score=each.score, class_count=each.class_count)
    return whole, each.row
