"""Shrinks a worker's transactions after a timeout, so that a slow link still gets them through."""

import logging
import time

from stream_calib.topics.transactions import TRANSACTION_SECONDS

_log = logging.getLogger(__name__)

_SMALLEST_SHARE = 1 / 256
_PATIENT_FROM_SHARE, _PATIENT_SECONDS = 1 / 64, 45
_GROW_AFTER_SECONDS = 30


class Throttle:
    """Both stages share one, as they share the link, and as the first sizes the second's input."""

    def __init__(self) -> None:
        self.share = 1.0
        self._changed_at = 0.0

    def scaled(self, size: int) -> int:
        return max(1, int(size * self.share))

    @property
    def transaction_seconds(self) -> float:
        """Where shrinking has not helped, one record is too large, and only more time will."""
        return _PATIENT_SECONDS if self.share <= _PATIENT_FROM_SHARE else TRANSACTION_SECONDS

    def failed(self, share_of_timeout: float) -> None:
        if share_of_timeout > 0.5:
            self._change(max(self.share / 4, _SMALLEST_SHARE))
            _log.info("A transaction timed out, so batches shrink to 1/%d.", 1 / self.share)

    def committed(self, share_of_timeout: float) -> None:
        """It grows slowly, since an almost empty transaction is quick on any link."""
        if share_of_timeout < 0.2 and time.monotonic() > self._changed_at + _GROW_AFTER_SECONDS:
            self._change(min(2 * self.share, 1))

    def _change(self, share: float) -> None:
        self.share, self._changed_at = share, time.monotonic()
