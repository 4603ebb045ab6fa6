"""Serves the files in which an agent holds a training state. It never reads what is in them."""

import contextlib
import hmac
import os
import secrets
import socket
from functools import cached_property
from typing import BinaryIO

from lockstep import web

_MAX_REQUEST_BYTES = 128
SILENCE_SECONDS = 5
"""After this long, either end gives up on a transfer."""


class StateServer:
    """Answers lines of "TOKEN OFFSET LENGTH". Only the job's own workers are told the tokens."""

    def __init__(self, agent_socket: socket.socket) -> None:
        host = agent_socket.getsockname()[0]
        self._host = "" if host in ("::", "0.0.0.0") else host
        self._files: dict[str, BinaryIO] = {}

    @cached_property
    def port(self) -> int:
        listener = web.listen(self._host, 0)
        web.answer_callers(listener, self._answer)
        return int(listener.getsockname()[1])

    def offer(self, file: BinaryIO) -> str:
        token = secrets.token_hex()
        self._files[token] = file
        return token

    def withdraw(self, token: str) -> None:
        self._files.pop(token, None)

    def close(self, token: str) -> None:
        self._files.pop(token).close()

    def _answer(self, caller: socket.socket) -> None:
        with caller, contextlib.suppress(OSError, ValueError, OverflowError):
            caller.settimeout(SILENCE_SECONDS)
            caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            caller.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
            with caller.makefile("rb") as requests:
                while True:
                    token, offset, count = requests.readline(_MAX_REQUEST_BYTES).split()
                    self._send(caller, token, int(offset), int(count))

    def _send(self, caller: socket.socket, token: bytes, offset: int, count: int) -> None:
        offers = list(self._files.items())
        (file,) = (file for known, file in offers if hmac.compare_digest(token, known.encode()))
        # A reader may spend any time on other shards. `socket.sendfile` would move the file's
        # position, which the rank that appends to it shares.
        caller.settimeout(None)
        while count > 0:
            if not (sent := os.sendfile(caller.fileno(), file.fileno(), offset, count)):
                raise OSError("the file has been dropped")
            offset, count = offset + sent, count - sent
