"""Splits a state into what is saved once and one rank's part, and joins it at any world size."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lockstep.collectives.place import Place
from lockstep.errors import BadInput
from lockstep.state import packing
from lockstep.state.layouts import Layout, PerRank, Rows, Sharded
from lockstep.state.snapshot import RowRange

Tree = dict[str, Any]

# A recipe's checkpoints of formats 1 and 2 have their rows in blocks of this size.
_BLOCK_ROWS = 16384


class ReadPart(Protocol):
    """Gives the part that a rank saved, or only those of its tensors that are asked for."""

    def __call__(self, rank: int, only: Callable[[str], bool] = ...) -> Tree: ...


class _Block(NamedTuple):
    """Some rows of the tensor `name`, which a part holds under `key`."""

    key: str
    name: str
    rows: range


def rows_of(layouts: Mapping[str, Layout]) -> Rows | None:
    return next((one.rows for one in layouts.values() if isinstance(one, Sharded)), None)


class Split(NamedTuple):
    """One rank's state, in two. Both share their tensors with it."""

    common: Tree
    """What all ranks hold alike, with an empty tensor for each shard."""
    own: Tree
    rows: dict[str, RowRange]
    """Of the shards in `own`."""


def split(tree: Tree, layouts: Mapping[str, Layout], place: Place) -> Split:
    own = {name: tree[name] for name, layout in layouts.items() if isinstance(layout, PerRank)}
    common = {name: item for name, item in tree.items() if name not in own}
    parts: Tree = {"ranks": place.ranks, "perRank": list(own)}
    ranges: dict[str, RowRange] = {}
    if (rows := rows_of(layouts)) is None:
        return Split(common | {"parts": parts}, own, ranges)
    rows.check(None)
    place = rows.among(place)
    parts |= {"ranks": place.ranks, "rows": {}, "chunked": rows.is_chunked, "unblocked": True}

    def take_rows(name: str, tensor: Tensor) -> Tensor:
        if not (total := rows.total(tensor)):
            return tensor
        parts["rows"][name] = total
        shard = packing.local(tensor).detach()
        for block in _blocks(parts, place.rank, name):
            own[name] = shard[: len(block.rows)]
            ranges[name] = RowRange(block.rows.start, total)
        return shard[:0]

    sharded = {name: tree[name] for name, one in layouts.items() if isinstance(one, Sharded)}
    return Split(common | packing.map_tensors(sharded, take_rows) | {"parts": parts}, own, ranges)


def as_one_part(tree: Tree, whole: Mapping[str, Tensor]) -> Tree:
    """An unsharded state as a common one, whose only part holds the tensors named in `whole`."""

    def empty(name: str, tensor: Tensor) -> Tensor:
        like = whole.get(name)
        return tensor if like is None else torch.empty(0, *like.shape[1:], dtype=like.dtype)

    totals = {name: len(like) for name, like in whole.items()}
    parts = {"ranks": 1, "rows": totals, "unblocked": True}
    return dict(packing.map_tensors(tree, empty)) | {"parts": parts}


def join(common: Tree, layouts: Mapping[str, Layout], place: Place, read: ReadPart) -> Tree:
    if (parts := common.get("parts")) is None:
        return common
    rows = rows_of(layouts)
    place = rows.among(place) if rows else place
    if "rows" not in parts:
        # Where every rank must now hold the same, all take the writer's.
        is_per_rank = any(isinstance(layout, PerRank) for layout in layouts.values())
        return common | read(place.rank % parts["ranks"]) if is_per_rank else common
    if rows:
        rows.check(set(parts["rows"].values()))
    elif not parts.get("chunked"):
        raise BadInput(
            "the checkpoint has sharded weights, and the model has none:"
            " restore the recipe's code, or use a new folder"
        )
    return put_rows_together(common, rows, place, read)


def put_rows_together(common: Tree, rows: Rows | None, place: Place, read: ReadPart) -> Tree:
    """With no `rows`, each tensor is whole."""
    parts = common["parts"]
    share = (place.chunk_of if rows.is_chunked else place.rows_of) if rows else range
    found = _read_rows(common, {name: share(n) for name, n in parts["rows"].items()}, read)

    def put_rows(name: str, like: Tensor) -> Tensor:
        mine = found.pop(name, like)
        total = parts["rows"].get(name)
        return rows.for_loading(mine, total) if rows and total else mine

    tree = dict(packing.map_tensors(common, put_rows))
    if names := parts.get("perRank"):
        part = read(
            place.rank % parts["ranks"],
            lambda name: name.partition("/")[0] in names and name[-1] != "]",
        )
        tree |= {name: part[name] for name in names if name in part}
    return tree


def _read_rows(common: Tree, wanted: Mapping[str, range], read: ReadPart) -> dict[str, Tensor]:
    parts, likes, result = common["parts"], packing.tensors_of(common), dict[str, Tensor]()

    def nbytes(block: _Block) -> int:
        like = likes[block.name]
        return len(block.rows) * math.prod(like.shape[1:]) * like.element_size()

    def keep(block: _Block, tensor: Tensor) -> None:
        name, mine, start = block.name, wanted[block.name], block.rows.start
        if block.rows == mine:
            result[name] = tensor
            return
        if name not in result:
            result[name] = torch.empty(len(mine), *tensor.shape[1:], dtype=tensor.dtype)
        rows = tensor[max(mine.start - start, 0) : mine.stop - start]
        result[name][max(start - mine.start, 0) :][: len(rows)] = rows

    for rank in range(parts["ranks"]):
        overlapping = (
            block
            for name, mine in wanted.items()
            for block in _blocks(parts, rank, name)
            if max(block.rows.start, mine.start) < min(block.rows.stop, mine.stop)
        )
        for batch in packing.in_batches(overlapping, nbytes):
            found = read(rank, {block.key for block in batch}.__contains__)
            for block in batch:
                keep(block, found[block.key])
    return result


def _blocks(parts: Tree, rank: int, name: str) -> list[_Block]:
    place, total = Place(rank, parts["ranks"]), parts["rows"][name]
    rows = place.chunk_of(total) if parts.get("chunked") else place.rows_of(total)
    if parts.get("unblocked"):
        return [_Block(name, name, rows)] if rows else []
    blocks = (rows[start : start + _BLOCK_ROWS] for start in range(0, len(rows), _BLOCK_ROWS))
    return [_Block(f"{name}[{block.start}:{block.stop}]", name, block) for block in blocks]
