import gc
import weakref
from itertools import count

import numpy as np
import pytest
from confluent_kafka import murmur2
from confluent_kafka.admin import NewPartitions

from stream_calib.broker import batch_produce
from stream_calib.broker.cluster import Cluster, TopicPartition
from stream_calib.broker.log_reader import read_partitions
from stream_calib.broker.topics import MAX_RECORD_BYTES, TopicSpec, ensure_topics
from stream_calib.columns import ByteStrings, texts
from stream_calib.errors import StreamCalibError
from stream_calib.settings import KafkaSettings
from stream_calib.topics.transactions import (
    ClientsFailed,
    KeyedRecords,
    ProducerRecord,
    TransactionalProducer,
    Writes,
)
from tests.support.site import wait_until


def exclusive(site):
    return TransactionalProducer(site.cluster, site.name, 100_000, print, is_exclusive=True)


def test_being_fenced_while_records_are_in_flight_asks_for_new_clients(site):
    """With many partitions, the client has more to log after it has reported the fatal error."""
    ensure_topics(site.cluster, [TopicSpec(site.name, 8)])
    batch = [ProducerRecord(site.name, b"made up", partition=number) for number in range(8)]
    offsets, consumer = {TopicPartition(site.source, 0): 0}, site.cluster.new_consumer(site.name)

    def records(producer):
        yield from batch
        producer._producer.flush(30)
        exclusive(site)
        yield from batch

    for _ in range(3):
        producer = exclusive(site)
        with pytest.raises(ClientsFailed, match="fenced"):
            producer.commit(Writes(records(producer)), offsets, consumer.consumer_group_metadata())


def test_an_exclusive_producer_does_not_take_its_name_back(site):
    records = [ProducerRecord(site.source, b"made up")]
    earlier = exclusive(site)
    earlier.abort(records)
    later = exclusive(site)
    with pytest.raises(ClientsFailed):
        earlier.commit(Writes(records))
    later.commit(Writes(records))


@pytest.mark.parametrize("is_in_flight", [False, True])
def test_a_failed_transaction_leaves_neither_its_batch_nor_its_client_behind(site, is_in_flight):
    def records():
        yield ProducerRecord(site.source, b"made up")
        producer._producer.flush(30)
        exclusive(site)
        if is_in_flight:
            yield ProducerRecord(site.source, b"made up")

    producer, writes = exclusive(site), Writes(records())
    with pytest.raises(ClientsFailed, match="fenced"):
        producer.commit(writes)
    left = [weakref.ref(writes), weakref.ref(producer._producer)]
    producer = writes = None
    gc.collect()
    assert [each() for each in left] == [None, None]


def producer_of(site, **client):
    ensure_topics(site.cluster, [TopicSpec(site.name, 3)])
    settings = KafkaSettings(bootstrap_servers=site.cluster.kafka.bootstrap_servers, client=client)
    return TransactionalProducer(Cluster(settings), site.name, 100_000, print)


def keyed(site, pairs, pauses=()):
    keys, values = zip(*pairs, strict=True)
    given = ByteStrings.of(texts(value for value in values if value is not None))
    column = given.spread(np.array([value is not None for value in values]))
    return Writes(keyed=[KeyedRecords(site.name, column, ByteStrings.of(texts(keys)), pauses)])


def committed(site):
    polls = read_partitions(site.cluster, site.cluster.partitions(site.name))
    messages = sorted((each for poll in polls for each in poll), key=lambda e: e.partition())
    return [(each.partition(), each.key(), each.value()) for each in messages]


@pytest.mark.parametrize("way", ["in batches", "past a full queue", "with no handle"])
def test_keyed_records_arrive_once_and_in_order_where_their_keys_belong(site, monkeypatch, way):
    monkeypatch.setattr(batch_produce, "_AT_ONCE", 64)
    if way == "with no handle":
        monkeypatch.setattr(batch_produce, "_proved_handle", lambda *_: None)
    room = 100 if way == "past a full queue" else 1000
    producer = producer_of(site, **{"queue.buffering.max.messages": room})
    one_by_one, produce = [], producer._producer.produce
    producer._producer.produce = lambda *a, **k: (produce(*a, **k), one_by_one.append(a))
    pairs = [(f"é{n % 37}", {0: None, 1: ""}.get(n % 9, f"value {n}")) for n in range(300)]
    producer.commit(keyed(site, pairs, (70, 200) if way == "in batches" else ()))
    sent = [(key.encode(), value if value is None else value.encode()) for key, value in pairs]
    placed = [(murmur2(key, 3), key, value) for key, value in sent]
    assert committed(site) == sorted(placed, key=lambda each: each[0])
    assert len(one_by_one) == {"in batches": 0, "past a full queue": 200}.get(way, 300)


@pytest.mark.parametrize("place", [1, 2])
def test_a_keyed_record_that_is_too_large_takes_its_transaction_with_it(site, place):
    producer, pairs = producer_of(site), [("a", "small"), ("b", "small")]
    pairs.insert(place, ("c", "x" * MAX_RECORD_BYTES))
    with pytest.raises(StreamCalibError, match="too large"):
        producer.commit(keyed(site, pairs))
    producer.commit(keyed(site, [("d", "later")]))
    assert [key for _, key, _ in committed(site)] == [b"d"]


def test_keyed_records_follow_a_topic_that_gains_partitions(site):
    producer = producer_of(site, **{"topic.metadata.refresh.interval.ms": 100})
    key = next(key for key in map(str, count()) if murmur2(key.encode(), 4) == 3)
    producer.commit(keyed(site, [(key, "before")]))
    site.cluster.admin.create_partitions([NewPartitions(site.name, 4)])[site.name].result()

    def has_followed():
        producer.commit(keyed(site, [(key, "after")]))
        return (3, key.encode(), b"after") in committed(site)

    wait_until(has_followed)


@pytest.mark.parametrize("field", ["no address", "another object", "another's handle"])
def test_a_wrong_handle_is_not_proved(kafka, monkeypatch, field):
    cluster, library = (
        Cluster(KafkaSettings(bootstrap_servers=kafka.servers)),
        batch_produce._library(),
    )
    producer, other = cluster.new_producer(), cluster.new_producer()
    others = batch_produce._proved_handle(library, other)
    assert others
    wrong = {"no address": 8, "another object": id(library), "another's handle": others}[field]
    monkeypatch.setattr(batch_produce, "_first_field", lambda _: wrong)
    assert batch_produce._proved_handle(library, producer) is None
