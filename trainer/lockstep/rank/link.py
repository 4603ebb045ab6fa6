"""A rank's connection to its agent."""

import base64
import contextlib
import os
import queue
import signal
import socket
import threading

from lockstep import protocol
from lockstep.group.signals import RoundSignals
from lockstep.protocol import Aborted, AnyMessage, Command, Put, Start


class AgentLink:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        self._rounds: queue.SimpleQueue[RoundSignals | None] = queue.SimpleQueue()
        self._current: RoundSignals | None = None
        self.save_at_exit = False
        threading.Thread(target=self._listen, name="agent-link", daemon=True).start()

    def send(self, message: AnyMessage) -> None:
        line = protocol.encode(message)
        with self._sending, contextlib.suppress(OSError):
            self._connection.sendall(line)

    def next_round(self) -> RoundSignals | None:
        """None when it is time to exit."""
        return self._rounds.get()

    def _listen(self) -> None:
        try:
            with contextlib.suppress(OSError):
                for line in self._connection.makefile("rb"):
                    self._handle(protocol.decode(line))
        finally:
            # The agent is dead. Nobody else would ever end this process or its loaders.
            os.killpg(0, signal.SIGKILL)

    def _handle(self, message: AnyMessage) -> None:
        current = self._current
        if isinstance(message, Start):
            aborted = Aborted(round=message.round.number)
            self._current = RoundSignals(message, lambda: self.send(aborted))
            self._rounds.put(self._current)
        elif isinstance(message, Put) and current and message.round == current.round.number:
            current.put(message.key, base64.b64decode(message.value))
        elif isinstance(message, Command):
            if message.verb in ("stop", "saveAndStop"):
                self.save_at_exit = message.verb == "saveAndStop"
                self._rounds.put(None)
            if current and message.verb == "pause":
                current.pause()
            elif current and message.verb == "unblock":
                current.unblock()
            elif current:
                current.abort()
