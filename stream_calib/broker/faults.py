"""The client's faults: those that waiting can mend, those that it cannot, and bounded waits.

The client never frees an error that it raises. That error holds the exception being handled, with
every frame, batch and client of its traceback. So keep calls to the client out of `except` blocks.
"""

import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from threading import Thread
from typing import TypeVar

from confluent_kafka import KafkaError, KafkaException

from stream_calib.errors import StreamCalibError, Unavailable

_Result = TypeVar("_Result")
TIMEOUT_SECONDS = 5.0
_PATIENCE_SECONDS = 30
_MISSING_RIGHT = {
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
}


def release_frames(failure: BaseException | None) -> None:
    """The client also never frees an exception that one of its callbacks raised."""
    while failure is not None:
        failure = failure.with_traceback(None).__context__


def error_of(failure: KafkaException) -> KafkaError:
    release_frames(failure)
    error: KafkaError = failure.args[0]
    return error


def refusal(error: KafkaError, doing: str) -> StreamCalibError | None:
    """The error to stop with, where Kafka has refused our credentials, rights or settings."""
    if error.code() in _MISSING_RIGHT:
        return StreamCalibError(
            f"Kafka denied the right to {doing}: {error.str()} ({error.name()}). "
            "Grant the rights that `stream-calib topics plan` lists."
        )
    if error.code() == KafkaError.INVALID_SESSION_TIMEOUT:
        return StreamCalibError(
            "The brokers do not allow this session.timeout.ms. In [kafka.client], set one between "
            "their group.min.session.timeout.ms and group.max.session.timeout.ms."
        )
    # A broker that goes down in mid-handshake is reported under these codes too.
    if any(word in error.str().lower() for word in ("transport", "disconnect", "reset by peer")):
        return None
    if error.code() in (KafkaError._AUTHENTICATION, KafkaError.SASL_AUTHENTICATION_FAILED):
        return StreamCalibError(
            f"Kafka refused the credentials: {error.str()}. "
            "Check the sasl.* keys of [kafka.client], or kafka.token_provider."
        )
    if error.code() == KafkaError._SSL:
        return StreamCalibError(
            f"The TLS handshake with Kafka failed: {error.str()}. "
            "Check security.protocol and the ssl.* keys of [kafka.client]."
        )
    return None


def explained(error: KafkaError, doing: str) -> StreamCalibError:
    return refusal(error, doing) or Unavailable(f"Kafka could not {doing}: {error.str()}.")


def patiently(ask: Callable[[], _Result]) -> _Result:
    """Ask again while Kafka is unavailable, as it is until a new coordinator has loaded."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return ask()
        except Unavailable:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


def finishes_within(
    seconds: float, call: Callable[[], object], meanwhile: Callable[[], object] = lambda: None
) -> bool:
    """Return whether the call has ended, and raise what it raised. If not, it is left to run."""
    outcome: SimpleQueue[BaseException | None] = SimpleQueue()

    def run() -> None:
        try:
            call()
            outcome.put(None)
        except BaseException as failure:
            outcome.put(failure)

    Thread(target=run, daemon=True).start()
    meanwhile()
    try:
        if failure := outcome.get(timeout=seconds):
            raise failure
    except Empty:
        return False
    return True
