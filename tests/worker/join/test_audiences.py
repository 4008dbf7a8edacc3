import csv
import json
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest

from stream_calib.broker.log_reader import read_topic
from stream_calib.times import format_time, wall_clock
from tests.support.manual import ROOT
from tests.support.promises import fold
from tests.support.site import BOTH, PRIOR, REGISTRY, TIME, score, scores, wait_until


def both(customer, value, event_time=TIME):
    return [score(customer, model, value, event_time) for model in ("loyalty", "purchase")]


def test_list_export_and_explain_with_no_worker_running(site, run):
    site.publish()
    site.send([*scores(38), *both("=1+1", 0.999), *both("low", 0.001), score("half")])
    site.run_until_idle()
    top = [r for (name, _), r in fold(site.output("segments")).items() if name == "top"]
    top.sort(key=lambda record: -record["probability"])

    everyone, ranked = json.loads(run("segment", "list", "--json").out)
    assert (everyone["size"], ranked["size"], ranked["combined"]) == (40, 10, 40)
    assert ranked["cut"] == top[-1]["probability"]
    assert ranked["expected_conversions"] == pytest.approx(sum(r["probability"] for r in top))
    assert ranked["expected_value"] == pytest.approx(10 * ranked["expected_conversions"])
    assert "top 25%" in run("segment", "list").out

    rows = list(csv.DictReader(run("segment", "export", "top").out.splitlines()))
    assert [row["customer_id"] for row in rows] == ["'=1+1", *(r["customer_id"] for r in top[1:])]
    run("segment", "export", "top", "--out", "top.parquet")
    assert pq.read_table("top.parquet")["customer_id"].to_pylist() == [
        r["customer_id"] for r in top
    ]
    assert "Did you mean 'top'?" in run("segment", "export", "tpo", status=1).err

    assert "IN  top: 0.9822 is above the cut" in run("explain", "=1+1").out
    assert "raw 0.999 (version 1, 2023-11-14T22:13:20Z) gives 0.9911 by prior" in (
        run("explain", "=1+1").out
    )
    assert "is below the cut" in run("explain", "low", "--segment", "top").out
    assert "OUT all: purchase has no live score" in run("explain", "half").out
    assert json.loads(run("explain", "low", "--json").out)["segments"][0]["member"]
    assert "No score is held for customer 'nobody'" in run("explain", "nobody", status=1).err
    assert "Did you mean 'all'?" in run("explain", "low", "--segment", "al", status=1).err


def test_export_since_gives_the_net_change(site, run):
    likely = {"name": "likely", "inputs": BOTH, "min_probability": 0.5}
    site.publish(REGISTRY | {"segments": [likely]})
    site.send([*both("stays", 0.99), *both("leaves", 0.99), *both("returns", 0.99)])
    site.run_until_idle()
    since = format_time(wall_clock())
    site.send([*both("leaves", 0.1, TIME + 1), *both("returns", 0.1, TIME + 1)])
    site.run_until_idle()
    site.send([*both("enters", 0.99), *both("returns", 0.99, TIME + 2)])
    site.run_until_idle()
    rows = csv.DictReader(run("segment", "export", "likely", "--since", since).out.splitlines())
    assert [(r["customer_id"], r["change"]) for r in rows] == [
        ("enters", "entered"),
        ("leaves", "left"),
    ]
    assert "is not a time" in run("segment", "export", "likely", "--since", "soon", status=2).err


def test_an_erased_score_leaves_the_changelog_and_the_shuffle(site, run):
    secret = 0.987654321
    site.publish()
    site.send([*scores(20), *both("private", secret)])
    site.run_until_idle()

    def is_stored():
        topics = (site.layout.changelog, site.layout.shuffle)
        batches = [batch for topic in topics for batch in read_topic(site.cluster, topic)]
        return any(np.float64(secret).tobytes() in m.value() for batch in batches for m in batch)

    assert is_stored()
    site.opt_out("private", "erase")
    site.run_until_idle()
    assert not is_stored()
    site.opt_out("private", "allow", TIME + 1)
    site.send(both("private", secret))  # Late copies of what was erased
    site.run_until_idle()
    assert not is_stored()
    assert not site.faults()
    assert "are erased" in run("explain", "private").out


def test_max_age_takes_customers_out_with_no_event_also_after_a_restart(site):
    site.publish(REGISTRY | {"segments": [{"name": "fresh", "inputs": BOTH, "max_age": "1h"}]})
    nearly_old = wall_clock() - 3_600_000 + 60_000
    site.send([*both("first", 0.5, nearly_old), *both("second", 0.5, nearly_old + 600_000)])
    site.run_until_idle()
    assert site.members("fresh") == {"first", "second"}
    ahead = [120_000]
    with site.running(clock=lambda: wall_clock() + ahead[0]):
        wait_until(lambda: site.members("fresh") == {"second"})
        ahead[0] = 720_000
        wait_until(lambda: not site.members("fresh"))
    assert [e["reason"] for e in site.output("membership") if e["change"] == "left"] == [
        "expired"
    ] * 2


def test_a_shadow_version_is_filled_unseen_switched_on_and_retired(site, run):
    def publish(status):
        entry = PRIOR | {"model": "loyalty", "model_version": "2", "status": status}
        site.publish({"calibrations": [entry]})
        site.run_until_idle()
        return fold(site.output("segments"))["all", "c"]["raw_score"]

    site.publish()
    site.send(both("c", 0.5))
    assert publish("shadow") == 0.25
    site.send([score("c", value=0.75, event_time=TIME + 1, model_version="2")])
    assert publish("shadow") == 0.25
    assert "shadow: raw 0.75" in run("explain", "c").out
    assert publish("live") == 0.375
    assert publish("retired") == 0.25
    assert "0.75" not in run("explain", "c").out


def test_the_example_consumer_follows_both_topics(site, kafka):
    site.publish()
    site.send(both("c1", 0.5))
    site.run_until_idle()
    script = ROOT / "examples/audience_consumer.py"
    assert len(script.read_text().splitlines()) <= 30
    command = [sys.executable, "-u", script, kafka.servers, site.name]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as consumer:
        try:
            lines = {consumer.stdout.readline().strip() for _ in range(4)}
        finally:
            consumer.kill()
    assert {"c1 entered all (score)", "bid for c1 in all at p = 0.0100"} <= lines


def test_until_idle_ends_though_scores_expire_all_the_time(site):
    ageing = {"name": "top", "inputs": BOTH[:1], "top_share": 0.1, "max_age": "10m"}
    site.publish(REGISTRY | {"segments": [ageing]})
    site.configure(join={"cut_interval": "500ms"})
    oldest = wall_clock() - 600_000
    site.send(
        [score(f"c{n}", value=n % 97 / 97, event_time=oldest + 20 * n) for n in range(25_000)]
    )
    site.run_until_idle()
    assert len(site.members("top")) > 1500
