import time
from threading import Event

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import SerializationContext

from stream_calib.broker.clients import Consumer
from stream_calib.worker.calibrate import CalibrateStage
from stream_calib.worker.join.stage import JoinStage
from stream_calib.worker.runtime import loop
from tests.support.jvm import free_ports
from tests.support.kafka import RESTARTABLE_VERSION, Broker
from tests.support.manual import ROOT
from tests.support.site import TIME, Site, scores, wait_until

OUTAGE_SECONDS = 60
"""Longer than every timeout of a session, a request or a transaction."""


@pytest.mark.parametrize("stage", [CalibrateStage, JoinStage])
def test_a_stall_past_the_poll_interval(site, monkeypatch, stage):
    limits = {"max.poll.interval.ms": 3000, "session.timeout.ms": 3000}
    site.configure(kafka={"client": limits})
    site.publish()
    site.listen()
    prepare, stalled, wake = stage.prepare, Event(), Event()

    def stall_once(self, messages, writes):
        result = prepare(self, messages, writes)
        if messages and not stalled.is_set():
            stalled.set()
            wake.wait(120)
        return result

    monkeypatch.setattr(stage, "prepare", stall_once)
    site.send(scores(100))
    with site.running() as sleeper:
        try:
            wait_until(lambda: stalled.is_set() and "is stuck" in site.get("/healthz")[1])
            assert site.get("/livez")[0] == 503
            listen = site.settings.http.listen
            site.listen()
            with site.running():  # It takes over, and does the sleeper's batch.
                site.wait_until_drained()
        finally:
            wake.set()
        site.configure(http={"listen": listen})
        site.send(scores(100, TIME + 1))
        site.wait_until_drained()
        wait_until(lambda: site.get("/healthz")[0] == 200)
        assert sleeper.stats.stages[stage.name].retries
    site.run_until_idle()
    assert not site.faults()


def test_a_client_that_silently_stops_fetching_a_partition_is_replaced(site, monkeypatch, caplog):
    def resume_but_for_one(client, partitions):
        if partitions[0].topic == site.layout.repartition and not faulty:
            faulty.extend([client, partitions[0].partition])
        if faulty != [client, partitions[0].partition]:
            resume(client, partitions)

    resume, faulty = Consumer.resume, []
    monkeypatch.setattr(Consumer, "resume", resume_but_for_one)
    monkeypatch.setattr(loop, "FETCH_TIMEOUT", 0)
    site.configure(worker={"stuck_after": "5s"})
    site.publish()
    site.send(scores(100))
    with site.running():
        site.wait_until_drained()
    assert f"stopped fetching {site.layout.repartition}[{faulty[1]}]" in caplog.text
    site.run_until_idle()
    assert not site.faults()


@pytest.mark.timeout(400)
def test_the_broker_is_down_for_a_minute(tmp_path):
    with Broker(version=RESTARTABLE_VERSION) as broker:
        site = Site(broker.servers, tmp_path)
        site.publish()
        site.listen()
        site.send(scores(10_000))
        with site.running() as worker:
            wait_until(worker.stats.read.total)
            broker.kill()
            back_at = time.monotonic() + OUTAGE_SECONDS
            wait_until(lambda: site.get("/healthz")[0] == 503 and time.monotonic() > back_at)
            broker.start()
            site.send(scores(100, TIME + 1))
            wait_until(lambda: site.get("/healthz")[0] == 200)
            site.wait_until_drained()
        site.run_until_idle()
        assert not site.faults()
        assert not site.dead_letters()


@pytest.mark.timeout(400)
def test_the_schema_registry_is_down_for_a_minute(site, schema_registry):
    site.configure(sources=[{"topic": site.source}], schema_registry={"url": schema_registry.url})
    site.publish()
    site.listen()
    client = SchemaRegistryClient({"url": schema_registry.url})
    write = AvroSerializer(client, (ROOT / "schemas/raw_score.avsc").read_text())
    site.events, context = scores(100), SerializationContext(site.source, "value")
    values = [write(event | {"target": None}, context) for event in site.events]
    with site.running():
        with schema_registry.outage():
            back_at = time.monotonic() + OUTAGE_SECONDS
            site.send_bytes(values)
            wait_until(lambda: "Schema Registry" in site.get("/healthz")[1])
            wait_until(lambda: time.monotonic() > back_at)
        site.wait_until_drained()
        wait_until(lambda: site.get("/healthz")[0] == 200)
    site.run_until_idle()
    assert not site.faults()
    assert not site.dead_letters()


def test_a_run_that_is_meant_to_end_names_an_absent_broker(site):
    site.configure(kafka={"bootstrap_servers": f"127.0.0.1:{free_ports(1)[0]}"})
    with site.process("run", "--until-idle") as process:
        assert process.wait(90) == 1
        assert process.stderr.read().startswith(b"Error: Cannot reach Kafka at 127.0.0.1")
