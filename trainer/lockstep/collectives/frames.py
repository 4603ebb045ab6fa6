"""Gathers values of any length, where a collective needs the same length from every rank."""

from collections.abc import Callable

_FRAME_BYTES = 512
_LENGTH_BYTES = 4


def gather_bytes(data: bytes, all_gather: Callable[[bytes], list[bytes]]) -> list[bytes]:
    """Most values fit a frame, and then need one round trip."""
    framed = len(data).to_bytes(_LENGTH_BYTES, "big") + data
    frames = all_gather(framed[:_FRAME_BYTES].ljust(_FRAME_BYTES))
    ends = [_LENGTH_BYTES + int.from_bytes(frame[:_LENGTH_BYTES], "big") for frame in frames]
    if max(ends) > _FRAME_BYTES:
        frames = all_gather(framed.ljust(max(ends)))
    return [frame[_LENGTH_BYTES:end] for frame, end in zip(frames, ends, strict=True)]
