"""Sends a large state to a new CPU process while that process is still building its model.

It is only a cache. The round's source still sends the state, and leaves out just the bytes that
every receiver has fetched from that very process, since it last left a round.
"""

import contextlib
import json
import secrets
import socket
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep import web
from lockstep.collectives.group import Group
from lockstep.collectives.route import PIECE_BYTES
from lockstep.protocol.messages import StateOffer
from lockstep.state import packing, transfer

# Below this, the time saved is within the noise of a recovery.
MIN_BYTES = 8 * 1024 * 1024
_CONNECT_SECONDS = 1
_STALL_SECONDS = 30
_MAX_REQUEST_BYTES = 128


class Prefetched(NamedTuple):
    """The large tensors of one offer, by their names in the state."""

    token: str
    tensors: dict[str, Tensor]
    nbytes: dict[str, int]
    """On a receiver: how many of each tensor's first bytes have arrived."""

    def before(self, allocate: packing.Visit, skip: dict[str, int]) -> packing.Visit:
        """Where the rest of each tensor goes. Those that are of no use are freed now."""
        usable = {name: tensor for name, tensor in self.tensors.items() if skip.get(name)}
        self.tensors.clear()
        return lambda name, like: usable[name] if name in usable else allocate(name, like)


NOTHING = Prefetched("", {}, {})


class PrefetchServer:
    """Serves a survivor's state while it waits for its next round."""

    def __init__(self) -> None:
        self._offered: Prefetched | None = None
        self._address: tuple[str, int] | None = None

    def offer(self, state: dict[str, Any], host: str) -> StateOffer | None:
        tensors = transfer.large_tensors(state)
        if packing.nbytes(tensors) < MIN_BYTES:
            return None
        if not self._address:
            listener = web.listen(host, 0)
            self._address = listener.getsockname()[:2]
            web.answer_callers(listener, self._send)
        self._offered = Prefetched(secrets.token_hex(), tensors, {})
        return StateOffer(address=self._address, token=self._offered.token)

    def withdraw(self) -> str:
        """Call it before the state can change. Returns the offer's token, if there was one."""
        offered, self._offered = self._offered, None
        return offered.token if offered else ""

    def _send(self, caller: socket.socket) -> None:
        with caller, contextlib.suppress(OSError), caller.makefile("rb") as request:
            caller.settimeout(_STALL_SECONDS)
            token, offered = request.readline(_MAX_REQUEST_BYTES).strip(), self._offered
            if not (offered and secrets.compare_digest(token, offered.token.encode())):
                return
            table = {name: (t.shape, str(t.dtype)) for name, t in offered.tensors.items()}
            caller.sendall(json.dumps(table).encode() + b"\n")
            for tensor in offered.tensors.values():
                for piece in _pieces(tensor.cpu().contiguous()):
                    if self._offered is not offered:
                        return
                    caller.sendall(piece)


def _pieces(tensor: Tensor) -> Iterator[memoryview]:
    memory = packing.memory_of(tensor)
    for start in range(0, len(memory), PIECE_BYTES):
        yield memory[start : start + PIECE_BYTES]


class Prefetch:
    """Receives the latest offer on a thread of its own, until `finish` is called."""

    def __init__(self) -> None:
        self._lock, self._is_finished = threading.Lock(), False
        self._running: tuple[threading.Thread, socket.socket] | None = None
        self._received = NOTHING

    def start(self, offer: StateOffer) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._is_finished:
                return
            self._stop()
            self._received = Prefetched(offer.token, {}, {})
            connection = socket.create_connection(offer.address, _CONNECT_SECONDS)
            connection.settimeout(None)
            thread = threading.Thread(target=self._receive, args=[connection], daemon=True)
            self._running = thread, connection
            thread.start()

    def _receive(self, connection: socket.socket) -> None:
        token, tensors, nbytes = self._received
        with contextlib.suppress(OSError, ValueError), connection.makefile("rb") as stream:
            connection.sendall(f"{token}\n".encode())
            for name, (shape, dtype) in json.loads(stream.readline()).items():
                kind = getattr(torch, dtype.removeprefix("torch."))
                tensor = tensors[name] = torch.empty(shape, dtype=kind, device="cpu")
                memory, nbytes[name] = packing.memory_of(tensor), 0
                while nbytes[name] < len(memory):
                    if not (count := stream.readinto1(memory[nbytes[name] :])):
                        return
                    nbytes[name] += count

    def _stop(self) -> None:
        if self._running:
            (thread, connection), self._running = self._running, None
            with connection:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
                thread.join()

    def finish(self) -> None:
        """The round sends the rest. Nothing writes to the tensors once this has returned."""
        with self._lock:
            self._is_finished = True
            self._stop()

    def take(self) -> Prefetched:
        """Only for the process's first round."""
        self.finish()
        received, self._received = self._received, NOTHING
        return received


def on_all_receivers(group: Group, prefetched: Prefetched) -> dict[str, int]:
    """All ranks call this. Returns the bytes of each tensor that the source need not send."""
    round = group.signals.round
    if group.on_gpu or not round.receivers:
        return {}
    said = group.gather([prefetched.token, prefetched.nbytes])
    tokens, held = zip(*(said[rank] for rank in round.receivers), strict=True)
    if set(tokens) != {said[round.source][0]}:
        return {}
    return {name: min(one.get(name, 0) for one in held) for name in held[0]}
