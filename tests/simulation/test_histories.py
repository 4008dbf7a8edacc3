"""Seeded histories of faults, each held against the per-row oracle.

`SIMULATED_HISTORIES=20000 scripts/test tests/simulation` runs more of them.
"""

import json
import logging
import os
from collections import Counter
from math import inf

import numpy as np
import pytest

from stream_calib.errors import StreamCalibError
from stream_calib.segments import state
from stream_calib.segments.series import Series
from stream_calib.store.hashing import hash_texts
from stream_calib.topics import changelog
from stream_calib.topics.serde import deserialize
from stream_calib.worker.calibrate.processing import score_hashes
from stream_calib.worker.join import stage as join_stage
from tests.simulation.world import World
from tests.support import sabotage
from tests.support.oracle import Oracle
from tests.support.promises import CalibratedAudit, fold, history_faults, segment_faults

HISTORIES = int(os.environ.get("SIMULATED_HISTORIES", 200))
GROUP = 25


@pytest.fixture(autouse=True)
def small_slices(monkeypatch, caplog):
    """So that sweeps, rewrites and compaction happen, and are cut short, with few customers."""
    monkeypatch.setattr(join_stage, "LIVE_ROWS", 12)
    monkeypatch.setattr(join_stage, "MAINTENANCE_ROWS", 8)
    monkeypatch.setattr(changelog, "MIN_SURPLUS_ROWS", 3000)
    monkeypatch.setattr(state, "_COMPACT_FROM_ROWS", 2)
    caplog.set_level(logging.ERROR, logger="stream_calib")


def faults_of(seed):
    world = World(seed)
    world.live(steps=80)
    world.settle()
    oracles = {number: Oracle(each) for number, each in enumerate(world.registries, 1)}
    records, changes = world.output("segments"), world.output("membership")
    retention = world.settings.join.retention or inf
    given = (world.events, world.opt_outs, world.now, retention)
    return (
        once_faults(world, oracles)
        + segment_faults(fold(records), oracles[len(oracles)], *given)
        + history_faults(records, changes)
        + Counter("false reason" for each in changes if not may_be_true(each, world, oracles))
        + Counter("not erased" for _ in erased_scores_in_changelog(world))
    )


def once_faults(world, oracles):
    """A score may stay uncalibrated only where the last version refuses it, with a dead letter."""
    audit, last = CalibratedAudit(oracles), oracles[len(oracles)]
    audit.sent(world.events)
    audit.received(world.output("calibrated"))
    letters = world.dead_letters()
    partitions = Counter(
        (e.original.topic(), e.original.partition(), e.original.offset()) for e in letters
    )
    faults = Counter({"doubled dead letter": partitions.total() - len(partitions)})
    faults["junk"] = abs(sum(each.reason == "undecodable" for each in letters) - world.junk)
    for letter in letters:
        if letter.reason != "undecodable":
            event = json.loads(letter.original.value())
            refused = [
                (target, raw)
                for target, raw, _, status in last.calibrate(event)
                if status in (None, "retired") and not was_accepted(letter, event, target)
            ]
            faults["needless dead letter"] += not refused
            for target, raw in refused:
                audit.excuse(event, target, raw)
    return faults + audit.faults()


def was_accepted(letter, event, target):
    name = Series(event["model"], event["model_version"], target, "").name()
    customer = np.array([event["customer_id"].encode()])
    return score_hashes(customer, hash_texts(np.array([name])))[0] in letter.accepted


def may_be_true(change, world, oracles):
    segment = oracles[change["registry_version"]].segments.get(change["segment"], {})
    return {
        "score": any(each["customer_id"] == change["customer_id"] for each in world.events),
        "suppressed": any(each["customer_id"] == change["customer_id"] for each in world.opt_outs),
        "cut": "top_n" in segment or "top_share" in segment,
        "registry": change["registry_version"] > 1,
        "expired": world.settings.join.retention
        or any("max_age" in o.segments.get(change["segment"], {}) for o in oracles.values()),
    }[change["reason"]]


def erased_scores_in_changelog(world):
    erasures = [each for each in world.opt_outs if each["action"] == "erase"]
    for message in world.kafka.committed_records(world.layout.changelog):
        rows = deserialize(changelog.ChangelogEntry, message.value(), None).rows
        if rows and rows.table == "scores":
            is_score = np.array([not name.startswith(b"\xfe") for name in rows.items])[rows.item]
            held = is_score & (rows.values["score"] >= 0)
            for erasure in erasures:
                theirs = rows.customers[rows.customer] == erasure["customer_id"].encode()
                if (held & theirs & (rows.values["event_time"] <= erasure["event_time"])).any():
                    yield erasure


@pytest.mark.parametrize("first_seed", range(0, HISTORIES, GROUP))
def test_every_promise_holds(first_seed):
    for seed in range(first_seed, first_seed + GROUP):
        assert not faults_of(seed), f"seed {seed}"


@pytest.mark.parametrize(
    "take_out",
    [
        lambda patch: sabotage.no_fencing(patch, lambda _, group: (group, None, -1)),
        lambda patch: sabotage.no_fencing(patch, lambda own, _: own.consumer_group_metadata()),
        sabotage.no_undo,
        sabotage.no_changelog,
    ],
    ids=["fencing", "look at the member id", "undo", "changelog"],
)
def test_histories_go_red_without(take_out, monkeypatch):
    take_out(monkeypatch.setattr)
    assert any(map(is_red, range(HISTORIES)))


def is_red(seed):
    try:
        return bool(faults_of(seed))
    except StreamCalibError:  # A worker that stops has not made a check fail.
        return False
