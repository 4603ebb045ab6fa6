"""Puts one rank's state together from a stored one, at any number of ranks."""

from collections.abc import Callable
from functools import cache

from torch import Tensor

from lockstep.errors import Damaged
from lockstep.protocol.archive import Archive
from lockstep.state import formats, frozen, packing, resharding
from lockstep.state.frozen import LEFT_OUT
from lockstep.state.layouts import Sharding
from lockstep.state.placement import on_host
from lockstep.state.snapshot import Only, Tree, everything


class StoredState:
    """Snapshots at agents, or a checkpoint's files."""

    def __init__(
        self,
        common: Archive,
        open_part: Callable[[int], Archive],
        open_frozen: Callable[[str], Archive],
    ) -> None:
        """`open_frozen` takes a file's path in the run's folder. Both may raise Damaged."""
        self._archive = common
        self._common = formats.open_state(common)
        self._open_frozen = open_frozen
        self._part = cache(lambda shard: formats.open_state(open_part(shard)))

    def read_part(self, rank: int, only: Only = everything) -> Tree:
        try:
            return self._part(rank).read(only)
        except Damaged as damage:
            raise Damaged(f"part {rank}: {damage}") from None

    def read_frozen(self, name: str, total: int) -> Tensor:
        path = frozen.path_of(name, total)
        try:
            archive = self._archive if path in self._archive else self._open_frozen(path)
            data = archive.open(path).read()
        except Damaged:
            data = b""
        try:
            tensor: Tensor = packing.from_bytes(data)
            if frozen.checksum(tensor) == total:
                return tensor
        except Exception:  # whatever torch makes of a damaged file
            pass
        raise Damaged(f"the frozen {name} now has other values, and {path} is missing or damaged")

    def read_common(
        self, sharding: Sharding | None, *, is_per_rank: bool, allocate: packing.Visit = on_host
    ) -> tuple[Tree, resharding.ReadPart]:
        """For a state of that layout: what to join, and how to read the parts that go with it."""
        sources = [self._common]
        parts = self._common.outline.get("parts", {})
        is_split = "rows" in parts or resharding.PART_OF_RANK in parts
        if parts.get("perRank") and not (is_split or is_per_rank):
            sources.insert(0, self._part(0))  # all ranks now hold the same, and take the first's

        def read(only: Only, allocate: packing.Visit = on_host) -> Tree:
            return {k: v for source in sources for k, v in source.read(only, allocate).items()}

        whole: dict[str, Tensor] = {}
        if sharding and not is_split:
            whole = sharding.to_split(packing.tensors_of(read(lambda _: False)))
        if not whole:
            return read(everything, allocate), self.read_part

        # The state was not sharded and the model is, so each rank reads the weights in turn.
        state = read(lambda name: name not in whole)
        listed = state.pop(LEFT_OUT, {})
        others = {name: file for name, file in listed.items() if name not in whole}

        def read_rows(rank: int, only: Only = everything) -> Tree:
            in_files = (name for name in listed.keys() - others.keys() if only(name))
            return packing.tensors_of(read(only)) | {
                n: self.read_frozen(*listed[n]) for n in in_files
            }

        return resharding.as_one_part(state, whole) | {LEFT_OUT: others}, read_rows
