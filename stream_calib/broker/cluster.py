"""One Kafka cluster: its clients, and the questions that the job asks of its admin interface.

The admin client's calls to a group's coordinator can crash the process when that has moved, or is
slow to appear (librdkafka's issues 5040 and 4605). So offsets are read and set through a consumer,
and a group's state is found by listing all groups.
"""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from confluent_kafka import (
    Consumer,
    IsolationLevel,
    KafkaError,
    KafkaException,
    Message,
    Producer,
    TopicCollection,
)
from confluent_kafka import TopicPartition as ClientPartition
from confluent_kafka.admin import ConfigResource, ConfigSource, OffsetSpec  # type: ignore[attr-defined]

from stream_calib.broker import clients
from stream_calib.broker.faults import TIMEOUT_SECONDS, explained, refusal
from stream_calib.errors import Unavailable
from stream_calib.settings import KafkaSettings

_Result = TypeVar("_Result")
_EARLIEST, _LATEST = OffsetSpec.earliest(), OffsetSpec.latest()  # type: ignore[no-untyped-call]


class TopicPartition(NamedTuple):
    topic: str
    partition: int

    @classmethod
    def of(cls, message: Message) -> "TopicPartition":
        return cls(message.topic() or "", message.partition() or 0)

    def __str__(self) -> str:
        return f"{self.topic}[{self.partition}]"


Offsets = dict[TopicPartition, int]


def to_client(offsets: Mapping[TopicPartition, int], metadata: str = "") -> list[ClientPartition]:
    return [ClientPartition(*tp, offset, metadata) for tp, offset in offsets.items()]


def from_client(given: Iterable[ClientPartition]) -> Offsets:
    """Keep the real offsets: the client spells "none" as a negative one."""
    return {TopicPartition(at.topic, at.partition): at.offset for at in given if at.offset >= 0}


def committed_offsets(
    consumer: Consumer, group: str, partitions: Iterable[tuple[str, int]]
) -> list[ClientPartition]:
    """A `read_committed` consumer waits for any transaction that holds one of them to end."""
    doing = f"read the offsets of group {group}"
    asked = [ClientPartition(*tp) for tp in partitions]
    try:
        found = consumer.committed(asked, TIMEOUT_SECONDS) if asked else []
    except KafkaException as failure:
        raise explained(failure.args[0], doing) from None
    for each in found:
        if each.error:
            raise explained(each.error, doing)
    return found


class NonMember:
    """A consumer that has the group's id, and never joins it."""

    def __init__(self, consumer: Consumer, group: str) -> None:
        self._consumer, self._group = consumer, group

    def committed(self, partitions: Iterable[tuple[str, int]]) -> list[ClientPartition]:
        with self._naming_refusals():
            return committed_offsets(self._consumer, self._group, partitions)

    @contextmanager
    def _naming_refusals(self) -> Iterator[None]:
        """Without the right to the group, a call times out, and only a poll says why."""
        self._consumer.poll(0)
        try:
            yield
        except Unavailable as fault:
            error = event.error() if (event := self._consumer.poll(0)) is not None else None
            raise (error and refusal(error, f"use group {self._group}")) or fault from None


class Cluster:
    """Each question raises Unavailable where waiting may help, and StreamCalibError where not."""

    def __init__(self, kafka: KafkaSettings, name: str = "stream-calib") -> None:
        self.kafka = kafka
        self._name = name
        self._non_members: dict[str, NonMember] = {}
        self._errors: dict[int, KafkaError] = {}
        errors = self._errors
        self.admin = clients.new_admin(kafka, error_cb=lambda e: errors.update({e.code(): e}))

    def new_consumer(self, group: str, **defaults: Any) -> Consumer:
        return clients.new_consumer(self.kafka, group, **defaults)

    def new_producer(self, **defaults: Any) -> Producer:
        return clients.new_producer(self.kafka, **defaults)

    def new_reader(self, **defaults: Any) -> Consumer:
        return clients.new_reader(self.kafka, f"{self._name}.reader", **defaults)

    def connect(
        self, timeout_seconds: float = 10.0, topic: str | None = None, fail_fast: bool = False
    ) -> None:
        """Return once a broker answers; refused credentials end the wait at once.

        With `fail_fast` it waits for slow brokers, but not for brokers that are all down.
        Name any `topic` that will be used, or the broker lists all, of which it may have thousands.
        """
        began = time.monotonic()
        deadline = began + timeout_seconds
        self._errors.clear()
        while True:
            try:
                # Longer each time, since a busy cluster may need over a second.
                now = time.monotonic()
                patience = max(1, min(2 * (now - began), deadline - now))
                self.admin.list_topics(topic, timeout=patience)
                return
            except KafkaException as failure:
                self.admin.poll(0)
                for error in list(self._errors.values()):
                    if refused := refusal(error, "connect"):
                        raise refused from None
                are_down = KafkaError._ALL_BROKERS_DOWN in self._errors
                if time.monotonic() > deadline or (fail_fast and are_down):
                    cause = self._errors.get(KafkaError._TRANSPORT, failure.args[0])
                    raise Unavailable(
                        f"Cannot reach Kafka at {self.kafka.bootstrap_servers}: {cause.str()}. "
                        "Check kafka.bootstrap_servers, and that the broker is up."
                    ) from None

    def partitions(self, topic: str) -> list[TopicPartition]:
        """The topic's partitions; none if it does not exist."""
        return [TopicPartition(topic, partition) for partition in sorted(self._describe(topic))]

    def replicas(self, topic: str) -> int:
        return min(len(each.replicas) for each in self._describe(topic).values())

    def topic_ids(self, topics: Collection[str]) -> dict[str, str]:
        """Of those that exist. A topic that is deleted and made again gets another."""
        return self._ask_leaders(topics, partial(self._describe_ids, topics)) if topics else {}

    def topic_config(self, topic: str, own_only: bool = False) -> dict[str, str]:
        (answer,) = self.admin.describe_configs(
            [ConfigResource("topic", topic)], request_timeout=TIMEOUT_SECONDS
        ).values()
        entries = self.wait(answer, f"describe the settings of topic {topic}")
        own = ConfigSource.DYNAMIC_TOPIC_CONFIG.value
        return {name: e.value for name, e in entries.items() if e.source == own or not own_only}

    def starts(self, partitions: Collection[TopicPartition]) -> Offsets:
        return self._offsets(partitions, _EARLIEST, IsolationLevel.READ_UNCOMMITTED)

    def ends_before(self, partitions: Collection[TopicPartition], at: int) -> Offsets:
        """Of the records whose timestamps are earlier than `at`."""
        if not (asked := to_client(dict.fromkeys(partitions, at))):
            return {}
        with closing(self.new_reader()) as reader:
            try:
                found = reader.offsets_for_times(asked, TIMEOUT_SECONDS)
            except KafkaException as failure:
                raise explained(failure.args[0], "look up offsets by their times") from None
        return self.ends(partitions) | from_client(found)

    def ends(self, partitions: Collection[TopicPartition]) -> Offsets:
        """High watermarks: past everything committed, even behind an open transaction."""
        return self._offsets(partitions, _LATEST, IsolationLevel.READ_UNCOMMITTED)

    def stable_ends(self, partitions: Collection[TopicPartition]) -> Offsets:
        return self._offsets(partitions, _LATEST, IsolationLevel.READ_COMMITTED)

    def group_offsets(self, group: str, partitions: Collection[TopicPartition]) -> Offsets:
        return from_client(self._non_member(group).committed(partitions))

    def offset_metadata(self, group: str, topics: Iterable[str]) -> set[str]:
        """The texts that were committed with the group's offsets."""
        partitions = [tp for topic in topics for tp in self.partitions(topic)]
        return {each.metadata or "" for each in self._non_member(group).committed(partitions)}

    def has_members(self, group: str) -> bool:
        """Listing asks every broker, and so does not depend on finding the group's coordinator."""
        asked = self.admin.list_consumer_groups(request_timeout=TIMEOUT_SECONDS)
        listed = self.wait(asked, "list the consumer groups")
        states = {each.group_id: each.state.name for each in listed.valid}
        state = states.get(group, "UNKNOWN" if listed.errors else "DEAD")
        if state == "UNKNOWN":
            raise Unavailable(f"The brokers do not say whether group {group} has members.")
        return state not in ("EMPTY", "DEAD")

    def is_drained(self, group: str, partitions: Collection[TopicPartition]) -> bool:
        ends = self.ends(partitions)
        offsets = self.group_offsets(group, partitions)
        return all(offsets.get(tp, -1) >= end for tp, end in ends.items())

    def purge(self, before: Offsets) -> Offsets:
        """Have the leaders delete the records, and return where all replicas have followed.

        It does not wait for them: meanwhile the broker would answer nothing else on this
        connection, and a replica that has just died is waited for until the timeout.
        """
        return self._ask_leaders({tp.topic for tp in before}, partial(self._delete_records, before))

    def wait(self, answer: Future[_Result], doing: str) -> _Result:
        try:
            return answer.result(2 * TIMEOUT_SECONDS)
        except KafkaException as failure:
            raise explained(failure.args[0], doing) from None
        except TimeoutError:
            raise Unavailable(f"Kafka could not {doing}: no answer in time.") from None

    def _non_member(self, group: str) -> NonMember:
        if group not in self._non_members:
            unwaiting = {"isolation.level": "read_uncommitted"} | clients.SHORT_ANSWERS
            self._non_members[group] = NonMember(self.new_consumer(group, **unwaiting), group)
        return self._non_members[group]

    def _describe(self, topic: str) -> dict[int, Any]:
        self.admin.poll(0)
        try:
            found = self.admin.list_topics(topic, timeout=TIMEOUT_SECONDS).topics[topic]
        except KafkaException as failure:
            raise explained(failure.args[0], f"describe topic {topic}") from None
        if found.error and found.error.code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
            raise explained(found.error, f"describe topic {topic}")
        return dict(found.partitions)

    def _ask_leaders(self, topics: Iterable[str], ask: Callable[[], _Result]) -> _Result:
        """The admin client keeps a partition's old leader, whatever that broker answers."""
        with suppress(Unavailable):
            return ask()
        for topic in topics:
            self.partitions(topic)  # This refreshes the client's metadata.
        return ask()

    def _describe_ids(self, topics: Collection[str]) -> dict[str, str]:
        asked, ids = TopicCollection(list(topics)), {}
        answers = self.admin.describe_topics(asked, request_timeout=TIMEOUT_SECONDS)
        for topic, answer in answers.items():
            doing = f"describe topic {topic}"
            if found := self._wait_unless(KafkaError.UNKNOWN_TOPIC_OR_PART, answer, doing):
                ids[topic] = str(found.topic_id)
        return ids

    def _delete_records(self, before: Offsets) -> Offsets:
        answers = self.admin.delete_records(
            to_client(before), request_timeout=TIMEOUT_SECONDS, operation_timeout=0
        )
        return from_client(
            at
            for at, answer in answers.items()
            if self._wait_unless(
                KafkaError.REQUEST_TIMED_OUT, answer, f"delete records of topic {at.topic}"
            )
        )

    def _wait_unless(self, code: int, answer: Future[_Result], doing: str) -> _Result | None:
        """None where the broker answers with that error."""
        try:
            return self.wait(answer, doing)
        except Unavailable:
            failure = answer.exception() if answer.done() else None
            if failure and failure.args[0].code() == code:
                return None
            raise

    def _offsets(
        self, partitions: Collection[TopicPartition], spec: Any, isolation: IsolationLevel
    ) -> Offsets:
        ask = partial(self._list_offsets, partitions, spec, isolation)
        return self._ask_leaders({tp.topic for tp in partitions}, ask) if partitions else {}

    def _list_offsets(
        self, partitions: Collection[TopicPartition], spec: Any, isolation: IsolationLevel
    ) -> Offsets:
        answers = self.admin.list_offsets(
            {ClientPartition(*tp): spec for tp in partitions},
            isolation_level=isolation,
            request_timeout=TIMEOUT_SECONDS,
        )
        offsets: Offsets = {}
        for at, answer in answers.items():
            doing = f"find the ends of {at.topic}"
            offsets[TopicPartition(at.topic, at.partition)] = end = self.wait(answer, doing).offset
            if end < 0:  # The client's answer when a connection breaks in mid-request.
                raise Unavailable(f"Kafka could not {doing}.")
        return offsets
