"""Gathers values of any length, where a collective needs the same length from every rank."""

from collections.abc import Callable

_FRAME_BYTES = 512
_LENGTH_BYTES = 4


def gather_bytes(
    data: bytes, all_gather: Callable[[bytes], list[bytes]], expected: int = 0
) -> list[bytes]:
    """Most values fit a frame, and then need one round trip. All ranks give the same `expected`."""
    size = max(_FRAME_BYTES, _LENGTH_BYTES + expected)
    framed = len(data).to_bytes(_LENGTH_BYTES, "big") + data
    frames = all_gather(framed[:size].ljust(size))
    ends = [_LENGTH_BYTES + int.from_bytes(frame[:_LENGTH_BYTES], "big") for frame in frames]
    if max(ends) > size:
        frames = all_gather(framed.ljust(max(ends)))
    return [frame[_LENGTH_BYTES:end] for frame, end in zip(frames, ends, strict=True)]
