"""Loads a function that the settings name as `module:function`."""

import pkgutil
from collections.abc import Callable
from typing import Any

from stream_calib.errors import UsageError


def load_function(key: str, name: str) -> Callable[..., Any]:
    try:
        function: Callable[..., Any] = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise UsageError(
            f"{key}: cannot load {name!r}: {error}. "
            "Install its module, or put its folder on PYTHONPATH."
        ) from None
    return function
