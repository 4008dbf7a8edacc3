"""What a change of the registry shows, and refuses, on a file of scores."""

import getpass
import json
from math import inf, nan
from pathlib import Path
from uuid import uuid4

import pandas as pd
import pytest

from stream_calib.admin import preview
from stream_calib.analysis.notebook import open_registry, publish
from stream_calib.errors import CheckFailed, UsageError
from tests.support.entries import prior, segment
from tests.support.jvm import free_ports
from tests.support.labelled import two_models
from tests.support.slow_link import slow_link

REGISTRY = ("--registry", "registry")
ON_FILE = ("--scores", "scores.csv", *REGISTRY)
PRIORS = "model,model_version,original_rate,sampled_rate,status\n"


@pytest.fixture(autouse=True)
def _files(run):
    two_models(1000).to_csv("scores.csv", index=False)
    segments = segment("likely", "a", "t", min_probability=0.2), segment("top", "a", "t", top_n=50)
    publish("registry", prior("a"), prior("b"), *segments, segment("other", "b", "t"))
    Path("typo.csv").write_text(PRIORS + "a,1,0.01,0.5,live\n")


def newest():
    return open_registry("registry").latest()


def audience(run, name):
    run("apply", "scores.csv", "--out", "out", *REGISTRY)
    return pd.read_csv("out/segments.csv").query("segment == @name")


def test_the_preview_is_the_difference_between_two_runs_of_apply(run):
    before = audience(run, "likely")
    printed = json.loads(run("registry", "publish", "typo.csv", *ON_FILE, "--json").out)
    after = audience(run, "likely")
    likely, top = printed["segments"]
    assert likely == {
        "segment": "likely",
        "is_new": False,
        "before": len(before),
        "after": len(after),
        "entering": 0,
        "leaving": len(before) - len(after),
        "expected_conversions_before": pytest.approx(before["probability"].sum()),
        "expected_conversions_after": pytest.approx(after["probability"].sum()),
        "expected_conversions_range_before": None,
        "expected_conversions_range_after": None,
    }
    assert (top["before"], top["after"], top["entering"]) == (50, 50, 0)
    assert (printed["outcome"], printed["version"], printed["sampled_share"]) == ("published", 2, 1)


def test_a_version_that_no_score_has_is_named_beside_theirs(run):
    Path("floats.csv").write_text(PRIORS + "a,1.0,0.1,0.5,live\n")
    named = "No held score of model 'a' has version '1.0'. They have version '1'"
    assert named in run("registry", "publish", "floats.csv", *ON_FILE).err
    first = "--scores", "scores.csv", "--registry", "empty"
    assert named in run("registry", "publish", "floats.csv", *first, status=1).err
    Path("next.csv").write_text(PRIORS + "a,2,0.1,0.5,shadow\n")
    assert "No held score" not in run("registry", "publish", "next.csv", *ON_FILE).err


@pytest.mark.parametrize(
    "change", [("publish", "typo.csv"), ("remove", "--segment", "likely"), ("rollback", 2)]
)
def test_too_large_a_change_stores_nothing_and_has_status_3(run, change):
    run("registry", "publish", "typo.csv", *REGISTRY)
    run("registry", "rollback", 1, *REGISTRY)
    refused = run("registry", *change, *ON_FILE, "--max-change", 0.2, status=3)
    assert "likely" in refused.out
    assert "Nothing was stored" in refused.err
    assert (
        json.loads(run("registry", *change, *ON_FILE, "--max-change", 0.2, "--json", status=3).out)[
            "outcome"
        ]
        == "refused"
    )
    assert "--scores FILE" in run("registry", *change, *REGISTRY, "--max-change", 0.2, status=2).err
    assert newest().number == 3
    run("registry", *change, *ON_FILE, "--max-change", 1)


def test_a_wrong_prior_that_moves_nobody_is_too_large_a_change(run):
    run("registry", "remove", "--segment", "likely", *REGISTRY)
    Path("typo.csv").write_text(PRIORS + "a,1,0.001,0.5,live\n")
    publish = ("registry", "publish", "typo.csv", *ON_FILE, "--max-change")
    assert "(50 → 50 members, " in run(*publish, 0.01, status=3).err
    assert newest().number == 2
    run(*publish, 1)


def test_a_guard_does_not_pass_a_segment_that_the_file_has_no_scores_for(run):
    pd.read_csv("scores.csv").query("model == 'a'").to_csv("scores.csv", index=False)
    Path("typo.csv").write_text(PRIORS + "a,1,0.1001,0.5,live\nb,1,0.001,0.5,live\n")
    publish = ("registry", "publish", "typo.csv", *ON_FILE)
    assert "to try the change on, for other." in run(*publish, "--max-change", 0.5, status=3).err
    assert "no scores for other" in run(*publish).err


def test_a_guard_needs_held_scores_for_all_but_a_first_publish(run, kafka):
    Path("stream-calib.toml").write_text(f"""
        name = "t{uuid4().hex[:10]}"
        kafka.bootstrap_servers = "{kafka.servers}"
        sources = [{{ topic = "scores" }}]
        registry = {{ location = "guarded", max_change = 0.5 }}
    """)
    Path("all.toml").write_text(run("registry", "show", *REGISTRY).out)
    run("registry", "publish", "all.toml")
    assert "no scores to try" in run("registry", "publish", "typo.csv", status=3).err
    run("registry", "publish", "typo.csv", "--max-change", "inf")


def test_a_notebook_is_held_to_the_limit_of_the_settings(kafka):
    Path("other.toml").write_text(f"""
        name = "t{uuid4().hex[:10]}"
        kafka.bootstrap_servers = "{kafka.servers}"
        sources = [{{ topic = "scores" }}]
        registry = {{ location = "registry", max_change = 0.5 }}
    """)
    with pytest.raises(UsageError, match="a share of 0 or more"):
        publish("registry", prior("a", rate=0.001), max_change=nan)
    with pytest.raises(CheckFailed, match="no scores to try"):
        publish(open_registry(config="other.toml"), prior("a", rate=0.001))
    assert (
        publish(open_registry(config="other.toml"), prior("a", rate=0.2), max_change=inf).number
        == 2
    )


def test_settings_that_cannot_be_read_may_hold_a_limit(run):
    Path("stream-calib.toml").write_text('name = "${UNSET_NAME}"\nregistry.max_change = 0.1')
    publish = ("registry", "publish", "typo.csv", *REGISTRY)
    assert "UNSET_NAME" in run(*publish, status=2).err
    run(*publish, "--max-change", "inf")


def test_promote_has_the_preview_and_the_guard(run):
    publish("registry", prior("a", version="2", rate=0.001, status="shadow"))
    scores = pd.read_csv("scores.csv")
    pd.concat([scores, scores.assign(model_version=2)]).query("model == 'a'").to_csv(
        "scores.csv", index=False
    )
    promote = ("registry", "promote", "a", 2, *ON_FILE)
    assert "likely" in run(*promote, "--max-change", 0.5, status=3).out
    assert json.loads(run(*promote, "--dry-run", "--json").out)["outcome"] == "dry_run"
    assert newest().number == 2


def test_a_new_segment_is_never_too_large_a_change(run):
    Path("new.toml").write_text(
        '[[segments]]\nname = "new"\ninputs = [{ model = "a", target = "t" }]'
    )
    assert "new" in run("registry", "publish", "new.toml", *ON_FILE, "--max-change", 0).out


def test_refit_is_held_to_the_same_limit(run):
    two_models(shift=-1).to_csv("labelled.csv", index=False)
    refit = ("refit", "labelled.csv", "--out", "refit.toml", "--publish", *REGISTRY)
    run(*refit, "--max-change", 0, status=3)
    assert newest().number == 1
    assert "of the step. The next one goes on" in run(*refit, "--max-change", 0.1).err
    assert newest().message.endswith("of the way")
    run(*refit, "--max-change", 1)
    assert (newest().number, newest().message.endswith("entries changed")) == (3, True)


def test_a_dry_run_waits_for_a_broker_that_is_slow_to_answer(run, kafka):
    port = int(kafka.servers.rpartition(":")[2])
    with slow_link(free_ports(1)[0], port, connect_seconds=2) as servers:
        Path("stream-calib.toml").write_text(f"""
            name = "never-run"
            kafka.bootstrap_servers = "{servers}"
            sources = [{{ topic = "scores" }}]
            registry.location = "registry"
        """)
        assert "No preview" not in run("registry", "publish", "typo.csv", "--dry-run").err
        assert "No preview: Cannot reach Kafka" in run("registry", "publish", "typo.csv").err


def test_a_broker_that_is_down_fails_only_a_publish_that_must_be_checked(run, monkeypatch):
    settings = f"""
        name = "shop"
        kafka.bootstrap_servers = "127.0.0.1:{free_ports(1)[0]}"
        sources = [{{ topic = "scores" }}]
        registry.location = "registry"
    """
    Path("stream-calib.toml").write_text(settings)
    monkeypatch.setattr(preview, "THOROUGH", preview.THOROUGH._replace(connect_seconds=inf))
    for options in (["--dry-run"], []):
        said = run("registry", "publish", "typo.csv", *options).err
        assert "No preview: Cannot reach Kafka" in said
    monkeypatch.setattr(preview, "THOROUGH", preview.QUICK)
    Path("stream-calib.toml").write_text(settings + "registry.max_change = 0.5")
    assert "nothing was stored" in run("registry", "rollback", 1, *REGISTRY, status=1).err
    run("registry", "rollback", 1, "--max-change", "inf")


def test_retiring_says_how_many_scores_go(run):
    Path("retire.csv").write_text(PRIORS + "b,1,0.1,0.5,retired\n")
    assert (
        "drops 1,000 held scores for good" in run("registry", "publish", "retire.csv", *ON_FILE).err
    )


def test_prune_makes_the_files_the_whole_registry_and_a_version_names_its_author(run):
    Path("all.toml").write_text(
        run("registry", "show", *REGISTRY).out.partition('[[segments]]\nname = "top"')[0]
    )
    printed = json.loads(
        run("registry", "publish", "all.toml", "--prune", "--json", "--author", "ci", *REGISTRY).out
    )
    assert [(each["change"], each["entry"]["name"]) for each in printed["entries"]] == [
        ("removed", "top")
    ]
    assert "unchanged" in run("registry", "publish", "all.toml", "--prune", "--json", *REGISTRY).out
    run("registry", "rollback", 1, *REGISTRY)
    log = run("registry", "log", "--json", *REGISTRY).out.splitlines()
    assert [json.loads(line)["author"] for line in log] == [getpass.getuser(), "ci", ""]


def test_control_keeps_only_the_withheld_customers(run):
    publish("registry", segment("held", "a", "t", control_share=0.2))
    run("apply", "scores.csv", "--out", "out", *REGISTRY)
    withheld = pd.read_csv("out/control.csv")
    report = ("report", "scores.csv", "--out", "report.html", "--json", *REGISTRY)
    assert json.loads(run(*report, "--control", "held").out)["totals"]["rows"] == 2 * len(withheld)
    label = (
        "label",
        "scores.csv",
        "--outcomes",
        "scores.csv",
        "--window",
        "1d",
        "--until",
        "2026-01-01",
    )
    run(*label, "--out", "labelled.csv", "--control", "held", *REGISTRY)
    assert set(pd.read_csv("labelled.csv")["customer_id"]) == set(withheld["customer_id"])
    assert "withholds nobody" in run(*report, "--control", "top", status=2).err
