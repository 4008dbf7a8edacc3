"""Tries the steps at which a starting worker can be refused. Each raises what the worker would."""

import errno
import socket
import time
from contextlib import closing

from confluent_kafka import KafkaError

from stream_calib.broker.clients import GROUP_DEFAULTS
from stream_calib.broker.cluster import Cluster
from stream_calib.broker.faults import refusal
from stream_calib.errors import Unavailable, UsageError
from stream_calib.topics.layout import MAX_RECORD_BYTES, TopicLayout
from stream_calib.topics.transactions import TransactionalProducer

_PATIENCE_SECONDS = 30


def try_clients(cluster: Cluster, layout: TopicLayout) -> None:
    """Under a group and a transactional id of their own, so that no worker is disturbed."""
    name, deadline = layout.group("check"), time.monotonic() + _PATIENCE_SECONDS

    def give_up_in_time(cause: str) -> None:
        if time.monotonic() > deadline:
            raise Unavailable(cause)

    TransactionalProducer(cluster, name, MAX_RECORD_BYTES, give_up_in_time)
    errors: list[KafkaError | None] = []
    with closing(cluster.new_consumer(name, error_cb=errors.append, **GROUP_DEFAULTS)) as consumer:
        topics = [topic for topic in layout.inputs if cluster.partitions(topic)]
        # Only joining shows whether the brokers allow this timeout, and joining takes seconds.
        if not (topics and "session.timeout.ms" in cluster.kafka.client):
            return
        joined: list[bool] = []
        consumer.subscribe(topics, on_assign=lambda *_: joined.append(True))
        while not joined:
            errors += [message.error() for message in consumer.consume(1, 0.1)]
            for error in filter(None, errors):
                if refused := refusal(error, f"read as group {name}"):
                    raise refused
            give_up_in_time(f"Kafka did not let a consumer join group {name} in time.")


def is_free(listen: str) -> bool:
    """An address that is merely in use may be that of a running worker."""
    host, _, port = listen.rpartition(":")
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host.strip("[]"), int(port)))
    except (OSError, OverflowError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            return False
        raise UsageError(f"http.listen: cannot listen on {listen}: {error}.") from None
    return True
