"""What only the Kafka store has. Its contract is in tests/registry/test_stores.py."""

import random
import socket
from uuid import uuid4

import pytest

from stream_calib.broker import registry_store
from stream_calib.broker.cluster import Cluster
from stream_calib.broker.registry_store import KafkaStore, open_registry
from stream_calib.broker.topics import TopicSpec, ensure_topics
from stream_calib.calibration import Prior
from stream_calib.errors import StreamCalibError, Unavailable
from stream_calib.registry.entries import Calibration
from stream_calib.settings import KafkaSettings
from tests.support.entries import prior


@pytest.fixture
def settings(kafka):
    return KafkaSettings(bootstrap_servers=kafka.servers)


@pytest.fixture
def topic():
    return f"registry-{uuid4().hex}"


def priors(count):
    draw = random.Random(1).uniform
    return [
        Calibration("loyalty", "3", Prior(draw(0.001, 0.2), draw(0.4, 0.6)), f"brand-{number}")
        for number in range(count)
    ]


def test_only_a_publish_makes_the_topic_and_it_is_kept_for_ever(settings, topic):
    cluster, registry = Cluster(settings), open_registry(f"kafka://{topic}", settings)
    registry.publish([prior("a")], dry_run=True)
    assert cluster.partitions(topic) == []
    registry.publish([prior("a")])
    assert len(cluster.partitions(topic)) == 1
    assert cluster.topic_config(topic)["retention.ms"] == "-1"


def test_a_topic_that_would_forget_is_refused(settings, topic):
    ensure_topics(settings, [TopicSpec(topic, 1, {"retention.ms": "86400000"})])
    with pytest.raises(StreamCalibError, match=r"retention.ms=86400000.*Set it to -1"):
        open_registry(f"kafka://{topic}", settings).publish([prior("a")])


def test_a_hundred_thousand_entries_fit(settings, topic):
    published = open_registry(f"kafka://{topic}", settings).publish(priors(100_000)).after
    assert open_registry(f"kafka://{topic}", settings).history()[1].digest == published.digest


def test_a_topic_with_small_messages_names_its_setting(settings, topic):
    config = {"retention.ms": "-1", "max.message.bytes": "2000"}
    ensure_topics(settings, [TopicSpec(topic, 1, config)])
    with pytest.raises(StreamCalibError, match=r"Raise max.message.bytes of topic"):
        open_registry(f"kafka://{topic}", settings).publish(priors(500))


def test_versions_that_left_the_cache_are_read_again(settings, topic, monkeypatch):
    monkeypatch.setattr(registry_store, "_CACHE_BYTES", 0)
    registry = open_registry(f"kafka://{topic}", settings)
    versions = [registry.publish([prior(name)]).after for name in "ab"]
    assert [registry.get(2), registry.get(1)] == versions[::-1]


def test_a_broker_out_of_reach_is_not_an_empty_registry(monkeypatch):
    monkeypatch.setattr(registry_store, "TIMEOUT_SECONDS", 0.2)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        kafka = KafkaSettings(bootstrap_servers=f"127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(Unavailable, match="Cannot reach Kafka"):
            KafkaStore(kafka, "registry").newest()
