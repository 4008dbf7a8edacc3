import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from uuid import uuid4

import pytest
from confluent_kafka import ConsumerGroupState, KafkaException

from stream_calib.broker import clients
from stream_calib.broker.cluster import Cluster
from stream_calib.broker.topics import TopicSpec, ensure_topics
from stream_calib.settings import KafkaSettings
from tests.support.site import scores, wait_until

NEW = {
    clients.AdminClient: clients.new_admin,
    clients.Producer: clients.new_producer,
    clients.Consumer: lambda kafka: clients.new_consumer(kafka, "unused"),
}


@pytest.mark.parametrize("kind", NEW, ids=lambda kind: kind.__name__)
def test_a_client_that_hangs_in_closing_does_not_hold_up_who_drops_it(kafka, monkeypatch, kind):
    destroy, may_close, closed = kind._destroy, Event(), Event()
    client = NEW[kind](KafkaSettings(bootstrap_servers=kafka.servers))
    own = id(client)

    def hang(self):
        if id(self) != own:
            return destroy(self)
        may_close.wait(60)
        destroy(self)
        with pytest.raises(RuntimeError, match="closed"):
            self.list_topics(timeout=1)
        return closed.set()

    monkeypatch.setattr(kind, "_destroy", hang)
    monkeypatch.setattr(clients, "CLOSE_SECONDS", 0.01)
    del client
    assert not closed.is_set()
    may_close.set()
    assert closed.wait(60)


TELLS_WHEN_CLIENTS_END = """
import os, sys
from stream_calib.broker.clients import _ClosedAside
from stream_calib.cli import main

def tell(self, end=_ClosedAside.__del__, write=os.write, is_late=sys.is_finalizing):
    write(1, b"late " if is_late() else b"early ")
    end(self)

_ClosedAside.__del__ = tell
main()
"""


def test_a_worker_leaves_no_client_to_the_end_of_the_interpreter(site):
    """No thread can start there, so a client that hung would keep the process for good."""
    site.publish()
    site.send(scores(5))
    command = [sys.executable, "-c", TELLS_WHEN_CLIENTS_END, "run", "--until-idle"]
    told = subprocess.check_output([*command, "--config", site.config], text=True)
    assert set(told.split()) == {"early"}


def test_a_dropped_producer_delivers_nothing_more(kafka):
    cluster, topic = Cluster(KafkaSettings(bootstrap_servers=kafka.servers)), uuid4().hex
    ensure_topics(cluster, [TopicSpec(topic, 1)])
    reports = []
    producer = cluster.new_producer(**{"linger.ms": 60_000})
    producer.produce(topic, b"", on_delivery=lambda error, _: reports.append(error.name()))
    del producer
    assert wait_until(lambda: reports) == ["_PURGE_QUEUE"]
    assert list(cluster.ends(cluster.partitions(topic)).values()) == [0]


def close_with_assignments_waiting(servers):
    cluster, topic = Cluster(KafkaSettings(bootstrap_servers=servers)), uuid4().hex
    ensure_topics(cluster, [TopicSpec(topic, 2)])

    def join_and_close(number):
        group = f"{topic}.{number}"

        def state():
            answer = cluster.admin.describe_consumer_groups([group])[group]
            return None if answer.exception() else answer.result().state

        consumer, held = cluster.new_consumer(group), []
        consumer.subscribe([topic], on_revoke=lambda own, _: held.append(len(own.assignment())))
        wait_until(lambda: state() == ConsumerGroupState.STABLE)
        consumer.close()
        wait_until(lambda: state() == ConsumerGroupState.EMPTY, patience=30)
        return held

    with ThreadPoolExecutor(20) as pool:
        # The revocation that can freeze is one of partitions that are no longer held.
        held = [count for each in pool.map(join_and_close, range(100)) for count in each]
    assert set(held) == {2}


def test_a_consumer_with_an_unpolled_assignment_leaves_its_group_and_freezes_nothing(kafka):
    """In a process of its own, since the client's fault stops every thread."""
    spawning = multiprocessing.get_context("spawn")
    process = spawning.Process(target=close_with_assignments_waiting, args=[kafka.servers])
    process.start()
    process.join(120)
    process.kill()
    assert process.exitcode == 0


def test_a_fenced_producer_is_dropped_without_a_complaint(kafka, recwarn):
    cluster, topic = Cluster(KafkaSettings(bootstrap_servers=kafka.servers)), uuid4().hex
    ensure_topics(cluster, [TopicSpec(topic, 1)])
    fenced, successor = (cluster.new_producer(**{"transactional.id": topic}) for _ in range(2))
    fenced.init_transactions(60)
    fenced.begin_transaction()
    fenced.produce(topic, b"")
    fenced.flush(60)
    successor.init_transactions(60)
    with pytest.raises(KafkaException, match="FENCED"):
        fenced.commit_transaction(60)
    fenced.__del__()
    assert not recwarn.list
    with pytest.raises(RuntimeError, match="closed"):
        fenced.list_topics(timeout=1)
