"""The pieces of a sharded state that agents hold between rounds, and how a new rank reads them."""

import contextlib
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from lockstep.collectives.place import Place
from lockstep.state import packing, snapshot
from lockstep.state.registry import Registry
from lockstep.state.replay import Replay

Tree = dict[str, Any]
Version = tuple[int, bool | None]
"""The step, and whether it has been evaluated. None if that makes no difference to the shards."""

NEXT_STEP = "nextStep"
"""The key of a part under which it has the optimizer's next step, as `Replay` records it."""
COPIES_STATE = "copiesState"
"""The key of a common state that is true if gradients were not enough for the second copy."""
_STEP = "atStep"
_TIMEOUT_SECONDS = 10


class Piece(NamedTuple):
    """What is common to all ranks, or the part that has one shard."""

    version: Version
    shard: int | None
    shards: int
    tree: Tree
    trusts_replay: bool = False
    is_replayed: bool = False
    is_primary: bool = False

    def append_to(self, file: Any, after_tensor: Callable[[], None]) -> Tree:
        """Returns the fields of a `protocol.messages.Section` that a rank knows."""
        step, evaluated = self.version
        offset, nbytes = snapshot.append(file, self.tree | {_STEP: step}, after_tensor)
        about = {
            "step": step,
            "evaluated": evaluated,
            "shard": self.shard,
            "shards": self.shards,
            "isPrimary": self.is_primary,
        }
        replay = {"trustsReplay": self.trusts_replay, "isReplayed": self.is_replayed}
        return (
            about
            | replay
            | {"hasNextStep": NEXT_STEP in self.tree, "offset": offset, "nbytes": nbytes}
        )


def read(
    common: Mapping[str, Any],
    parts: Sequence[Mapping[str, Any]],
    registry: Registry,
    place: Place,
    replay: tuple[Replay | None, torch.device],
) -> Tree:
    """This rank's state, from sections at any agents. Raises OSError if one of those fails."""
    with contextlib.ExitStack() as connections:
        shared = _open(common, connections).read()
        step, readers, stepped = shared.pop(_STEP), dict[int, snapshot.Reader](), dict[int, Tree]()

        def read_part(rank: int, only: Callable[[str], bool] = lambda _: True) -> Tree:
            if rank not in readers:
                readers[rank] = _open(parts[rank], connections)
            if readers[rank].outline[_STEP] == step:
                return readers[rank].read(only)
            if rank not in stepped:
                stepped.clear()
                stepped[rank] = _take_next_step(readers[rank].read(), *replay)
            return stepped[rank]

        state = registry.join(shared, place, read_part)
    return {key: value for key, value in state.items() if key not in (_STEP, "parts")}


def _take_next_step(part: Tree, replay: Replay | None, device: torch.device) -> Tree:
    assert replay
    step = part.pop(NEXT_STEP)
    part = packing.map_tensors(part, packing.once_if_tied(lambda _, tensor: tensor.to(device)))
    replay.apply(step, part, device)
    return dict(packing.map_tensors(part, lambda _, tensor: tensor.cpu()))


def _open(section: Mapping[str, Any], connections: contextlib.ExitStack) -> snapshot.Reader:
    """`agent.state_server` is the other end."""
    address = section["host"], section["port"]
    connection = connections.enter_context(socket.create_connection(address, _TIMEOUT_SECONDS))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    answers = connections.enter_context(connection.makefile("rb"))

    def fill(offset: int, memories: list[memoryview]) -> None:
        start, length = section["offset"] + offset, sum(map(len, memories))
        connection.sendall(f"{section['token']} {start} {length}\n".encode())
        if any(answers.readinto(memory) != len(memory) for memory in memories):
            raise ConnectionError("Connection closed by peer")

    return snapshot.Reader(fill)
