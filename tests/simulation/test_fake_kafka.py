"""One set of tests for the fake and the real broker, so that the fake cannot drift unseen."""

from random import Random
from uuid import uuid4

import pytest
from confluent_kafka import KafkaException

from stream_calib.broker.cluster import Cluster, TopicPartition, to_client
from stream_calib.broker.log_reader import read_partitions
from stream_calib.broker.topics import TopicSpec, ensure_topics
from stream_calib.settings import KafkaSettings
from stream_calib.worker.runtime.group_consumer import GroupConsumer
from tests.simulation.fake_kafka import FakeKafka
from tests.support.site import wait_until


@pytest.fixture
def tp():
    return TopicPartition(f"t{uuid4().hex}", 0)


@pytest.fixture(params=["fake", "real"])
def cluster(request, tp):
    if request.param == "fake":
        fake = FakeKafka(Random(0), None, full_queue_share=0)
        fake.create(TopicSpec(tp.topic, 1))
        return fake
    real = Cluster(KafkaSettings(bootstrap_servers=request.getfixturevalue("kafka").servers))
    ensure_topics(real, [TopicSpec(tp.topic, 1)])
    return real


def begin(cluster, tp, *values):
    producer = cluster.new_producer(**{"transactional.id": tp.topic})
    producer.init_transactions(30)
    producer.begin_transaction()
    for value in values:
        producer.produce(tp.topic, value)
    producer.flush(30)
    return producer


def join(cluster, tp):
    consumer = GroupConsumer(cluster, tp.topic, [tp.topic], lambda gone: None)
    wait_until(lambda: consumer.poll(10, 0.05) or consumer.newly_assigned)
    return consumer


def test_aborted_records_and_markers_take_offsets_and_the_position_passes_them(cluster, tp):
    begin(cluster, tp, b"a").commit_transaction(30)
    begin(cluster, tp, b"b", b"c").abort_transaction(30)
    consumer = join(cluster, tp)
    consumer.opened({tp: 0})
    consumer.resume([tp])
    seen = []

    def read():
        consumer.poll(10, 0.05)
        seen.extend(message.value() for message in consumer.buffered)
        consumer.advance(len(consumer.buffered), consumer.offsets_to_commit(len(consumer.buffered)))
        return consumer.committed[tp] == 5

    wait_until(read)
    assert seen == [b"a"]
    consumer.close()


def test_an_open_transaction_holds_the_stable_end_and_a_new_producer_fences_it(cluster, tp):
    old = begin(cluster, tp, b"a")
    assert (cluster.stable_ends([tp]), cluster.ends([tp])) == ({tp: 0}, {tp: 1})
    begin(cluster, tp, b"b").commit_transaction(30)
    with pytest.raises(KafkaException):
        old.commit_transaction(30)
    assert [m.value() for batch in read_partitions(cluster, [tp]) for m in batch] == [b"b"]


def test_a_past_member_is_fenced_but_offsets_with_no_member_are_taken(cluster, tp):
    past = join(cluster, tp)
    stale = past.group_metadata()
    past.close()
    present = join(cluster, tp)
    producer = begin(cluster, tp, b"a")
    with pytest.raises(KafkaException) as refusal:
        producer.send_offsets_to_transaction(to_client({tp: 1}), stale, 30)
    assert refusal.value.args[0].txn_requires_abort()
    producer.abort_transaction(30)

    outsider = cluster.new_consumer(tp.topic)
    producer = begin(cluster, tp, b"b")
    producer.send_offsets_to_transaction(to_client({tp: 2}), outsider.consumer_group_metadata(), 30)
    with pytest.raises(KafkaException):  # Offsets in an open transaction make a reader wait.
        outsider.committed(to_client({tp: 0}), 0.5)
    producer.commit_transaction(30)
    assert present.fetch_committed({tp}) == {tp: 2}
    present.close()
