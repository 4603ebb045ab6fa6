"""A script's state as a dict of named entries, each of them bytes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from lockstep.tracking import objects
from lockstep.tracking.rebuilding import CannotRebuild

Entries = dict[str, bytes]

SHARED = objects.to_bytes(("shared",))
"""The entry of a tensor that is alike on all ranks, and so is kept once."""
TOO_LARGE = objects.to_bytes(("too large",))


class Entry(NamedTuple):
    """One variable, or the contents of an object that was built."""

    path: str
    key: Any
    """A copy of it, or None for contents."""
    value: Any
    is_setting: bool
    """It is a few plain values, and has been the same ever since the first step."""
    nbytes: int
    """Of its parts."""


def is_part(name: str) -> bool:
    """Whether the entry is a tensor or a block of the variable before the NUL in its name."""
    return "\0" in name


def read_entry(data: bytes) -> Entry:
    return Entry(*objects.from_bytes(data))


def reader_of_parts(
    saved: Mapping[str, bytes], shared: Mapping[str, Tensor]
) -> Callable[[str], Any]:
    def read(name: str) -> Any:
        data = saved.get(name, TOO_LARGE)
        if data == SHARED and name in shared:
            return shared[name]
        if data in (SHARED, TOO_LARGE):
            raise CannotRebuild("too large to be kept for each rank")
        copy = objects.from_bytes(data)
        return copy if isinstance(copy, list) else objects.tensor_from(copy)

    return read
