"""A rank's connection to its agent."""

import base64
import contextlib
import os
import queue
import signal
import socket
import threading
import traceback
from collections.abc import Callable

from lockstep.collectives.signals import RoundSignals
from lockstep.protocol import messages
from lockstep.protocol.messages import (
    Aborted,
    AnyMessage,
    Command,
    HandedOver,
    Notice,
    Put,
    Raised,
    Start,
    StateOffer,
    Verb,
)
from lockstep.recovery.prefetch import Prefetch

# The training thread gets this long to come out of its round and save by itself.
_OWN_SAVE_SECONDS = 1


class AgentLink:
    """Listens on a thread of its own, so that a command arrives whatever training is doing."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        self._rounds: queue.SimpleQueue[RoundSignals | None] = queue.SimpleQueue()
        self._current: RoundSignals | None = None
        self.save_at_exit = False
        self.prefetch = Prefetch()
        self.on_handover: Callable[[bool], HandedOver] = lambda _: HandedOver()
        self.on_last_save: Callable[[], None] = lambda: None
        threading.Thread(target=self._listen, name="agent-link", daemon=True).start()

    def send(self, message: AnyMessage) -> None:
        line = messages.encode(message)
        with self._sending, contextlib.suppress(OSError):
            self._connection.sendall(line)

    def notice(self, text: str) -> None:
        self.send(Notice(text=text))

    def next_round(self) -> RoundSignals | None:
        """None when it is time to exit."""
        return self._rounds.get()

    def _listen(self) -> None:
        try:
            with contextlib.suppress(OSError):
                for line in self._connection.makefile("rb"):
                    self._handle(messages.decode(line))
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
        elif isinstance(message, StateOffer):
            self.prefetch.start(message)
        elif isinstance(message, Command):
            self._obey(message.verb)

    def _obey(self, verb: Verb) -> None:
        if current := self._current:
            {"pause": current.pause, "unblock": current.unblock}.get(verb, current.abort)()
        if verb in ("stop", "saveAndStop"):
            self.save_at_exit = verb == "saveAndStop"
            self._rounds.put(None)
            if self.save_at_exit:
                threading.Timer(_OWN_SAVE_SECONDS, self.on_last_save).start()
        elif verb == "discard":
            self.send(HandedOver())
        elif verb in ("handOver", "saveAndHandOver"):
            arguments = [verb == "saveAndHandOver"]
            threading.Thread(target=self._hand_over, args=arguments, daemon=True).start()

    def _hand_over(self, is_planned: bool) -> None:
        try:
            self.send(self.on_handover(is_planned))
        except Exception:
            self.send(Raised(reason="Exception", message=traceback.format_exc()))
            self.send(HandedOver())
