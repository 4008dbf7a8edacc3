"""Each check of the simulation goes red for a fault that is planted in the product."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from stream_calib.calibration import adjustment
from stream_calib.engine import (
    calibrated_scores,
    combination,
    cuts,
    emitter,
    healing,
    plan,
    summaries,
)
from stream_calib.engine.budgets import Budgets
from stream_calib.engine.conditions import Conditions
from stream_calib.engine.healing import Sweep
from stream_calib.engine.partition import Partition
from stream_calib.engine.series import SeriesCalibrations
from stream_calib.engine.store.attributes import AttributeStore
from stream_calib.engine.store.index import TextIndex
from stream_calib.engine.store.scores import WITHDRAWN, ScoreStore
from stream_calib.engine.store.table import StateTable
from stream_calib.formats.topic_sources import AttributeSource
from stream_calib.registry.entries import Calibration, Segment
from stream_calib.topics import outputs
from stream_calib.topics.changelog import Changelog
from stream_calib.topics.inputs import InputProcessor
from stream_calib.topics.transactions import KeyedRecords
from stream_calib.worker import calibrate
from stream_calib.worker.join.restorer import KeptState
from stream_calib.worker.join.state_folder import StateFolder
from stream_calib.worker.join.task import Task
from tests.simulation import story
from tests.simulation.checks import LARGE, faults_in, history, trying_first
from tests.simulation.world import World
from tests.support.site import PRIOR


@pytest.fixture
def plant(monkeypatch):
    return lambda patches: [monkeypatch.setattr(*each) for each in patches]


def result(owner, name, alter):
    """The function's result goes through `alter`."""
    real = getattr(owner, name)
    return [(owner, name, lambda *arguments: alter(real(*arguments)))]


def calibrated(alter):
    def altered(topic, values, keys):
        records, rows = KeyedRecords(topic, values, keys), list(range(len(keys)))
        return records.take(alter(rows)) if topic.endswith("calibrated") else records

    return [(outputs, "KeyedRecords", altered)]


def dead_letters(alter):
    return result(
        InputProcessor, "__call__", lambda p: replace(p, dead_letters=alter(p.dead_letters))
    )


def no_entry_for_purchase():
    real = SeriesCalibrations.entry_for
    return [
        (SeriesCalibrations, "entry_for", lambda c, s: None if s[0] == "purchase" else real(c, s))
    ]


def overlap_ignored():
    real = combination._all_of
    return [(combination, "_all_of", lambda values, first, _: real(values, first, None))]


def budgets_of(alter):
    real = Budgets.__init__

    def altered(self, *arguments):
        real(self, *arguments)
        self._sizes = alter(self._sizes)

    return [(Budgets, "__init__", altered)]


def ties_in_reverse():
    return result(TextIndex, "hashes", lambda hashes: ~hashes)


def withdrawn_too_early(updates):
    return replace(updates, revision=updates.revision - (updates.score == WITHDRAWN))


def reason(true, given):
    return [(emitter, "_REASONS", np.array([given if r == true else r for r in REASONS], "S"))]


REASONS = [each.decode() for each in emitter._REASONS]
SPARSE_RANKS = np.unique(np.append(np.arange(1, 201), 200 * 1.2 ** np.arange(60)).astype(int))
TICKS = count(1)

SMALL_FAULTS = {
    "once: lost": calibrated(lambda rows: rows[1:]),
    "once: doubled": calibrated(lambda rows: rows + rows[:1]),
    "once: wrong": result(calibrated_scores, "_probabilities", lambda r: (r[0] * 0.999, r[1])),
    "once: doubled dead letter": dead_letters(lambda letters: letters + letters[:1]),
    "once: junk": dead_letters(lambda letters: [e for e in letters if e.reason != "undecodable"]),
    "once: needless dead letter": no_entry_for_purchase(),
    "segments: wrong": result(Sweep, "next_pairs", lambda r: (r[0][:0], r[1])),
    "score history: wrong": result(calibrate, "history_batches", lambda each: list(each)[1:]),
    "segments: lost": [(healing, "reach_of", lambda fingerprint: "")],
    "segments: wrong size": result(cuts, "wanted_size", lambda size: max(0, size - 1)),
    "history: doubled": result(emitter, "_digest", lambda d: d + np.uint64(next(TICKS))),
    "history: not alternating": result(emitter, "_membership", lambda c: c.concat([c, c])),
    "history: membership differs": result(emitter, "_membership", lambda c: c.take(slice(1))),
    "false reason: score": reason("registry", given="score"),
    "false reason: cut": reason("score", given="cut"),
    "false reason: expired": reason("cut", given="expired"),
    "false reason: registry": reason("suppressed", given="registry"),
    "false reason: suppressed": reason("expired", given="suppressed"),
    "committed: too many offers": result(emitter, "winning", lambda is_winner: is_winner | True),
    "committed: control shown": result(emitter, "in_share", lambda withheld: withheld & False),
    "segments: wrong control": result(emitter, "in_share", lambda withheld: ~withheld),
    "totals: wrong": result(summaries, "Totals", lambda t: replace(t, members=t.combined)),
    "totals: wrong range": result(summaries, "Totals", lambda t: replace(t, nested=t.conversions)),
    "changelog: not erased": [
        (Changelog, name, lambda *_: False) for name in ("holds_erased", "is_erasure_due")
    ],
}
RULE_FAULTS = {
    "0 makes a member": [
        (Segment, "least_probability", property(lambda s: s.min_probability or 0))
    ],
    "versions compare as text": [(plan, "version_order", str)],
    "a target's own adjustment is ignored": [(Calibration, "for_target", lambda entry, _: entry)],
    "the overlap is ignored": overlap_ignored(),
    "revisions are dropped": result(calibrated_scores, "revisions_of", np.zeros_like),
    "a withdrawal covers nothing": result(ScoreStore, "covered_by", lambda keys: keys[:0]),
    "a withdrawal loses a tie": result(calibrated_scores, "_updates", withdrawn_too_early),
}
MAILING_FAULTS = {
    "a new adjustment heals nothing": (
        "segments: wrong",
        [(adjustment._AdjustedBinary, "parameters", lambda each: each.base.parameters())],
    ),
    "new prices move nobody": (
        "segments: lost",
        result(Partition, "_is_repriced", lambda rows: rows & False),
    ),
    "a place too many": ("budgets: over budget", budgets_of(lambda sizes: sizes + 1)),
    "a place too few": ("budgets: not the best", budgets_of(lambda sizes: sizes - 1)),
}
"""Few seeded histories meet these, so they have one of their own."""
LARGE_FAULTS = {
    "segments: wrong size": [(cuts, "_all_sampled_ranks", lambda: SPARSE_RANKS)],
    "segments: wrong tie-break": ties_in_reverse(),
    "false reason: score": reason("cut", given="score"),
}


RED_SEEDS = {
    "false reason: score": 24,
    "false reason: registry": 30,
    "false reason: suppressed": 5,
    "committed: control shown": 5,
    "committed: too many offers": 13,
    "history: doubled": 4,
    "history: membership differs": 10,
    "an erasure spares them": 29,
    "segments: lost": 12,
    "segments: wrong": 24,
    "segments: wrong control": 5,
    "revisions are dropped": 9,
    "a withdrawal covers nothing": 9,
    "a withdrawal loses a tie": 7,
    "versions compare as text": 25,
    "0 makes a member": 25,
    "a target's own adjustment is ignored": 97,
    "tombstones are skipped": 65,
    "a kept folder lacks rows": 16,
    "a transaction in doubt always stands": 21,
    "a transaction in doubt never stands": 111,
}
RED_LARGE_SEEDS = {"false reason: score": 5}


@pytest.mark.parametrize(
    ("check", "scale"),
    [*((each, 1) for each in SMALL_FAULTS), *((each, LARGE) for each in LARGE_FAULTS)],
)
def test_a_check_goes_red(check, scale, plant):
    plant((SMALL_FAULTS if scale == 1 else LARGE_FAULTS)[check])
    known, number = (RED_SEEDS, 200) if scale == 1 else (RED_LARGE_SEEDS, 8)
    seeds = trying_first(known.get(check), range(number))
    assert any(faults_in(history(seed, scale))[check] for seed in seeds)


@pytest.mark.parametrize("fault", RULE_FAULTS)
def test_the_oracle_knows_which_scores_count_and_who_is_a_member(fault, plant):
    plant(RULE_FAULTS[fault])
    seeds = trying_first(RED_SEEDS.get(fault), range(1, 400, 2))
    assert any(faults_in(history(seed))["segments: wrong"] for seed in seeds)


def erasures_spare_attributes():
    real = StateTable.clear
    return [(StateTable, "clear", lambda table, keys: "kind" in table.empty or real(table, keys))]


ATTRIBUTE_FAULTS = {
    "a change settles nothing": (
        "segments: lost",
        result(AttributeStore, "differ", np.zeros_like),
    ),
    "every condition is met": (
        "attributes: entered in spite of one",
        result(Conditions, "are_met", np.ones_like),
    ),
    "tombstones are skipped": (
        "segments: wrong",
        [(AttributeSource, "_add_tombstones", lambda *_: 0)],
    ),
    "an erasure spares them": ("attributes: not erased", erasures_spare_attributes()),
}


@pytest.mark.parametrize("fault", ATTRIBUTE_FAULTS)
def test_the_oracle_knows_attributes(fault, plant):
    check, patches = ATTRIBUTE_FAULTS[fault]
    plant(patches)
    seeds = trying_first(RED_SEEDS.get(fault), range(2, 600, 3))
    assert any(faults_in(history(seed))[check] for seed in seeds)


def without_candidates(taken_up):
    for each in taken_up[1].values():
        for rows in each.state.candidates.slices(()):
            each.state.candidates.clear(rows.keys)
        each.state.commit()
    return taken_up


def in_doubt(outcome):
    return [(KeptState, "at", lambda kept, _: getattr(kept.state, outcome)() or kept.state)]


RESTART_FAULTS = {
    "a kept folder lacks rows": result(StateFolder, "take_up", without_candidates),
    "a transaction in doubt always stands": in_doubt("commit"),
    "a transaction in doubt never stands": in_doubt("undo"),
}


@pytest.mark.parametrize("fault", RESTART_FAULTS)
def test_histories_go_on_from_kept_state(fault, plant):
    plant(RESTART_FAULTS[fault])
    seeds = trying_first(RED_SEEDS.get(fault), range(1, 1000, 5))
    assert any(faults_in(history(seed))["kept state: wrong"] for seed in seeds)


def readjusted_mailing():
    inputs, entry = [{"model": "loyalty", "target": "a"}], PRIOR | {"model_version": story.OLD}
    offers = [{"name": f"s{n}", "inputs": inputs, "group": "g", "top_n": n} for n in (2, 3)]
    world = World(2, join={"partitions": 2}, registries=[{"calibrations": [], "segments": []}])
    for offset in (0.2, 0.4):
        calibrations = [
            entry | {"model": "loyalty", "status": "live", "adjust": {"offset": offset}}
        ]
        world._publish(
            {"calibrations": calibrations, "segments": [*offers, {"name": "all", "inputs": inputs}]}
        )
        for number in range(8):
            event = story.first_scores(world.random, world.now, f"c{offset}-{number}")
            world._send_event("scores", world.events, event)
        world.settle()
    return faults_in(world)


def test_the_mailing_has_no_fault_of_its_own():
    assert not readjusted_mailing()


@pytest.mark.parametrize("fault", MAILING_FAULTS)
def test_the_mailing_goes_red(fault, plant):
    check, patches = MAILING_FAULTS[fault]
    plant(patches)
    assert readjusted_mailing()[check]


def test_a_group_that_never_goes_idle_is_noticed(monkeypatch):
    monkeypatch.setattr(Task, "maintain", lambda *_: 0)
    with pytest.raises(AssertionError, match="never went idle"):
        history(0)
