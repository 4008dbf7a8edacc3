"""librdkafka clients, configured from the settings, whose end cannot stop the program.

librdkafka can wait for good for its own threads, in whichever thread closes or drops a client.
"""

import atexit
import gc
import logging
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import confluent_kafka
import confluent_kafka.admin
from confluent_kafka import KafkaException

from stream_calib.broker.faults import finishes_within
from stream_calib.errors import UsageError
from stream_calib.settings import KafkaSettings, Settings, load_function

CLOSE_SECONDS = 5.0
_LEAVE_SECONDS = 10.0
_Client = TypeVar("_Client")

LIBRARY_LOG = logging.getLogger("librdkafka")
"""Silent unless the log level is `debug`: what matters also arrives as an error, with a remedy."""
LIBRARY_LOG.setLevel(logging.CRITICAL + 1)
LIBRARY_LOG.propagate = False
# A producer that has failed repeats its cause in this way when it is closed.
warnings.filterwarnings("ignore", "Producer abort_transaction failed", RuntimeWarning, __name__)

_FIXED = {
    "acks": "all",
    "allow.auto.create.topics": False,
    "auto.offset.reset": "error",
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "enable.idempotence": True,
    "group.protocol": "classic",
    "isolation.level": "read_committed",
    "partition.assignment.strategy": "cooperative-sticky",
    "partitioner": "murmur2_random",
}
_RESERVED = {
    *_FIXED,
    "delivery.report.only.error",
    "enable.partition.eof",
    "group.id",
    "group.instance.id",
    "logger",
    "transactional.id",
}
_ALIASES = {"request.required.acks": "acks", "auto.commit.enable": "enable.auto.commit"}
GROUP_DEFAULTS: dict[str, Any] = {
    "session.timeout.ms": 10_000,
    "heartbeat.interval.ms": 500,
    "max.poll.interval.ms": 60_000,
    "queued.min.messages": 50_000,
}
_STATIC_SESSION = 60_000
"""Time enough for a pod to stop and start again."""
SMALL_FETCHES = {"fetch.max.bytes": 64 * 1024}
"""For what others wrote. The limit counts compressed bytes, and the client expands a whole fetch
at once, so nothing else bounds its memory. Far from the brokers, users may raise it."""
SHORT_QUEUE = {"queued.max.messages.kbytes": 4096}
"""For records that are much work each. All partitions share the queue, and the first to start fills
it, so its length is how long the others wait."""
SHORT_ANSWERS = {"socket.timeout.ms": 10_000}
"""For a client that fetches no records. Until this timeout it puts all its questions to a broker
that has fallen silent, and so does not learn who has taken over."""
FETCH_TIMEOUT = 30_000
"""Time enough for a fetch on a slow link."""
_FETCHING = {"fetch.max.bytes": 2**20, "socket.timeout.ms": FETCH_TIMEOUT}
"""A larger record still arrives, by itself."""
_DEFAULTS = {
    "client.id": "stream-calib",
    "compression.type": "lz4",
    "fetch.queue.backoff.ms": 10,
    "fetch.wait.max.ms": 200,
    "queued.max.messages.kbytes": 16_384,
    "reconnect.backoff.max.ms": 2000,
    "retry.backoff.ms": 10,
    "socket.keepalive.enable": True,
    # Nothing else tells a client of new partitions, or that a silent leader has been replaced.
    "topic.metadata.refresh.interval.ms": 10_000,
    "metadata.max.age.ms": 900_000,
}


# Or clients in reference cycles would end with the interpreter, when no thread can be started.
atexit.register(gc.collect)


class _ClosedAside:
    """Closes in another thread, which is left behind if it takes too long."""

    _is_closing = False

    def __del__(self) -> None:
        if not sys.is_finalizing():
            # It may never have been built, or repeat the fatal error for which it is dropped.
            # And while the process ends, no thread can be started.
            with suppress(KafkaException, RuntimeError, SystemError):
                self._close_aside()

    def _close_aside(self) -> None:
        if not self._is_closing:
            self._is_closing = True
            finishes_within(CLOSE_SECONDS, self._destroy)

    def _destroy(self) -> None:
        raise NotImplementedError


class AdminClient(_ClosedAside, confluent_kafka.admin.AdminClient):
    def _destroy(self) -> None:
        self.__exit__(None, None, None)


class Producer(_ClosedAside, confluent_kafka.Producer):
    def _destroy(self) -> None:
        with suppress(KafkaException):
            self.purge()  # Or closing would deliver what has been given up.
        self.close()


class Consumer(_ClosedAside, confluent_kafka.Consumer):
    def close(self) -> None:
        self._close_aside()

    def _destroy(self) -> None:
        with suppress(KafkaException):
            self._leave_group()
        confluent_kafka.Consumer.close(self)

    def _leave_group(self) -> None:
        """Closing revokes a second time if a rebalance is waiting for a poll. That callback can
        wait for good, and holds the GIL meanwhile (librdkafka's issue 4884).
        """
        deadline = time.monotonic() + _LEAVE_SECONDS
        self.consume(1, 0)
        while self.memberid() and time.monotonic() < deadline:
            self.unsubscribe()  # In the middle of a rebalance, this may come to nothing.
            self.consume(1, 0.01)


class StaticConsumer(Consumer):
    """It keeps its place in the group, and ends when it is dropped.

    Unsubscribing would leave the group even for a static member, and closing without that can hang.
    """

    def _destroy(self) -> None:
        pass


def static_membership(settings: Settings) -> dict[str, Any]:
    """A named worker that keeps its state is a static member of the join's group.

    Never of the other: when a static member returns, Kafka hands it its old partitions and does not
    look at its topics. So a source that was added to the settings would not be read.
    """
    if settings.join.state_dir and (instance := settings.worker.instance):
        return {"group.instance.id": instance, "session.timeout.ms": _STATIC_SESSION}
    return {}


def client_config(kafka: KafkaSettings, **defaults: Any) -> dict[str, Any]:
    """Lay `[kafka.client]` over the defaults. What the guarantees rest on cannot be changed."""
    config = {"bootstrap.servers": kafka.bootstrap_servers, "logger": LIBRARY_LOG}
    if kafka.token_provider:
        provider = load_function("kafka.token_provider", kafka.token_provider)
        config |= {"sasl.mechanism": "OAUTHBEARER", "oauth_cb": provider}
    return config | _DEFAULTS | _FIXED | defaults | _chosen(kafka)


def new_admin(kafka: KafkaSettings, **defaults: Any) -> AdminClient:
    """It is a producer inside. With idempotence it would fail for a user who may write nowhere."""
    config = client_config(kafka, **SHORT_ANSWERS | defaults)
    return _build(AdminClient, config | {"enable.idempotence": False})


def new_producer(kafka: KafkaSettings, **defaults: Any) -> Producer:
    return _build(Producer, client_config(kafka, **defaults))


def new_consumer(kafka: KafkaSettings, group: str, **defaults: Any) -> Consumer:
    config = client_config(kafka, **{"group.id": group} | _FETCHING | defaults)
    # The client wants this to be below the size of a fetch, though it only limits what is produced.
    kind = StaticConsumer if "group.instance.id" in config else Consumer
    return _build(kind, config | {"message.max.bytes": 1000})


def new_reader(kafka: KafkaSettings, group: str, **defaults: Any) -> Consumer:
    """A consumer for `assign`, which reports each partition's end. It never joins its group."""
    reading = {"enable.partition.eof": True, "auto.offset.reset": "earliest"}
    return new_consumer(kafka, group, **reading | defaults)


def _chosen(kafka: KafkaSettings) -> dict[str, Any]:
    """A key that repeats one of our values is dropped, since some clients need another value."""
    chosen = {}
    for key, value in kafka.client.items():
        name = key.removeprefix("topic.")  # The client takes either spelling.
        name = _ALIASES.get(name, name)
        if name not in _RESERVED:
            chosen[key] = value
        elif name not in _FIXED or _spelling(name, value) != _spelling(name, _FIXED[name]):
            raise UsageError(
                f"kafka.client: {key!r} is set by stream-calib, whose guarantees rest on it. "
                "Remove it."
            )
    return chosen


def _spelling(name: str, value: object) -> str:
    text = str(value).lower()
    return "all" if (name, text) == ("acks", "-1") else text


def _build(kind: Callable[[dict[str, Any]], _Client], config: dict[str, Any]) -> _Client:
    try:
        return kind(config)
    except KafkaException as error:
        cause = error.args[0].str()
        key = "kafka.token_provider" if "token" in cause.lower() else "kafka.client"
        raise UsageError(f"{key}: {cause}") from None
    except (TypeError, ValueError) as error:  # A key that takes a Python object.
        raise UsageError(f"kafka.client: {error}") from None
