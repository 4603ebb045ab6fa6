"""Runs a command in a worker's pod on this process's own streams, as `kubectl exec` does."""

import contextlib
import json
import os
import select
import shutil
import sys
import termios
import threading
import tty
from collections.abc import Iterator, Sequence
from typing import TextIO

import websocket

from lockstep_api import CONTAINER
from lockstep_client.cluster import Cluster, Object, frames
from lockstep_client.errors import LockstepError
from lockstep_client.job import SHELL
from lockstep_operator.kube.pods import trainer_of

_STARTER = "lockstep.project.start"


def _as_the_trainer(pod: Object, command: Sequence[str]) -> list[str]:
    """With the job's project and its requirements on the search paths."""
    own: list[str] = trainer_of(pod).get("command") or []
    starter = own[: own.index("--") + 1] if _STARTER in own else []
    return [*(word for word in starter if not word.startswith("--keep-results")), *command]


def _own_input() -> int | None:
    """A notebook has none."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        return sys.stdin.fileno()
    return None


@contextlib.contextmanager
def _raw(terminal: int) -> Iterator[None]:
    before = termios.tcgetattr(terminal)
    tty.setraw(terminal)
    try:
        yield
    finally:
        termios.tcsetattr(terminal, termios.TCSADRAIN, before)


def _send_input(source: int, connection: websocket.WebSocket, has_terminal: bool) -> None:
    size = os.terminal_size((0, 0))
    with contextlib.suppress(OSError, websocket.WebSocketException):
        while connection.connected:
            if has_terminal and size != (size := shutil.get_terminal_size()):
                told = json.dumps({"Width": size.columns, "Height": size.lines})
                connection.send_binary(b"\4" + told.encode())
            # With a limit, so that it takes nothing that is typed after the command has ended.
            if not select.select([source], [], [], 0.1)[0] or not connection.connected:
                continue
            data = os.read(source, 65536)
            connection.send_binary(b"\0" + data if data else b"\xff\0")
            if not data:
                return


def execute(cluster: Cluster, pod: Object, command: Sequence[str]) -> int:
    source, status = _own_input(), b""
    has_terminal = source is not None and os.isatty(source) and sys.stdout.isatty()
    streams = ["stdout", "tty" if has_terminal else "stderr"] + ["stdin"] * (source is not None)
    name, words = pod["metadata"]["name"], _as_the_trainer(pod, command or SHELL)
    with contextlib.ExitStack() as stack:
        connection = stack.enter_context(cluster.connect(name, CONTAINER, words, *streams))
        if source is not None:
            stack.enter_context(_raw(source) if has_terminal else contextlib.nullcontext())
            arguments = source, connection, has_terminal
            threading.Thread(target=_send_input, args=arguments, daemon=True).start()
        for channel, data in frames(connection):
            if channel == 3:
                status += data
            else:
                _write_to(sys.stdout if channel == 1 else sys.stderr, data)
    return _exit_code(json.loads(status or b"{}"), name)


def _write_to(stream: TextIO, data: bytes) -> None:
    """A notebook's streams take only text."""
    if binary := getattr(stream, "buffer", None):
        binary.write(data)
    else:
        stream.write(data.decode(errors="replace"))
    stream.flush()


def _exit_code(status: Object, pod: str) -> int:
    if status.get("status") == "Success":
        return 0
    for cause in status.get("details", {}).get("causes", ()):
        if cause.get("reason") == "ExitCode":
            return int(cause["message"])
    why = status.get("message") or "the connection broke"
    raise LockstepError(f"cannot run that in pod {pod}: {why}")
