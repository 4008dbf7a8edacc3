"""The table against a dict, with chunks so small that they are merged, split and purged often."""

import numpy as np
import pytest

from stream_calib.engine.store import chunks, loading, memory
from stream_calib.engine.store.arrays import customer_of, item_of, pair
from stream_calib.engine.store.scores import NO_TIME, ScoreStore
from stream_calib.engine.store.table import Rows, StateTable
from stream_calib.errors import StreamCalibError
from stream_calib.mapping.values import EARLIEST, LATEST

EMPTY = {"score": np.float64("nan"), "time": np.int64(NO_TIME), "rare": np.uint8(0)}
TIMES = [EARLIEST, -1, 0, 1, 2**32, 1_700_000_000_000, LATEST, NO_TIME]


def made_up_rows(random, items):
    count, customers = random.choice([1, 20, 300]), random.choice([3, 60, 900])
    keys = np.unique(pair(random.integers(1, customers, count), random.choice(items, count)))
    keys, is_kept = random.permutation(keys), random.random(len(keys)) < random.choice([0.2, 1])
    values = {
        "score": random.choice([0.0, 5e-324, 1.0, *random.random(9)], len(keys)),
        "time": random.choice(TIMES, len(keys)),
        "rare": (random.random(len(keys)) < 0.001).astype(np.uint8),
    }
    return Rows(keys, {name: np.where(is_kept, values[name], EMPTY[name]) for name in EMPTY})


def as_dict(rows):
    values = zip(*(rows[name].tolist() for name in EMPTY), strict=True)
    return dict(zip(rows.keys.tolist(), values, strict=True))


def load(table, *batches, expected=0):
    loader = loading.TableLoader(table)
    for parts in batches:
        loader.add(parts, expected)
    while loader.settle(500):
        pass


def filled(held):
    return {key: row for key, row in held.items() if row[0] >= 0}


@pytest.mark.parametrize("seed", range(12))
def test_a_table_holds_what_a_dict_holds(seed, monkeypatch, tmp_path):
    monkeypatch.setattr(chunks, "MAX_WEIGHT", 600)
    monkeypatch.setattr(chunks, "MOVED_AT_ONCE", 130)
    monkeypatch.setattr(chunks, "MIN_DIRTY_ROWS", 30)
    monkeypatch.setattr(loading, "MERGED_AT_ONCE", 150)
    monkeypatch.setattr(memory, "_MAPPED_FROM_BYTES", 512)
    monkeypatch.setattr("stream_calib.engine.store.table._MIN_MERGED", 10)
    random = np.random.default_rng(seed)
    items = 1 + random.choice(100_000, [3, 40, 2000][seed % 3], replace=False)
    table, held = StateTable(EMPTY, tmp_path if seed % 2 else None), {}
    for _ in range(60):
        before, changed = dict(held), {}
        if random.random() < 0.3:
            parts = [made_up_rows(random, items) for _ in range(5)]
            load(table, parts[:2], parts[2:3], parts[3:], expected=random.choice([0, 10**6]))
            held |= as_dict(Rows.concat(parts))
            continue
        for _ in range(random.integers(1, 4)):
            rows = made_up_rows(random, items)
            table.write(table.find(rows.keys), np.arange(len(rows)), rows.values)
            changed |= as_dict(rows)
        held |= changed
        assert filled(as_dict(table.written())) == filled(changed)
        if random.random() < 0.3:
            table.undo()
            held = before
        table.commit()
        table.chunks.compact(random.choice([0, 1, 10**6]))

        held, keys = filled(held), np.array([*held, *changed], dtype=np.uint64)
        assert filled(as_dict(table.find(keys))) == held
        assert table.filled == len(held)
        some = np.unique(random.integers(1, 1000, 50))
        theirs = [key for key in sorted(held) if key >> 32 in some]
        assert sorted(table.keys_of(some).tolist()) == theirs
        assert set(table.without_rows(some)) == set(some) - {key >> 32 for key in theirs}
    customer, scanned = 0, []
    while customer < table.end:
        rows, customer = table.scan(customer, 25, EMPTY)
        scanned += as_dict(rows).items()
    assert sorted(scanned) == sorted(filled(held).items())
    assert len(list(table.chunks)) > 1
    del table
    assert not list(tmp_path.iterdir())


def test_updates_wait_in_bounded_memory_while_a_table_is_loaded(monkeypatch):
    monkeypatch.setattr(chunks, "MAX_WEIGHT", 2000)
    monkeypatch.setattr(loading, "MERGED_AT_ONCE", 100)
    table, random = StateTable({"score": np.float64("nan")}), np.random.default_rng(0)
    loader, keys = loading.TableLoader(table), pair(np.arange(1, 20_001), 1)
    loader.add([Rows(keys, {"score": np.zeros(len(keys))})], len(keys))
    for some in np.split(random.permutation(keys), 40):
        loader.add([Rows(some, {"score": np.ones(len(some))})], len(keys))
        assert sum(map(len, loader._waiting.values())) <= 0.15 * len(keys)
    loader.settle()
    assert table.find(keys)["score"].all()


def test_items_are_shed_and_numbered_anew():
    table, keys = StateTable(EMPTY), pair(np.arange(1, 5).repeat(3), np.tile([2, 5, 9], 4))
    values = {name: np.ones(12, type(value)) for name, value in EMPTY.items()}
    load(table, [Rows(keys, values).take(slice(9))])
    table.write(table.find(keys), np.arange(12), values)
    table.clear(keys[item_of(keys) == 5])
    table.commit()
    assert table.chunks.shed(np.arange(10) == 5)
    assert not table.chunks.shed(np.arange(10) == 5)
    for chunk in table.chunks:
        chunk.renumber(np.array([0, 0, 1, 0, 0, 0, 0, 0, 0, 2]))
    left = np.sort(table.keys_of(np.arange(9)))
    assert (customer_of(left) == np.arange(1, 5).repeat(2)).all()
    assert (item_of(left) == np.tile([1, 2], 4)).all()
    assert table.is_filled(table.find(left)).all()


def test_a_score_takes_16_bytes_and_its_customer_an_offset():
    table, customers = ScoreStore().scores, np.arange(1, 20_001).repeat(20)
    random = np.random.default_rng(0)
    keys = pair(
        customers,
        random.integers(100, size=len(customers)) + np.tile(np.arange(20), 20_000) * 100 + 3,
    )
    times = 1_700_000_000_000 + random.integers(10**11, size=len(keys))
    values = {"score": random.random(len(keys)), "event_time": times, "revision": 0 * times}
    load(table, [Rows(keys, values)])
    assert table.nbytes / table.filled == pytest.approx(16 + 4 / 20, abs=0.02)


def test_an_array_grows_while_it_is_viewed():
    array = memory.GrowableArray(0, np.int64)
    array.extend(np.arange(100_000))
    view = array.values
    array.extend(np.arange(100_000, 300_000))
    assert (array.values == np.arange(300_000)).all()
    assert (view == np.arange(100_000)).all()


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StreamCalibError, match=r"join\.state_dir, .*file/state: Not a directory"):
        memory.prepare_folder(tmp_path / "file" / "state")
