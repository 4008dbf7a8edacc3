"""The shop's scores through the real worker: publish, send, run, and read back."""

from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

import numpy as np
from confluent_kafka import Producer

from stream_calib.broker.clients import LIBRARY_LOG
from stream_calib.broker.log_reader import read_topic
from stream_calib.broker.registry_store import open_registry
from stream_calib.columns import texts
from stream_calib.demo.shop import Shop
from stream_calib.events import Scores
from stream_calib.operations.sending import Sender
from stream_calib.registry.entries import Calibration, Segment
from stream_calib.settings import Settings
from stream_calib.times import wall_clock
from stream_calib.wire.outputs import EventReader

SEGMENT = "acme-shampoo"
TOP_SHARE = 0.1
_MODEL_VERSION = "1"


@contextmanager
def installation(bootstrap_servers: str | None) -> Iterator[Settings]:
    """Settings under a new name, for the given cluster, or for one that lives in this process."""
    name = f"demo-{uuid4().hex[:8]}"
    source = f"{name}.scores"
    common = {"name": name, "sources": [{"topic": source}], "join": {"partitions": 4}}
    if bootstrap_servers:
        yield Settings.model_validate(common | {"kafka": {"bootstrap_servers": bootstrap_servers}})
        return
    # librdkafka's mock cluster lasts as long as its client, and makes a topic once it is named.
    host = Producer({"test.mock.num.brokers": 1, "logger": LIBRARY_LOG})
    (broker,) = host.list_topics(source, timeout=10).brokers.values()
    with host, TemporaryDirectory() as folder:
        kafka = {"bootstrap_servers": f"{broker.host}:{broker.port}"}
        yield Settings.model_validate(common | {"kafka": kafka, "registry": {"location": folder}})


def publish(shop: Shop, settings: Settings) -> None:
    priors = [
        {
            "model": model.name,
            "model_version": _MODEL_VERSION,
            "method": "prior",
            "original_rate": model.original_rate,
            "sampled_rate": model.sampled_rate,
        }
        for model in shop.models
    ]
    inputs = [{"model": model.name, "target": model.target} for model in shop.models]
    segment = {"name": SEGMENT, "inputs": inputs, "top_share": TOP_SHARE, "emit": "all"}
    with open_registry(settings.registry_location, settings.kafka) as registry:
        registry.publish(map(Calibration.from_dict, priors), [Segment.from_dict(segment)])


def send(shop: Shop, settings: Settings) -> None:
    count = len(shop.customers)
    with Sender(settings) as sender:
        for model in shop.models:
            scores = Scores(
                origin=np.arange(count),
                customer_id=shop.customers,
                model=texts([model.name]).repeat(count),
                model_version=texts([_MODEL_VERSION]).repeat(count),
                target=texts([model.target]).repeat(count),
                score=model.scores,
                event_time=np.full(count, wall_clock()),
                class_count=np.zeros(count, dtype=np.int64),
            )
            sender.send(scores)


def emitted(kind: str, settings: Settings) -> Any:
    """Every record of the output `calibrated` or `segments`, as columns."""
    batches = read_topic(settings.kafka, settings.output_topic(kind) or "")
    messages = [message for batch in batches for message in batch]
    return EventReader(kind, settings.output.format).columns(messages)
