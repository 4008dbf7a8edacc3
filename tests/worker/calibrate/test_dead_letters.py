import json
import logging

import pytest

from stream_calib.broker.topics import TopicSpec, ensure_topics
from stream_calib.errors import StreamCalibError
from tests.support.site import PRIOR, TIME, score, scores, wait_until


def test_bad_events_become_dead_letters_and_spare_their_batch(site, run):
    site.publish()
    no_id = {k: v for k, v in score("x").items() if k != "customer_id"}
    bad = {
        "undecodable": b"\xff\x00 not JSON",
        "missing_field": json.dumps(no_id).encode(),
        "invalid_score": json.dumps(score("x", value=1.5)).encode(),
        "no_calibration": json.dumps(score("x", "unknown")).encode(),
        "future_time": json.dumps(score("x", event_time=4 * TIME)).encode(),
    }
    site.send(scores(20))
    site.send_bytes([*bad.values(), None], key=b"k", partition=1, headers=[("trace", b"7")])
    site.send(scores(20, TIME + 1))
    worker = site.run_until_idle()

    assert not site.faults()
    letters = site.dead_letters()
    assert {each.reason: each.original.value() for each in letters} == bad
    assert {(e.original.key(), *e.original.headers()) for e in letters} == {(b"k", ("trace", b"7"))}
    assert worker.stats.skipped[site.source, "null"] == 1
    listed = [json.loads(line) for line in run("dead-letters", "list", "--json").out.splitlines()]
    assert [each["offset"] - listed[0]["offset"] for each in listed] == [0, 1, 2, 3, 4]
    assert {(each["topic"], each["partition"]) for each in listed} == {(site.source, 1)}
    assert "score 1.5 is outside [0, 1]" in run("dead-letters", "list").out


def test_a_replay_run_twice_doubles_nothing(site, run):
    half = {"model": "brands", "model_version": "1", "scores": {"a": 0.5, "b": 0.75}}
    site.publish({"calibrations": [PRIOR | {"model": "brands", "target": "a"}]})
    site.send([*scores(30), half | {"customer_id": "c1", "event_time": TIME}])
    site.send_bytes([b"junk"])
    site.run_until_idle()
    assert len(site.dead_letters()) == 62
    source_ends = site.cluster.ends(site.cluster.partitions(site.source))

    site.publish()
    site.publish({"calibrations": [PRIOR | {"model": "brands", "target": "b"}]})
    assert "Replayed 62" in run("dead-letters", "replay").out
    assert "Replayed 0" in run("dead-letters", "replay").out
    site.run_until_idle()
    assert "Replayed 1" in run("dead-letters", "replay").out
    site.run_until_idle()

    assert not site.faults()
    assert [each.original.topic() for each in site.dead_letters()] == [site.source]
    assert site.cluster.ends(source_ends) == source_ends


def test_a_full_producer_queue_waits(site):
    site.configure(kafka={"client": {"queue.buffering.max.messages": 50}})
    site.publish()
    site.send(scores(600))
    site.send_bytes([b"junk"] * 200)
    site.run_until_idle()
    assert not site.faults()
    assert len(site.dead_letters()) == 200


def test_an_oversized_record_is_cut_short_and_loses_nothing_else(site, run):
    big = f"{site.name}.big"
    small_letters = TopicSpec(site.layout.dead_letters, 1, {"max.message.bytes": "20000"})
    ensure_topics(
        site.cluster, [small_letters, TopicSpec(big, 1, {"max.message.bytes": "9000000"})]
    )
    site.configure(sources=[{"topic": topic, "format": "json"} for topic in (site.source, big)])
    site.publish()
    site.send(scores(1500))
    producer = site.producer(**{"message.max.bytes": 9_000_000})
    for value in (b"x" * 5_000_000, b"y" * 19_999, b"z" * 15_000):
        producer.produce(big, value)
    assert producer.flush(60) == 0
    site.run_until_idle()

    assert not site.faults()
    found = [(e.reason, e.truncated, e.original.value()[:1]) for e in site.dead_letters()]
    assert found == [
        ("too_large", True, b"x"),
        ("undecodable", True, b"y"),
        ("undecodable", False, b"z"),
    ]
    assert "2 were cut short" in run("dead-letters", "replay").err


def test_a_flood_shows_in_health_and_metrics_and_is_logged_sparingly(site, caplog):
    site.publish()
    site.listen()
    with caplog.at_level(logging.WARNING, "stream_calib"), site.running():
        for _ in range(10):
            site.send_bytes([b"junk"] * 300)
            site.wait_until_drained()
        wait_until(lambda: 'total{reason="undecodable"} 3000.0' in site.get("/metrics")[1])
        status, text = site.get("/healthz")
        assert (status, site.get("/livez")[0]) == (503, 200)
        assert "flood of dead letters" in text
    times = [record.created for record in caplog.records if "Dead letter" in record.getMessage()]
    assert 1 <= len(times) <= 1 + (times[-1] - times[0]) / 9


def test_a_cap_on_dead_letters_in_a_row_stops_the_worker_and_loses_nothing(site):
    site.configure(worker={"max_dead_letter_run": 10})
    site.send(scores(50))
    with pytest.raises(StreamCalibError, match=r"max_dead_letter_run.*no calibration"):
        site.run_until_idle()
    site.publish()
    site.run_until_idle()
    assert not site.faults()


def test_a_replay_tells_two_customers_of_one_event_apart(site, run):
    def sources(*ids):
        return [{"topic": site.source, "format": "json", "fields": {"customer_id": i}} for i in ids]

    site.publish()
    site.configure(sources=sources("buyer", "seler"), worker={"max_dead_letter_run": 1})
    site.events = [score("a"), score("b")] * 2
    site.send_bytes([json.dumps(score("", buyer="a", seller="b"))] * 2)
    site.run_until_idle()
    site.configure(sources=sources("buyer", "seller"))
    run("dead-letters", "replay")
    site.run_until_idle()
    assert not site.faults()
