import json
import time
from contextlib import closing

import pytest

from stream_calib.errors import StreamCalibError
from stream_calib.worker.runtime.group_consumer import GroupConsumer
from tests.support.site import TIME, both, scores, wait_until


def transaction(site, events):
    producer = site.producer(**{"transactional.id": site.name, "transaction.timeout.ms": 120_000})
    producer.init_transactions(30)
    producer.begin_transaction()
    for number, event in enumerate(events):
        producer.produce(site.source, json.dumps(event), partition=number % 2)
    producer.flush(30)
    return producer


def test_a_poll_lingers_for_later_records_but_only_until_its_batch_is_full(site):
    with closing(GroupConsumer(site.cluster, site.name, [site.source], print)) as consumer:
        assigned = wait_until(lambda: consumer.poll(1, 0.1) or set(consumer.newly_assigned))
        consumer.opened(dict.fromkeys(assigned, 0))
        consumer.resume(assigned)
        wait_until(
            lambda: consumer.poll(1, 0.1) or all(consumer.reads_from(tp, 0) for tp in assigned)
        )
        site.send_bytes(["first"])
        late = site.producer(**{"linger.ms": 1000})
        late.produce(site.source, "second")
        consumer.poll(2, 60, lingers_until=time.monotonic() + 3600)
        assert {each.value() for each in consumer.buffered} == {b"first", b"second"}


def test_transactional_input(site):
    site.publish()
    site.events = scores(25)
    transaction(site, scores(40, TIME + 1)).abort_transaction(30)
    transaction(site, site.events).commit_transaction(30)
    with site.running() as worker:
        site.wait_until_drained()
        transaction(site, scores(40, TIME + 2)).abort_transaction(30)
        site.wait_until_drained()
        wait_until(lambda: len(worker.stats.lag) == 6 and not any(worker.stats.lag.values()))
        assert worker.stats.read.total() == 50
    site.run_until_idle()
    assert not site.faults()


def test_health_fails_while_an_open_transaction_holds_the_input_back(site):
    site.publish()
    site.listen()
    site.configure(worker={"stuck_after": "3s"})
    with site.running():
        producer = transaction(site, scores(1))
        site.send(scores(5))
        wait_until(lambda: "last stable offset" in site.get("/healthz")[1])
        producer.abort_transaction(30)
        wait_until(lambda: site.get("/healthz")[0] == 200)


def test_input_that_retention_ate_stops_the_worker_until_it_is_told_to_go_on(site, run):
    site.publish()
    site.send(scores(10))
    site.run_until_idle()
    site.send_bytes([b"unread"] * 5, partition=0)
    site.cluster.purge(site.cluster.ends(site.cluster.partitions(site.source)))
    site.send(scores(20))
    with pytest.raises(StreamCalibError, match=r"Retention has deleted.*resume --from earliest"):
        site.run_until_idle()
    assert "retention has passed it" in run("check", status=1).out
    assert f"{site.source}[0] goes on" in run("resume", "--from", "earliest").out
    site.run_until_idle()
    assert not site.faults()


@pytest.mark.parametrize("stage", ["calibrate", "join"])
def test_lost_offsets_stop_the_worker_until_it_is_told_to_go_on(site, run, stage):
    site.publish()
    site.send(scores(10))
    site.run_until_idle()
    for answer in site.cluster.admin.delete_consumer_groups([site.layout.group(stage)]).values():
        answer.result()
    with pytest.raises(StreamCalibError, match=r"has lost its offset.*resume --from"):
        site.run_until_idle()
    run("resume", "--from", "latest")
    site.send(scores(20, TIME + 1)[::2])
    site.run_until_idle()
    assert not site.faults()
    assert "Nothing was changed" in run("resume", "--from", "earliest").err


def test_going_on_from_the_latest_skips_scores_but_no_opt_out(site, run):
    site.publish()
    site.send([*both("stays", 0.9), *both("leaves", 0.9)])
    site.run_until_idle()
    site.opt_out("leaves", "suppress")
    site.send_bytes([json.dumps(each) for each in both("skipped", 0.9)])
    group = site.layout.group("calibrate")
    site.cluster.admin.delete_consumer_groups([group])[group].result()
    run("resume", "--from", "latest")
    site.run_until_idle()
    assert not site.faults()


def test_a_source_added_later_is_read_from_its_beginning(site):
    site.publish()
    site.configure(sources=[{"topic": f"{site.name}.first", "format": "json"}])
    site.run_until_idle()
    site.send(scores(10))
    site.configure(sources=[{"topic": site.source, "format": "json"}])
    site.run_until_idle()
    assert not site.faults()


def test_two_sources_read_their_own_fields_of_one_topic(site):
    sources = [
        {
            "topic": site.source,
            "format": "json",
            "fields": {"customer_id": "$key", "score": f"probs[{n}]", "event_time": "at"},
            "constants": {"model": model, "model_version": "1"},
        }
        for n, model in enumerate(["loyalty", "purchase"])
    ]
    site.configure(sources=sources)
    site.publish()
    site.events = loyalty, purchase = scores(1)
    site.send_bytes(
        [json.dumps({"probs": [loyalty["score"], purchase["score"]], "at": TIME})], key="c0"
    )
    site.run_until_idle()
    assert not site.faults()
