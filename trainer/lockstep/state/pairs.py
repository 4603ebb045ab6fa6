"""The traffic between ranks and the holders of their second copies."""

import contextlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from lockstep.collectives import waits
from lockstep.state import packing

Tree = dict[str, Any]

_PIECE_BYTES = 16 * 1024 * 1024
# Copying such pieces into one message is faster than sending each.
_SMALL_BYTES = 128 * 1024


class Peers(Protocol):
    """The default process group, as one rank sees it."""

    rank: int
    size: int
    device: torch.device

    def waiting(self) -> contextlib.AbstractContextManager[object]: ...
    def gather(self, value: Any) -> list[Any]: ...


def _batches(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    flat = (tensor.reshape(-1).view(torch.uint8) for tensor in tensors if tensor.numel())
    return packing.in_batches((piece for t in flat for piece in t.split(_PIECE_BYTES)), len)


def _messages(batch: list[Tensor]) -> list[list[Tensor]]:
    small = [piece for piece in batch if len(piece) < _SMALL_BYTES]
    return [[piece] for piece in batch if len(piece) >= _SMALL_BYTES] + [small] * bool(small)


def _joined(pieces: list[Tensor], device: torch.device) -> Tensor:
    moved = [piece if piece.device == device else piece.to(device) for piece in pieces]
    return torch.cat(moved) if moved[1:] else moved[0]


class Pairs:
    """Sends to this rank's holder while it receives from the ranks whose copies it holds."""

    def __init__(self, peers: Peers, holders: Mapping[int, int]) -> None:
        self._peers, self._holder = peers, holders.get(peers.rank)
        self.owners = [owner for owner, holder in holders.items() if holder == peers.rank]

    def swap(self, mine: Iterable[Tensor], theirs: Sequence[Iterable[Tensor]]) -> None:
        """Fills `theirs`: contiguous tensors for each owner. All may be on the host."""
        device = self._peers.device
        sent = [] if self._holder is None else _batches(tensor.contiguous() for tensor in mine)
        for out, *into in itertools.zip_longest(sent, *map(_batches, theirs), fillvalue=[]):
            expected = [
                (owner, pieces, _joined(pieces, device))
                for owner, batch in zip(self.owners, into, strict=True)
                for pieces in _messages(batch)
            ]
            calls = [dist.P2POp(dist.irecv, buffer, owner) for owner, _, buffer in expected]
            calls += [
                dist.P2POp(dist.isend, _joined(p, device), self._holder) for p in _messages(out)
            ]
            with self._peers.waiting():
                waits.wait(*dist.batch_isend_irecv(calls))
                waits.synchronize(calls[0].tensor)
            for _, pieces, buffer in expected:
                if buffer is not pieces[0]:
                    for piece, data in zip(
                        pieces, buffer.split(list(map(len, pieces))), strict=True
                    ):
                        piece.copy_(data)

    def swap_trees(self, mine: Tree, device: torch.device) -> list[Tree]:
        """Each owner's tree, with its tensors on that device."""
        skeleton, tensors = packing.pack_compactly(mine)
        lengths = [torch.zeros(1, dtype=torch.int64) for _ in self.owners]
        self.swap([torch.tensor([len(skeleton)])], [[length] for length in lengths])
        skeletons = [torch.empty(int(length), dtype=torch.uint8) for length in lengths]
        data = torch.frombuffer(bytearray(skeleton), dtype=torch.uint8)
        self.swap([data], [[one] for one in skeletons])
        targets: list[list[Tensor]] = []

        def allocate(_: str, like: Tensor) -> Tensor:
            targets[-1].append(torch.empty(like.shape, dtype=like.dtype, device=device))
            return targets[-1][-1]

        trees = []
        for one in skeletons:
            targets.append([])
            trees.append(packing.unpack_compact(packing.raw_bytes(one), allocate))
        self.swap(tensors, targets)
        return trees

    def vote(self, flag: bool = False) -> bool:
        """A barrier, which says whether any rank has set its flag."""
        with self._peers.waiting():
            total = torch.full([1], float(flag), device=self._peers.device)
            waits.all_reduce(total)
            return bool(total.item())
