"""One JSON text: how large it is before it is built, and what it holds."""

import json
from typing import Any

import msgspec
import numpy as np

from stream_calib.events import Reason
from stream_calib.wire.limits import MAX_MAP_ENTRIES, MAX_NESTING, TOO_DEEP, TOO_MANY_ENTRIES
from stream_calib.wire.values import Fault

JSON_ERRORS = (msgspec.MsgspecError, ValueError, RecursionError)
JSON_STARTS = b'{[" \t\r\n'
"""Text that begins otherwise holds no object or list."""

_DEPTH_CHANGE = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)
_DECODERS = {False: msgspec.json.Decoder(), True: msgspec.json.Decoder(float_hook=str)}


def decode_json(text: bytes, *, as_written: bool = False) -> Any:
    """Raise one of JSON_ERRORS. `as_written` keeps fractions as text, so that 3.10 is not 3.1."""
    try:
        return _DECODERS[as_written].decode(text)
    except msgspec.DecodeError:
        # JSON has no such words, but Python and Spark write them.
        if b"NaN" not in text and b"Infinity" not in text:
            raise
        return json.loads(text.decode(), parse_float=str if as_written else float)


def count_entries(text: bytes, room: int = MAX_MAP_ENTRIES) -> int:
    """Raise Fault for a text that is too deep, or has more entries than there is room for."""
    data = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    unquoted = data[~np.logical_xor.accumulate(data == ord('"'))]
    changes = _DEPTH_CHANGE[unquoted]
    if changes.cumsum(dtype=np.int32).max(initial=0) > MAX_NESTING:
        raise Fault(Reason.TOO_LARGE, TOO_DEEP)
    # An entry follows a comma or an opening bracket.
    entries = int(np.count_nonzero((unquoted == ord(",")) | (changes > 0)))
    if entries > room:
        raise Fault(Reason.TOO_LARGE, TOO_MANY_ENTRIES)
    return entries
