"""TensorBoard's event records. Its own library would add numpy and gRPC to every agent.

The field numbers are those of its event.proto and summary.proto.
"""

import ctypes
import struct
import time
from collections.abc import Mapping

import google_crc32c

_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5
_SESSION_START = 1


def header(first_step: int) -> bytes:
    """Begins a file. TensorBoard then hides what earlier files have from that step on."""
    start = _field(7, _BYTES, _field(1, _VARINT, _varint(_SESSION_START)))
    return _event(0, _field(3, _BYTES, b"brain.Event:2")) + _event(first_step, start)


def summary(step: int, serialized: bytes) -> bytes:
    return _event(step, _field(5, _BYTES, serialized))


def scalars(step: int, values: Mapping[str, float]) -> bytes:
    tagged = (
        _field(1, _BYTES, tag.encode())
        + _field(2, _FIXED32, struct.pack("<f", ctypes.c_float(value).value))
        for tag, value in values.items()
    )
    return summary(step, b"".join(_field(1, _BYTES, value) for value in tagged))


def _event(step: int, content: bytes) -> bytes:
    wall_time = _field(1, _FIXED64, struct.pack("<d", time.time()))
    event = wall_time + _field(2, _VARINT, _varint(step)) + content
    length = struct.pack("<Q", len(event))
    return length + _checksum(length) + event + _checksum(event)


def _field(number: int, kind: int, value: bytes) -> bytes:
    length = _varint(len(value)) if kind == _BYTES else b""
    return _varint(number << 3 | kind) + length + value


def _varint(number: int) -> bytes:
    low, rest = number & 0x7F, number >> 7
    return bytes([low | 0x80]) + _varint(rest) if rest else bytes([low])


def _checksum(data: bytes) -> bytes:
    """Masked, as in any TFRecord file."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
