"""A connection between two agents."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Callable
from typing import Self

from lockstep.agent import handshake
from lockstep.agent.timing import HEARTBEAT_SECONDS
from lockstep.protocol.messages import MAX_LINE_BYTES, AnyMessage, decode, encode


async def next_heartbeat(changed: asyncio.Event) -> bool:
    """Returns early when something has changed, and says whether it did."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(HEARTBEAT_SECONDS):
            await changed.wait()
    early = changed.is_set()
    changed.clear()
    return early


async def connect(address: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    host, _, port = address.rpartition(":")
    return await asyncio.open_connection(host.strip("[]"), port, limit=MAX_LINE_BYTES)


class Channel:
    """Either end of it."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)

    @classmethod
    async def dial(cls, address: str) -> Self:
        return cls(*await connect(address))

    async def authenticate(self, secret: bytes, seconds: float, *, is_caller: bool) -> None:
        """Raises OSError unless the other agent proves in that time that it is of the same job."""
        shake = handshake.as_caller if is_caller else handshake.as_listener
        async with asyncio.timeout(seconds):
            await shake(self._reader, self._writer, secret)

    def send(self, message: AnyMessage | bytes) -> None:
        """Never blocks or fails: the receiving side notices what is wrong with a connection."""
        if not self._writer.is_closing():
            self._writer.write(message if isinstance(message, bytes) else encode(message))

    async def messages(
        self, silence: Callable[[], float | None] = lambda: None
    ) -> AsyncIterator[AnyMessage]:
        """Ends when the other side closes, says nonsense, or says nothing for that long."""
        while True:
            try:
                async with asyncio.timeout(silence()):
                    message = decode(await self._reader.readline())
            except (OSError, ValueError):
                return
            yield message

    def close(self) -> None:
        self._writer.close()
