"""A script's connection to its agent: one JSON object a line, as `launcher.messages` defines."""

import contextlib
import faulthandler
import json
import os
import queue
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from lockstep.reporting.readings import Readings
from lockstep.script.imports import watcher

VARIABLE = "LOCKSTEP_AGENT"
_SEND_SECONDS = 0.25
_COLLECTIVES = (
    "torch/distributed/",
    "torch/nn/parallel/",
    "torch/autograd/",
    "lockstep/collectives/",
)

Message = dict[str, Any]


def settings() -> Message | None:
    """None outside an InPlace job."""
    return json.loads(os.environ[VARIABLE]) if VARIABLE in os.environ else None


class Link:
    """Sends a status a few times a second, and takes commands, whatever the script is doing."""

    group_size = 0
    """Of the largest default process group that this process has had."""
    has_updated = False
    """Whether an optimizer has taken a step."""

    def __init__(self, given: Message) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(given["socket"])
        self._sending, self._has_news = threading.Lock(), threading.Event()
        self._readings = Readings()
        self._first_step: int | None = None
        self._step = self._beats = 0
        self._step_at = 0.0
        self._beat_at: float | None = None
        self._gpu: int | None = None
        self._told_imports = self.has_resumed = False
        self._committed_step: int | None = None
        self._holds: Message = {}
        self._committing, self._is_frozen = threading.Condition(), False
        self.replies: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self.commands: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self.before_exit: Callable[[], None] = lambda: None
        self.send("hello", pid=os.getpid(), rank=os.environ.get("RANK", ""), round=given["round"])
        faulthandler.register(signal.SIGURG, 2)  # for its stack; without a handler it is ignored
        for work in (self._listen, self._keep_sending):
            threading.Thread(target=work, name="lockstep", daemon=True).start()

    def send(self, kind: str, **fields: Any) -> None:
        line = json.dumps({"kind": kind, **fields}).encode() + b"\n"
        with self._sending, contextlib.suppress(OSError):
            self._socket.sendall(line, getattr(socket, "MSG_NOSIGNAL", 0))

    def ask(self, kind: str, **fields: Any) -> Message:
        self.send(kind, **fields)
        return self.replies.get()

    def _listen(self) -> None:
        with contextlib.suppress(OSError):
            for message in map(json.loads, self._socket.makefile("rb")):
                if message["kind"] == "reply":
                    self.replies.put(message)
                else:
                    self._take_command(message)
        # The agent is dead, or its round is over. Nobody else would end this process's children.
        os.killpg(0, signal.SIGKILL)

    def _take_command(self, command: Message) -> None:
        """Until its first commit, the agent still has what this process restored."""
        with self._committing:
            if self._committed_step is None:
                self._is_frozen |= command["kind"] in ("freeze", "handOver")
                self.send("answer")
            else:
                self.commands.put(command)

    def commit(self, step: int) -> None:
        """Never returns in a process that has told its agent that it has nothing to hand over."""
        with self._committing:
            self._committing.wait_for(lambda: not self._is_frozen)
            self._committed_step = step

    def hold(self, shards: list[int], of: int) -> None:
        """Every rank has restored a sharded state, and this one could supply these shards."""
        self._holds = {"holds": shards, "shards": of}
        self.send_status()

    def notice(self, text: str) -> None:
        self.send("notice", text=text)

    def begin_at(self, step: int) -> None:
        """The step from which the script goes on, if that is known before it reports one."""
        self._first_step = self._step = step
        self._has_news.set()

    def report(self, step: Any, metrics: dict[str, Any]) -> None:
        self._readings.note(step, metrics)
        self.beat()
        if (reached := metrics["step"]) is not None and int(reached) != self._step:
            if self._first_step is None:
                self._first_step = max(int(reached) - 1, 0)
            if not self._step_at:
                self._has_news.set()
            self._step, self._step_at = int(reached), time.monotonic()
            if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
                self._gpu = torch.cuda.current_device()

    def note(self, metrics: dict[str, Any]) -> None:
        """Metrics that are no step, and do not arm hang detection."""
        self._readings.note(self._step, metrics)
        self.beat_if_training()

    def beat_if_training(self) -> None:
        if self._beat_at:
            self.beat()

    def beat(self) -> None:
        self._beat_at, self._beats = time.monotonic(), self._beats + 1

    def end_training(self) -> None:
        """Whatever the script does next may take as long as it likes."""
        self._beat_at = None

    @property
    def has_trained(self) -> bool:
        return Link.has_updated or bool(self._step_at)

    def _keep_sending(self) -> None:
        while True:
            self._has_news.wait(_SEND_SECONDS)
            self._has_news.clear()
            self.send_status()
            if self._step_at:
                self._tell_imports()

    def send_status(self) -> None:
        self.send(
            "status",
            metrics=self._readings.numbers.copy(),
            step=self._step,
            firstStep=self._first_step,
            committedStep=self._committed_step,
            stepAt=self._step_at,
            beatAt=self._beat_at,
            beats=self._beats,
            hasUpdated=Link.has_updated,
            isWaiting=self._is_waiting(),
            groupSize=Link.group_size if "torch" in sys.modules else None,
            **self._holds,
        )

    def _is_waiting(self) -> bool:
        """Whether it is in a collective. On a GPU that shows wherever the host next waits."""
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        if frame and any(folder in frame.f_code.co_filename for folder in _COLLECTIVES):
            return True
        if self._gpu is None or time.monotonic() - (self._beat_at or 0) < 1:
            return False
        with contextlib.suppress(RuntimeError):
            return not sys.modules["torch"].cuda.default_stream(self._gpu).query()
        return False

    def _tell_imports(self) -> None:
        if not self._told_imports:
            self._told_imports, (modules, variables) = True, watcher.loaded()
            self.send("imports", modules=modules, variables=variables)

    def say_goodbye(self, **why: Any) -> None:
        """Returns once the agent has taken the state, if it wants it."""
        self.before_exit()
        self._readings.finish()
        self.end_training()
        self.send_status()
        self._tell_imports()
        self.ask("exiting", **why)

    def disown(self) -> None:
        """In a forked child, which must not keep the connection open."""
        os.close(self._socket.detach())


_link: Link | None = None
_connecting = threading.Lock()


def current() -> Link | None:
    return _link


def connect() -> Link | None:
    """None outside an InPlace job, and in a fork server."""
    global _link
    if _link is None and (given := settings()) and given["round"]:
        with _connecting:
            _link = _link or Link(given)
    return _link


def warn(text: str) -> None:
    """In a job it is said once, however many ranks say it, and on a cluster it is an Event."""
    if link := connect():
        link.notice(f"warning: {text}")
    else:
        print(f"lockstep: warning: {text}", file=sys.stderr)


def _forget_after_fork() -> None:
    global _link
    if _link:
        _link.disown()
        _link = None


if VARIABLE in os.environ:
    os.register_at_fork(after_in_child=_forget_after_fork)
