"""`refit` on an installation's topics, `refit --follow` and `truth`, on a real broker."""

import json
import signal
from contextlib import closing
from copy import copy
from pathlib import Path

import pandas as pd
import pytest

from stream_calib.analysis.refit import sample, topic_scores
from stream_calib.analysis.refit.follower import STEP_EVERY, Follower
from stream_calib.analysis.refit.judgement import JUDGED_EVERY, Judgement, latest_judgement
from stream_calib.broker.topics import TopicSpec, ensure_topics
from stream_calib.cli import refit as command
from stream_calib.errors import Unavailable
from stream_calib.times import wall_clock
from stream_calib.topics import verdicts
from tests.support.console import running_console
from tests.support.histories import DAY, PRIORS, START, MadeUpHistory, Scenario
from tests.support.site import Site, wait_until

HISTORY = MadeUpHistory(Scenario(days=14, season=1.8), seed=0, customers=150)
END = START + HISTORY.days * DAY
SEGMENT = {"name": "both", "inputs": [{"model": "shop", "target": t} for t in "ef"], "top_n": 50}


def records(events, *names):
    table = pd.DataFrame({name: getattr(events, name) for name in names})
    return table.map(lambda each: each.decode() if isinstance(each, bytes) else each)


NAMES = "customer_id", "model", "target", "event_time"
OUTCOMES = records(HISTORY.outcomes(), *NAMES)
SCORES = pd.concat(
    records(HISTORY.scores(day), *NAMES, "model_version", "score") for day in HISTORY.score_days
)


def add_outcomes(site, outcomes=OUTCOMES):
    site.configure(outcomes=[{"topic": (topic := f"{site.name}.bought"), "format": "json"}])
    ensure_topics(site.cluster, [site.layout.input_spec(topic)])
    site.send_bytes(map(json.dumps, outcomes.to_dict("records")), topic)


def start(site, scores=SCORES):
    site.publish({"calibrations": [each.to_dict() for each in PRIORS], "segments": [SEGMENT]})
    site.send(scores.to_dict("records"))
    site.run_until_idle()


def truth(run):
    return json.loads(run("truth", "--json").out)


@pytest.fixture(scope="module")
def filled(kafka, tmp_path_factory):
    with closing(Site(kafka.servers, tmp_path_factory.mktemp("filled"))) as site:
        add_outcomes(site)
        start(site)
        yield site


@pytest.fixture
def season(filled, tmp_path):
    """The same topics for each test, with a registry of its own in which nothing is learnt."""
    site = copy(filled)
    site.config, site._values = tmp_path / "stream-calib.toml", dict(filled._values)
    site.configure(registry={"location": "registry"})
    site.publish({"calibrations": [each.to_dict() for each in PRIORS], "segments": [SEGMENT]})
    return site


@pytest.fixture
def follower(run, monkeypatch):
    """Makes the one that the command would run, and leaves its rounds and its clock to the test."""

    def made(*options, ahead=0):
        kept = []
        monkeypatch.setattr(Follower, "run", lambda self: kept.append(self))
        monkeypatch.setattr(command, "exit_on_signals", lambda: None)
        run("refit", "--follow", *options)
        kept[0]._clock = lambda: wall_clock() + ahead
        return kept[0]

    return made


@pytest.mark.parametrize(
    ("rows", "outcomes", "unread"), [(10**6, 10**6, 0), (4000, 10**6, 1), (10**6, 400, 2)]
)
def test_topics_give_the_numbers_of_files_and_only_a_sample_is_read(
    season, run, monkeypatch, rows, outcomes, unread
):
    monkeypatch.setattr(sample, "MOST_ROWS", rows)
    monkeypatch.setattr(sample, "MOST_OUTCOMES", outcomes)
    monkeypatch.setattr(sample, "_BATCH", 100)
    read, original = [], topic_scores.read_history
    monkeypatch.setattr(topic_scores, "read_history", lambda *a: read.append(a[1]) or original(*a))
    SCORES.to_csv("scores.csv", index=False)
    OUTCOMES.to_csv("outcomes.csv", index=False)
    on_files = run("refit", "scores.csv", "--outcomes", "outcomes.csv", "--out", "files.toml")
    on_topics = run("refit", "--out", "topics.toml")
    assert on_topics.out == on_files.out
    assert Path("topics.toml").read_text() == Path("files.toml").read_text()
    assert "offset" in Path("topics.toml").read_text()
    assert min(tp.partition for tp in read) == unread


def test_revised_withdrawn_and_erased_scores_teach_nothing(site, run):
    fields = {"revision": "revision", "deleted": "deleted"}
    site.configure(sources=[{"topic": site.source, "format": "json", "fields": fields}])
    site.configure(output={"calibrated": False})
    add_outcomes(site)
    given = SCORES[SCORES["customer_id"].isin(HISTORY.ids[:40].astype(str))]
    given = given.assign(revision=0, deleted=False)
    own = {each: given[given["customer_id"] == f"0-{each}"] for each in range(3)}
    revised, withdrawn = own[0].assign(revision=1, score=0.01), own[1].assign(deleted=True)
    start(
        site, pd.concat([revised, given, withdrawn[withdrawn["target"] == "a"].assign(target="")])
    )
    site.opt_out("0-2", "erase", END)

    standing = pd.concat([revised, given[~given["customer_id"].isin(["0-0", "0-1", "0-2"])]])
    standing.drop(columns=["revision", "deleted"]).to_csv("scores.csv", index=False)
    OUTCOMES[OUTCOMES["customer_id"] != "0-2"].to_csv("outcomes.csv", index=False)
    until = "--until", END
    on_files = run("refit", "scores.csv", "--outcomes", "outcomes.csv", *until)
    assert run("refit", *until).out == on_files.out


def test_an_installation_that_adds_outcomes_later_learns_at_once(site, season, run, monkeypatch):
    whole = run("refit").out
    site.configure()  # Its settings take the place of the others.
    is_early = SCORES["event_time"] < START + 50 * DAY
    start(site, SCORES[is_early])
    assert "[[outcomes]]" in run("truth").out
    assert truth(run)["models"] == []
    assert not site.cluster.partitions(site.layout.history)
    assert "needs outcomes" in run("refit", "--follow", status=2).err

    add_outcomes(site)
    assert "No refit has judged" in truth(run)["unknown"]
    said = run("refit").err
    assert "holds no scores" in said
    assert f"gave {is_early.sum():,} earlier scores" in said

    site.send(SCORES[~is_early].to_dict("records"))
    site.run_until_idle()
    assert run("refit").out == whole
    assert f"gave {is_early.sum():,} earlier scores" in run("truth").out
    monkeypatch.setattr(topic_scores, "MOST_CALIBRATED", 100)
    limited = run("refit")
    assert f"on {(~is_early).sum():,} scores" in limited.out
    assert "that workers have read since" in limited.err
    assert "too many to read" in limited.err


def test_a_history_of_too_few_partitions_is_refused(site, run):
    add_outcomes(site, OUTCOMES[:1])
    ensure_topics(site.cluster, [TopicSpec(site.layout.history, 3)])
    assert "needs 12 partitions, and has 3" in run("check", status=1).out


def test_truth_and_the_console_show_a_drift_until_a_step_has_mended_it(season, run):
    run("refit")
    found = truth(run)
    observed, expected = (sum(e[key] for e in found["models"]) for key in ("observed", "expected"))
    assert observed / expected == pytest.approx(1.7, abs=0.25)
    assert {"target": "f", "verdict": "drift"}.items() <= found["models"][-1].items()
    assert found["segments"][0]["members"]["observed"] > 0
    assert "shop / 1 / f" in run("truth").out
    with running_console(season.settings) as console:
        console.wait_for("Probabilities have drifted")
        assert 'problem warn"><b>Probabilities have drifted' in console.ask("/").text
        assert console.json("/api/truth")["models"] == found["models"]
        run("refit", "--publish")
        assert truth(run)["registry_version"] == 2
        wait_until(lambda: "have drifted" not in console.ask("/").text)
    run("refit", "--until", END - 20 * DAY)
    assert truth(run)["until"] == found["until"]


def test_at_most_one_version_a_day_through_an_outage_a_rival_and_a_restart(season, follower):
    def fails(registry):
        raise Unavailable("Kafka is away.")

    def is_overtaken(registry):
        found = take_step(registry)
        rival.take_round()
        return found

    registry = season.installation.open_registry()
    watcher, first, rival = follower(), follower("--publish"), follower("--publish")
    assert watcher.take_round() == pytest.approx(JUDGED_EVERY, abs=60_000)
    assert registry.latest().number == 1

    take_step, first._take_step = first._take_step, fails
    assert first.take_round() < first.take_round() < JUDGED_EVERY
    first._clock = lambda: wall_clock() + 60_000
    assert list(first.unhealthy()) == list(first.unready()) == ["Kafka is away."]
    first._take_step = is_overtaken
    first.take_round()
    assert (registry.latest().number, list(first.unhealthy())) == (2, [])

    # The next step would have work to do.
    season.publish({"calibrations": [], "segments": [SEGMENT | {"name": "new"}]})
    restarted = follower("--publish", ahead=STEP_EVERY - JUDGED_EVERY // 2)
    assert restarted.take_round() < JUDGED_EVERY // 2
    assert registry.latest().number == 3
    follower("--publish", ahead=STEP_EVERY).take_round()
    assert registry.latest().segment("new").overlap is not None


def test_a_broken_feed_holds_the_refit_back_and_shows_everywhere(season, follower, run):
    usual = MadeUpHistory(Scenario(days=14, lost_share=0.8, lost_days=14), seed=0, customers=900)
    season.configure(outcomes=[{"topic": (topic := f"{season.name}.broken"), "format": "json"}])
    ensure_topics(season.cluster, [season.layout.input_spec(topic)])
    following = follower("--publish")
    assert following.take_round() < JUDGED_EVERY
    assert "There is no outcome" in truth(run)["unknown"]
    assert not list(following.unhealthy())

    season.send_bytes(map(json.dumps, records(usual.outcomes(), *NAMES).to_dict("records")), topic)
    following.take_round()
    assert season.installation.version_in_force().number == 1
    assert "are usual" in next(following.unhealthy())
    assert b"stream_calib_refit_held_back 1" in following.routes().respond("/metrics")[2]
    assert truth(run)["feeds"][0]["state"] == "low"
    with running_console(season.settings) as console:
        console.wait_for("The refit is held back")


def test_the_process_serves_its_health_and_ends_on_a_signal(season):
    season.listen()
    with season.process("refit", "--follow", "--publish") as process:
        wait_until(lambda: "entries of registry version 2" in season.get("/")[1])
        assert [season.get(path)[0] for path in ("/healthz", "/readyz", "/livez")] == [200] * 3
        assert "stream_calib_refit_versions_total 1" in season.get("/metrics")[1]
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 0


def test_large_verdicts_are_stored_in_parts(site, monkeypatch):
    add_outcomes(site, OUTCOMES[:1])
    monkeypatch.setattr(verdicts, "PART_BYTES", 1000)
    for text in ("long" * 1000, "short"):
        verdicts.write_verdicts(site.cluster, site.layout, Judgement(1, unknown=text))
        wait_until(lambda text=text: latest_judgement(site.installation).unknown == text)
