"""One set of tests for the fake and the real broker, so that the fake cannot drift unseen."""

from random import Random
from uuid import uuid4

import pytest
from confluent_kafka import KafkaException

from stream_calib.broker.cluster import Cluster, Place, to_client
from stream_calib.broker.log_reader import read_places
from stream_calib.broker.topics import TopicSpec, ensure_topics
from stream_calib.settings import KafkaSettings
from stream_calib.worker.runtime.group_consumer import Intake
from tests.simulation.fake_kafka import FakeKafka
from tests.support.site import wait_until


@pytest.fixture
def place():
    return Place(f"t{uuid4().hex}", 0)


@pytest.fixture(params=["fake", "real"])
def cluster(request, place):
    if request.param == "fake":
        fake = FakeKafka(Random(0), None, full_queue_share=0)
        fake.create(TopicSpec(place.topic, 1))
        return fake
    real = Cluster(KafkaSettings(bootstrap_servers=request.getfixturevalue("kafka").servers))
    ensure_topics(real, [TopicSpec(place.topic, 1)])
    return real


def begin(cluster, place, *values):
    producer = cluster.new_producer(**{"transactional.id": place.topic})
    producer.init_transactions(30)
    producer.begin_transaction()
    for value in values:
        producer.produce(place.topic, value)
    producer.flush(30)
    return producer


def join(cluster, place):
    intake = Intake(cluster, place.topic, [place.topic], lambda gone: None)
    wait_until(lambda: intake.poll(10, 0.05) or intake.new)
    return intake


def test_aborted_records_and_markers_take_offsets_and_the_position_passes_them(cluster, place):
    begin(cluster, place, b"a").commit_transaction(30)
    begin(cluster, place, b"b", b"c").abort_transaction(30)
    intake = join(cluster, place)
    intake.opened({place: 0})
    intake.let_in([place])
    seen = []

    def read():
        intake.poll(10, 0.05)
        seen.extend(message.value() for message in intake.waiting)
        intake.advance(len(intake.waiting), intake.progress(len(intake.waiting)))
        return intake.committed[place] == 5

    wait_until(read)
    assert seen == [b"a"]
    intake.close()


def test_an_open_transaction_holds_the_stable_end_and_a_new_producer_fences_it(cluster, place):
    old = begin(cluster, place, b"a")
    assert (cluster.stable_ends([place]), cluster.ends([place])) == ({place: 0}, {place: 1})
    begin(cluster, place, b"b").commit_transaction(30)
    with pytest.raises(KafkaException):
        old.commit_transaction(30)
    assert [m.value() for batch in read_places(cluster, [place]) for m in batch] == [b"b"]


def test_a_past_member_is_fenced_but_offsets_with_no_member_are_taken(cluster, place):
    past = join(cluster, place)
    stale = past.membership()
    past.close()
    present = join(cluster, place)
    producer = begin(cluster, place, b"a")
    with pytest.raises(KafkaException) as refusal:
        producer.send_offsets_to_transaction(to_client({place: 1}), stale, 30)
    assert refusal.value.args[0].txn_requires_abort()
    producer.abort_transaction(30)

    outsider = cluster.new_consumer(place.topic)
    producer = begin(cluster, place, b"b")
    producer.send_offsets_to_transaction(
        to_client({place: 2}), outsider.consumer_group_metadata(), 30
    )
    with pytest.raises(KafkaException):  # Offsets in an open transaction make a reader wait.
        outsider.committed(to_client({place: 0}), 0.5)
    producer.commit_transaction(30)
    assert present.stored_offsets({place}) == {place: 2}
    present.close()
