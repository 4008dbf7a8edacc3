"""For the client's calls that can overlook their own timeout."""

from collections.abc import Callable
from queue import Empty, SimpleQueue
from threading import Thread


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
