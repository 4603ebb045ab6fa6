"""Two agents prove to each other that they know the job's secret, without sending it.

Each signs a random challenge of the other's, so a recorded handshake is of no use. The caller
speaks first and signs even its challenge, so a stranger is told nothing at all.
"""

import hmac
import secrets
from asyncio import IncompleteReadError, StreamReader, StreamWriter

_BYTES = 32


async def as_caller(reader: StreamReader, writer: StreamWriter, secret: bytes) -> None:
    """Raises OSError if the listener does not belong to the job."""
    ours = secrets.token_bytes(_BYTES)
    writer.write(ours + _sign(secret, b"call", ours))
    theirs = await _read(reader)
    await _expect(reader, _sign(secret, b"answer", ours, theirs))
    writer.write(_sign(secret, b"confirm", ours, theirs))


async def as_listener(reader: StreamReader, writer: StreamWriter, secret: bytes) -> None:
    """Raises OSError if the caller does not belong to the job."""
    theirs = await _read(reader)
    await _expect(reader, _sign(secret, b"call", theirs))
    ours = secrets.token_bytes(_BYTES)
    writer.write(ours + _sign(secret, b"answer", theirs, ours))
    await _expect(reader, _sign(secret, b"confirm", theirs, ours))


def _sign(secret: bytes, *parts: bytes) -> bytes:
    return hmac.digest(secret, b"".join(parts), "sha256")


async def _read(reader: StreamReader) -> bytes:
    try:
        return await reader.readexactly(_BYTES)
    except IncompleteReadError:
        raise ConnectionResetError("the other side hung up") from None


async def _expect(reader: StreamReader, signature: bytes) -> None:
    if not hmac.compare_digest(await _read(reader), signature):
        raise PermissionError("the other side does not know the job's secret")
