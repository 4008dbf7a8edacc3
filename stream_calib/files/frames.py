"""A data frame in the place of a file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Frame:
    name: str
    """What messages call it."""
    table: Any
    """A PyArrow table."""

    def __str__(self) -> str:
        return f"the frame `{self.name}`"


Source = Path | Frame
