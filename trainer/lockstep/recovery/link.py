"""A process's connection to its agent."""

import base64
import contextlib
import dataclasses
import faulthandler
import itertools
import json
import os
import queue
import signal
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from lockstep.collectives.signals import RoundSignals
from lockstep.errors import NoRoom
from lockstep.protocol import rank_messages as said
from lockstep.protocol.heartbeat import STACKS_OFFSET, Activity, Heartbeat
from lockstep.protocol.rank_messages import AGENT_VARIABLE, RankMessage, Reply
from lockstep.protocol.shared_file import SMALL_BYTES, SharedFile
from lockstep.protocol.wire import Wire


def settings() -> dict[str, Any] | None:
    """None in a process that has no agent."""
    return json.loads(os.environ[AGENT_VARIABLE]) if AGENT_VARIABLE in os.environ else None


def ask_to_launch(agent: str, launch: said.Launch) -> bool:
    """Returns once the agent's ranks have succeeded. False if it leaves them to this process."""
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            streams = [SharedFile(os.dup(number)) for number in range(3)]
            connection.connect(agent)
        except OSError:
            return False  # as for another user than the agent's
        wire = Wire(connection)
        for stream in streams:
            wire.send(said.Stream(), stream)
        wire.send(launch)
        for message, _ in wire.messages():
            if isinstance(message, said.LaunchOver):
                return message.has_run
    os._exit(1)  # the agent is gone


class Link:
    """Listens on a thread of its own, so that a command arrives whatever training is doing."""

    def __init__(self, connection: socket.socket, *, can_abort: bool) -> None:
        """Unless it `can_abort` its process group, a rank just waits for its end after a fault."""
        self._can_abort = can_abort
        self._wire = Wire(connection)
        self._file = SharedFile.in_memory()
        os.ftruncate(self._file.descriptor, STACKS_OFFSET)
        self.heartbeat = Heartbeat.in_file(self._file)
        self.heartbeat.beat(Activity.BUILDING)
        self.saves: said.Saves | None = None
        """On the writer: the agent's latest word on checkpoints."""
        self.on_handover: Callable[[said.Command | said.WriteSnapshot], None] = (
            self._hand_nothing_over
        )
        self._rounds: queue.SimpleQueue[RoundSignals | None] = queue.SimpleQueue()
        self._current: RoundSignals | None = None
        self._numbers = itertools.count(1)
        self._replies: dict[int, Future[Reply]] = {}
        self._files = weakref.WeakKeyDictionary[Future[Reply], SharedFile]()
        """Those that came with replies. One goes with its reply, if nobody waits for that."""
        threading.Thread(target=self._listen, name="lockstep", daemon=True).start()

    @classmethod
    def connect(cls, given: dict[str, Any], *, can_abort: bool) -> "Link":
        """From now on the agent can see this process's stacks, even after a crash."""
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(given["socket"])
        link = cls(connection, can_abort=can_abort)
        os.lseek(link._file.descriptor, STACKS_OFFSET, os.SEEK_SET)
        faulthandler.enable(link._file.descriptor)
        faulthandler.register(signal.SIGURG, link._file.descriptor)
        rank = os.environ.get("RANK", "")
        hello = said.Hello(os.getpid(), int(rank) if rank.isdecimal() else None, given["round"])
        link.send(hello, link._file)
        os.register_at_fork(after_in_child=link._disown)
        return link

    def _disown(self) -> None:
        """In a forked child, which must not keep the connection open, or add to the stacks."""
        if (descriptor := self._wire.socket.detach()) >= 0:
            os.close(descriptor)
            self._wire = Wire(self._wire.socket)  # another thread may have held its lock
            faulthandler.enable(2)

    def send(self, message: RankMessage, file: SharedFile | None = None) -> None:
        with contextlib.suppress(OSError):
            self._wire.send(message, file)

    def notice(self, text: str) -> None:
        self.send(said.Notice(text))

    def request(self, request: said.Request) -> "Future[Reply]":
        number = next(self._numbers)
        reply = self._replies[number] = Future()
        self.send(dataclasses.replace(request, number=number))
        return reply

    def take_file(self, reply: "Future[Reply]") -> SharedFile | None:
        """The one that came with it."""
        return self._files.pop(reply, None)

    @contextlib.contextmanager
    def filling(
        self, nbytes: int, older: SharedFile | None = None, *, is_vital: bool = False
    ) -> Iterator[SharedFile]:
        """Gives a file for about that many bytes: the older, or one for which the agent has room.

        Raises NoRoom.
        """
        self.heartbeat.note_copy()
        if older and older.is_reusable_for(nbytes):
            yield older
        elif nbytes <= SMALL_BYTES:
            yield SharedFile.in_memory()
        else:
            if older:
                older.resize(0)  # its room is needed now, whoever still has it open
            reply = (asked := self.request(said.Allocate(nbytes, is_vital))).result()
            if (file := self.take_file(asked)) is None:
                raise NoRoom(reply.error)
            try:
                yield file
            finally:
                self.send(said.Filled(reply.number))

    def next_round(self) -> RoundSignals | None:
        """None when it is time to exit."""
        return self._rounds.get()

    def _listen(self) -> None:
        try:
            with contextlib.suppress(OSError):
                for message, file in self._wire.messages():
                    self.heartbeat.heard_at = time.monotonic()
                    if file and isinstance(message, Reply):
                        self._files[self._replies[message.number]] = file
                    del file
                    self._handle(message)
        finally:
            # The agent is dead, or its round is over. Nobody else would end this one's children.
            os.killpg(0, signal.SIGKILL)

    def _handle(self, message: RankMessage) -> None:
        current = self._current
        match message:
            case said.Start():
                aborted = said.Aborted(message.number)
                self._current = RoundSignals(message, lambda: self.send(aborted))
                self._rounds.put(self._current)
            case said.Put() if current and message.round == current.round.number:
                current.put(message.key, base64.b64decode(message.value))
            case Reply():
                self._replies.pop(message.number).set_result(message)
                if current:
                    current.wake()
            case said.Saves():
                self.saves = message
            case said.WriteSnapshot():
                self.on_handover(message)
            case said.Command():
                self._obey(message, current)

    def _obey(self, command: said.Command, current: RoundSignals | None) -> None:
        if current and (self._can_abort or command.verb == "pause"):
            {"pause": current.pause, "unblock": current.unblock}.get(command.verb, current.abort)()
        if command.verb == "stop":
            self._rounds.put(None)
        elif command.verb == "discard":
            self.send(said.Frozen())
        elif command.verb == "freeze":
            self.on_handover(command)

    def _hand_nothing_over(self, command: said.Command | said.WriteSnapshot) -> None:
        self.send(said.Frozen() if isinstance(command, said.Command) else said.HandedOver())
