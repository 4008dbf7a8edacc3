"""Seeded histories of faults, each held against the per-row oracle.

`SIMULATED_HISTORIES=20000 scripts/test -m long tests/simulation` runs more of them.
"""

import os
import subprocess
import sys
from math import ceil, inf

import pytest

from stream_calib.errors import StreamCalibError
from stream_calib.worker.join.opt_out_lag import OptOutLag
from tests.simulation import story
from tests.simulation.checks import LARGE, faults_in, faults_of, history, sampled, trying_first
from tests.simulation.commands import REGISTRY
from tests.simulation.world import World
from tests.support import sabotage
from tests.support.manual import ROOT
from tests.support.oracle import Oracle
from tests.support.promises import fold

HISTORIES = int(os.environ.get("SIMULATED_HISTORIES", 200))
GROUP = 25
GROUPS = [sampled(number, in_ci=number < 2) for number in range(HISTORIES // GROUP)]


@pytest.mark.parametrize("group", GROUPS)
def test_every_promise_holds(group):
    for seed in range(group * GROUP, (group + 1) * GROUP):
        assert not faults_of(seed), f"seed {seed}"


@pytest.mark.parametrize("seed", GROUPS)
def test_every_promise_holds_for_thousands_of_customers(seed):
    assert not faults_in(history(seed, LARGE))


def test_a_seed_gives_the_same_history_whatever_the_order_of_sets():
    code = "import tests.conftest, tests.simulation.checks as c; print(c.history(13).events)"

    def events(hash_seed):
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        return subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=environment)

    assert events("1") == events("3")


def test_large_histories_reach_approximate_cuts_within_ties():
    def cuts_a_tie_inexactly(seed):
        world = history(seed, LARGE)
        given = world.events, world.opt_outs, world.now, world.settings.join.retention or inf
        combined = Oracle(world.registries[-1]).combined(*given, world.profiles).get("half", {})
        members = {customer for name, customer in fold(world.output("segments")) if name == "half"}
        inside = {combined[customer]["inputs"] for customer in members}
        outside = {combined[customer]["inputs"] for customer in combined.keys() - members}
        return len(members) != ceil(len(combined) / 2) and inside & outside

    assert any(map(cuts_a_tie_inexactly, range(HISTORIES // GROUP)))


@pytest.mark.parametrize(
    ("take_out", "red_seed"),
    [
        (lambda patch: sabotage.no_fencing(patch, lambda _, group: (group, None, -1)), 16),
        (lambda patch: sabotage.no_fencing(patch, lambda it, _: it.consumer_group_metadata()), 62),
        (sabotage.no_undo, 11),
        (sabotage.no_changelog, 4),
        (lambda patch: patch(OptOutLag, "is_caught_up", lambda *_: True), 119),
    ],
    ids=["fencing", "look at the member id", "undo", "changelog", "holding entries"],
)
def test_histories_go_red_without(take_out, red_seed, monkeypatch):
    take_out(monkeypatch.setattr)
    assert any(map(is_red, trying_first(red_seed, range(HISTORIES))))


@pytest.mark.parametrize("consents", [True, False])
def test_entries_wait_for_attributes_that_lag(consents):
    def send_consent(value):
        event = {"customer_id": "ann", "attributes": {"email_ok": value}, "event_time": world.now}
        key, value, _ = story.profile_record(event)
        world._send("profiles", value, key=key)

    def has_entered():
        return ("allowed", "ann") in fold(world.output("membership"))

    world = World(0, join={"partitions": 1}, registries=[REGISTRY], has_attributes=True)
    send_consent(True)
    world.settle()
    world._send_event(
        "scores", [], story.first_scores(world.random, world.now, "ann") | {"score": 0.5}
    )
    for process in world.processes * 10:
        process.step("calibrate")
    world.now += 1
    send_consent(consents)
    world.now += world.settings.join.max_opt_out_lag + 1
    for process in world.processes * 10:
        process.measure_opt_out_lag()
        process.step("join")
    assert not has_entered()
    world.settle()
    assert has_entered() == consents


def is_red(seed):
    try:
        return bool(faults_of(seed))
    except StreamCalibError:  # A worker that stops has not made a check fail.
        return False
