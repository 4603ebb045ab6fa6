"""Carries dataclasses over a Unix socket, one JSON value a line, some with a file."""

import collections
import functools
import json
import os
import socket
import threading
import typing
from collections.abc import Iterator
from typing import Any, TypeVar

from lockstep.protocol import rank_messages
from lockstep.protocol.rank_messages import RankMessage
from lockstep.protocol.shared_file import SharedFile

Value = TypeVar("Value")

_READ_BYTES = 256 * 1024
_MAX_FILES = 16  # in one read


def to_line(value: object) -> bytes:
    return json.dumps(value, default=vars).encode() + b"\n"


def to_json(value: object) -> Any:
    return json.loads(to_line(value))


def from_json(kind: type[Value], data: Any) -> Value:
    """Gives parsed JSON the dataclasses and named tuples of its type back."""
    return typing.cast(Value, _rebuild(kind, data))


def _rebuild(kind: Any, data: Any) -> Any:
    if not isinstance(data, dict | list):
        return data
    if arguments := typing.get_args(kind):
        if typing.get_origin(kind) is list:
            return [_rebuild(arguments[0], item) for item in data]
        return data if typing.get_origin(kind) is dict else _rebuild(arguments[0], data)
    if isinstance(data, dict):
        kinds = _field_types(kind)
        return kind(**{name: _rebuild(kinds[name], v) for name, v in data.items()})
    return kind(*data)


_field_types = functools.cache(typing.get_type_hints)


class Wire:
    """Either end of the connection between a rank and its agent. Any thread may send."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._sending = threading.Lock()

    def send(self, message: RankMessage, file: SharedFile | None = None) -> None:
        line = to_line([type(message).__name__, message, file is not None])
        flags = getattr(socket, "MSG_NOSIGNAL", 0)
        with self._sending:
            if file:
                line = line[socket.send_fds(self.socket, [line], [file.descriptor], flags) :]
            if line:
                self.socket.sendall(line, flags)

    def messages(self) -> Iterator[tuple[RankMessage, SharedFile | None]]:
        """Ends when the other side closes. A line that its sender left half written is dropped."""
        files: collections.deque[SharedFile] = collections.deque()
        rest = b""
        while True:
            data, descriptors, _, _ = socket.recv_fds(self.socket, _READ_BYTES, _MAX_FILES)
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
                files.append(SharedFile(descriptor))
            if not data:
                return
            *lines, rest = (rest + data).split(b"\n")
            for name, fields, has_file in map(json.loads, lines):
                yield (
                    from_json(getattr(rank_messages, name), fields),
                    files.popleft() if has_file else None,
                )
