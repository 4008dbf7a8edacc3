"""What clients meet on three brokers. Tests share them where they can, since they start slowly."""

from contextlib import suppress
from random import Random

import pytest
from confluent_kafka import Producer

from stream_calib.broker.cluster import Cluster
from stream_calib.broker.log_reader import read_topic
from stream_calib.broker.topics import TopicSpec, ensure_topics
from stream_calib.errors import Unavailable
from stream_calib.settings import KafkaSettings
from stream_calib.topics.transactions import ProducerRecord, TransactionalProducer, Writes
from tests.support.kafka_cluster import KafkaCluster
from tests.support.site import wait_until


@pytest.fixture(scope="module")
def cluster_of_three():
    with KafkaCluster() as started:
        yield started


@pytest.fixture
def patient_brokers():
    """They go on taking a frozen broker for alive, and so may refuse one that restarts."""
    with KafkaCluster(properties={"broker.session.timeout.ms": 120_000}) as started:
        yield started


@pytest.fixture
def brokers(cluster_of_three):
    cluster_of_three.wait_until_in_sync()
    return cluster_of_three


def test_questions_follow_a_leader_that_has_moved(brokers):
    # Without the periodic refresh, so that only the answer to a failure can pass this.
    client = {"topic.metadata.refresh.interval.ms": 300_000}
    kafka = KafkaSettings(bootstrap_servers=brokers.servers, client=client)
    asker, purger, witness = Cluster(kafka), Cluster(kafka), Cluster(kafka)
    ensure_topics(asker, [TopicSpec("moved", 3)])
    empty = dict.fromkeys(asker.partitions("moved"), 0)
    assert asker.ends(empty) == purger.ends(empty) == empty

    brokers.move_leaders("moved")
    ensure_topics(witness, [TopicSpec("moved", 3)])  # Waits until the new leaders answer.

    assert asker.ends(empty) == empty
    wait_until(lambda: purger.purge(empty) == empty)  # Once the followers have found the leader.


def test_a_purge_does_not_wait_for_a_silent_replica_and_is_confirmed_once_it_is_back(
    patient_brokers,
):
    brokers = patient_brokers
    ensure_topics(KafkaSettings(bootstrap_servers=brokers.servers), [TopicSpec("purged", 1)])
    leader = brokers.leaders("purged")["purged", 0]
    cluster = Cluster(KafkaSettings(bootstrap_servers=brokers.brokers[leader].servers))
    producer = cluster.new_producer()
    producer.produce("purged", b"")
    assert producer.flush(60) == 0
    ends = cluster.ends(cluster.partitions("purged"))

    def purge():
        with suppress(Unavailable):  # The client may first ask the frozen broker.
            return [cluster.purge(ends)]

    with brokers.brokers[leader % 3 + 1].frozen():
        assert wait_until(purge, patience=50) == [{}]
        assert cluster.starts(ends) == ends
    wait_until(lambda: purge() == [ends])


def test_aborted_records_stay_hidden_on_a_replica_that_has_caught_up_with_them(brokers):
    """The exclusive producer keeps its id, and so shows that the brokers have the fault."""
    random = Random(0)

    def records(key, count):
        return [ProducerRecord("caught-up", random.randbytes(1000), key) for _ in range(count)]

    kafka = KafkaSettings(bootstrap_servers=brokers.servers)
    ensure_topics(kafka, [TopicSpec("caught-up", 1)])
    TransactionalProducer(Cluster(kafka), "first", 10_000, print)  # Makes the coordinators.
    brokers.wait_until_in_sync()
    (partition,) = brokers.partitions(["caught-up"]).values()
    next_leader = partition.replicas[(partition.replicas.index(partition.leader) + 1) % 3]
    follower = brokers.brokers[next_leader]
    follower.stop()
    for name, is_exclusive in (("same id", True), ("new ids", False)):
        producer = TransactionalProducer(Cluster(kafka), name, 10_000, print, 60, is_exclusive)
        producer.abort(records(name.encode(), 1))
        if is_exclusive:
            producer = TransactionalProducer(Cluster(kafka), name, 10_000, print, 60, True)
        producer.abort(records(name.encode(), 200))
    other = TransactionalProducer(Cluster(kafka), "other", 10_000, print, 60)
    other.commit(Writes(records(b"committed", 1)))
    follower.start()
    brokers.move_leaders("caught-up")
    ensure_topics(kafka, [TopicSpec("caught-up", 1)])  # Waits until the new leader answers.
    keys = {each.key() for batch in read_topic(kafka, "caught-up") for each in batch}
    assert keys == {b"same id", b"committed"}


def test_each_fault_of_the_soak_changes_the_leaders_and_the_cluster_still_takes_writes(brokers):
    ensure_topics(KafkaSettings(bootstrap_servers=brokers.servers), [TopicSpec("t", 3)])
    errors = []

    def write_without(node):
        wait_until(lambda: node not in brokers.leaders("t").values())
        config = {"bootstrap.servers": brokers.brokers[node % 3 + 1].servers, "log_level": 0}
        producer = Producer(config, on_delivery=lambda error, _: errors.append(error))
        for partition in range(3):
            producer.produce("t", b"", partition=partition)
        assert producer.flush(90) == 0

    before = brokers.leaders("t")
    brokers.move_leaders("t")
    after = brokers.leaders("t")
    assert all(after[key] in brokers.brokers.keys() - {before[key]} for key in before)

    node = after["t", 0]
    brokers.brokers[node].kill()
    write_without(node)
    brokers.brokers[node].start()
    brokers.wait_until_in_sync()

    node = brokers.leaders("t")["t", 0]
    with brokers.brokers[node].frozen():
        write_without(node)
    brokers.wait_until_in_sync()
    assert errors == [None] * 6
