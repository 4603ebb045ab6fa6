"""The leader's I/O. It dials the members, since only it is given the roster."""

import asyncio
import contextlib
import gc

from lockstep.agent.channel import Channel, next_heartbeat
from lockstep.agent.leader.leader import Leader, News
from lockstep.protocol.messages import WorkerStatus, encode
from lockstep.protocol.rank_messages import Put
from lockstep_api.roster import Member, Roster, WorkerId

_DIAL_SECONDS = 2
_REDIAL_SECONDS = 0.1
# About as many objects as a member's status has. With Python's own threshold of 700, collecting
# garbage would take half of a large job's recovery.
_OBJECTS_PER_MEMBER = 200


class Connections:
    """Keeps a connection to each member, feeds a `Leader`, and relays the rendezvous store."""

    def __init__(self, leader: Leader, tasks: asyncio.TaskGroup, secret: bytes) -> None:
        self._leader = leader
        self._tasks = tasks
        self._secret = secret
        self._callers: dict[WorkerId, asyncio.Task[None]] = {}
        self._channels: dict[WorkerId, Channel] = {}
        self._puts = b""
        self._changed = asyncio.Event()
        self._deciding = tasks.create_task(self._keep_deciding())

    def dial(self, roster: Roster) -> None:
        gc.set_threshold(max(gc.get_threshold()[0], _OBJECTS_PER_MEMBER * len(roster.members)))
        for gone in self._callers.keys() - {member.id for member in roster.members}:
            self._callers.pop(gone).cancel()
        for member in roster.members:
            if member.id not in self._callers:
                self._callers[member.id] = self._tasks.create_task(self._keep_calling(member))
        self._changed.set()

    def tell_summary(self) -> None:
        self._send(News({}, self._leader.summary))

    def close(self) -> None:
        for task in (self._deciding, *self._callers.values()):
            task.cancel()

    async def _keep_calling(self, member: Member) -> None:
        while True:
            with contextlib.suppress(OSError):
                async with asyncio.timeout(_DIAL_SECONDS):
                    channel = await Channel.dial(member.address)
                with contextlib.closing(channel):
                    timeout = self._leader.heartbeat_timeout
                    await channel.authenticate(self._secret, timeout, is_caller=True)
                    await self._converse(member.id, channel)
            self._leader.lost(member.id)
            self._changed.set()
            await asyncio.sleep(_REDIAL_SECONDS)

    async def _converse(self, worker: WorkerId, channel: Channel) -> None:
        for greeting in self._leader.greeting(worker):
            channel.send(greeting)
        self._channels[worker] = channel
        try:
            async for message in channel.messages(lambda: self._leader.heartbeat_timeout):
                if isinstance(message, Put):
                    self._relay(message)
                elif isinstance(message, WorkerStatus) and self._leader.receive(worker, message):
                    self._changed.set()
        finally:
            del self._channels[worker]

    def _relay(self, put: Put) -> None:
        """Those that arrive together leave together, or N ranks would cost N squared writes."""
        if not self._puts:
            asyncio.get_running_loop().call_soon(self._send, News({}, None))
        self._puts += encode(put)

    def _send(self, news: News) -> None:
        """One write for each member."""
        puts, self._puts = self._puts, b""
        summary = encode(news.summary) if news.summary else b""
        for worker in self._channels if puts or summary else news.orders.keys() & self._channels:
            order = news.orders.get(worker)
            self._channels[worker].send(puts + (encode(order) if order else b"") + summary)

    async def _keep_deciding(self) -> None:
        while True:
            await next_heartbeat(self._changed)
            self._send(self._leader.decide())
