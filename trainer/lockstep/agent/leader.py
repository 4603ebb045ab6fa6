"""The leader's connections. It dials the members, since only it is given the roster."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from lockstep import protocol
from lockstep.agent.channel import HEARTBEAT_SECONDS, SILENCE_SECONDS, Channel, next_heartbeat
from lockstep.agent.coordinator import Coordinator
from lockstep.agent.crew import Crew
from lockstep.protocol import AnyMessage, Hello, Order, Put, Standing, Summary
from lockstep_api.job import Assignment
from lockstep_api.roster import Member, Roster, WorkerId

_REDIAL_SECONDS = 0.1
_HAND_OFF_SECONDS = 1


class Leader:
    def __init__(
        self,
        assignment: Assignment,
        me: WorkerId,
        last_summary: Summary,
        tasks: asyncio.TaskGroup,
        expects_successor: Callable[[], bool],
    ) -> None:
        self._uid, self._me, self._tasks = assignment.uid, me, tasks
        self._expects_successor = expects_successor
        self._coordinator = Coordinator(last_summary, durable=assignment.durable)
        self._links: dict[WorkerId, asyncio.Task[None]] = {}
        self._channels: dict[WorkerId, Channel] = {}
        self._standings: dict[WorkerId, Standing] = {}
        self._heard_at: dict[WorkerId, float] = {}
        self._unheard: set[WorkerId] = set()
        self._order: Order | None = None
        self._puts = b""
        self._changed = asyncio.Event()
        self._steering = tasks.create_task(self._steer())

    @property
    def generation(self) -> int:
        return self._roster.generation

    def take(self, roster: Roster) -> None:
        self._roster = roster
        for gone in self._links.keys() - {member.id for member in roster.members}:
            self._links.pop(gone).cancel()
            del self._heard_at[gone]
            self._unheard.discard(gone)
        for member in roster.members:
            if member.id not in self._links:
                self._unheard.add(member.id)
                self._heard_at[member.id] = time.monotonic()
                self._links[member.id] = self._tasks.create_task(self._keep_in_touch(member))
        self._changed.set()

    async def hand_off(self) -> None:
        """Gives the last summary, and the order to unblock, time to reach the others."""
        self._tell_all(self._coordinator.summary)
        until = time.monotonic() + _HAND_OFF_SECONDS
        while self._coordinator.summary.outcome and time.monotonic() < until:
            informed = all(standing.outcome for standing in self._standings.values())
            if informed and (self._order is None or self._order.unblock):
                break
            await asyncio.sleep(0.02)

    def close(self) -> None:
        for task in (self._steering, *self._links.values()):
            task.cancel()

    async def _keep_in_touch(self, member: Member) -> None:
        while True:
            with contextlib.suppress(OSError):
                channel = await asyncio.wait_for(Channel.dial(member.address), 2)
                await self._converse(member.id, channel)
            self._unheard.discard(member.id)
            self._changed.set()
            await asyncio.sleep(_REDIAL_SECONDS)

    async def _converse(self, worker: WorkerId, channel: Channel) -> None:
        generation = self._roster.generation
        channel.send(Hello(job_uid=self._uid, generation=generation, leader=self._me, to=worker))
        if self._order:
            channel.send(self._order)
        self._channels[worker] = channel
        try:
            async for message in channel.messages(SILENCE_SECONDS):
                if isinstance(message, Put):
                    self._relay(message)
                elif isinstance(message, Standing):
                    self._coordinator.note(message)
                    self._standings[worker], self._heard_at[worker] = message, time.monotonic()
                    if worker in self._unheard or not message.routine:
                        self._changed.set()
                    self._unheard.discard(worker)
        finally:
            del self._channels[worker]
            self._standings.pop(worker, None)
            channel.close()

    def _relay(self, put: Put) -> None:
        """Those that arrive together leave together, or N ranks would cost N squared writes."""
        if not self._puts:
            asyncio.get_running_loop().call_soon(self._tell_all)
        self._puts += protocol.encode(put)

    def _tell_all(self, *messages: AnyMessage) -> None:
        line, self._puts = b"".join([self._puts, *map(protocol.encode, messages)]), b""
        for channel in self._channels.values():
            channel.send(line)

    async def _steer(self) -> None:
        told_at = 0.0
        while True:
            await next_heartbeat(self._changed)
            now, before = time.monotonic(), self._coordinator.summary
            order = self._coordinator.decide(self._crew(now), now)
            if order and order != self._order:
                self._order = order
                self._tell_all(order)
            summary = self._coordinator.summary
            if summary.report != before.report or now - told_at >= HEARTBEAT_SECONDS:
                told_at = now
                self._tell_all(summary)

    def _crew(self, now: float) -> Crew:
        members = [member.id for member in self._roster.members]
        return Crew(
            roster=self._roster,
            present={id: self._standings[id] for id in members if id in self._standings},
            unheard=bool(self._unheard),
            unreachable=[id for id in members if now - self._heard_at[id] >= SILENCE_SECONDS],
            expects_successor=self._expects_successor(),
        )
