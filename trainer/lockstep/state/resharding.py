"""Splits a state into what is saved once and one rank's part, and joins it at any world size."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from lockstep.collectives.place import Place
from lockstep.errors import BadInput
from lockstep.state import packing
from lockstep.state.layouts import Layout, PerRank, Rows, Sharded

Tree = dict[str, Any]

# Rows are filed in blocks, so that after a resize a rank reads little more than its own.
_BLOCK_ROWS = 16384


class ReadPart(Protocol):
    """Gives the part that a rank saved, or only those of its tensors that are asked for."""

    def __call__(self, rank: int, only: Callable[[str], bool] = ...) -> Tree: ...


def _rows_of(layouts: Mapping[str, Layout]) -> Rows | None:
    return next((one.rows for one in layouts.values() if isinstance(one, Sharded)), None)


def split(tree: Tree, layouts: Mapping[str, Layout], place: Place) -> tuple[Tree, Tree]:
    """The common state keeps the writer's per-rank items, and an empty tensor for each shard."""
    own = {name: tree[name] for name, layout in layouts.items() if isinstance(layout, PerRank)}
    if (rows := _rows_of(layouts)) is None:
        return tree | {"parts": {"ranks": place.ranks}}, own
    rows.check(None)
    parts: Tree = {"ranks": place.ranks, "rows": {}} | ({"perRank": list(own)} if own else {})

    def take_rows(name: str, tensor: Tensor) -> Tensor:
        if not (total := rows.total(tensor)):
            return tensor
        parts["rows"][name], mine = total, place.rows_of(total)
        for block in _blocks(mine):
            own[_key(name, block)] = tensor[block.start - mine.start : block.stop - mine.start]
        return tensor[:0]

    sharded = {name: tree[name] for name, one in layouts.items() if isinstance(one, Sharded)}
    return tree | packing.map_tensors(sharded, take_rows) | {"parts": parts}, own


def join(common: Tree, layouts: Mapping[str, Layout], place: Place, read: ReadPart) -> Tree:
    if (parts := common.get("parts")) is None:
        return common
    earlier_rank = place.rank % parts["ranks"]
    if "rows" not in parts:
        # Where every rank must now hold the same, all take the writer's.
        is_per_rank = any(isinstance(layout, PerRank) for layout in layouts.values())
        return common | read(earlier_rank) if is_per_rank else common
    if (rows := _rows_of(layouts)) is None:
        raise BadInput(
            "the checkpoint has sharded weights, and the model has none:"
            " restore the recipe's code, or use a new folder"
        )
    rows.check(set(parts["rows"].values()))

    def put_rows(name: str, like: Tensor) -> Tensor:
        total = parts["rows"].get(name)
        return like if total is None else _read_rows(name, like, total, parts["ranks"], place, read)

    tree = dict(packing.map_tensors(common, put_rows))
    if names := parts.get("perRank"):
        part = read(earlier_rank, lambda name: name.partition("/")[0] in names and name[-1] != "]")
        tree |= {name: part[name] for name in names if name in part}
    return tree


def _read_rows(
    name: str, like: Tensor, total: int, saved_by: int, place: Place, read: ReadPart
) -> Tensor:
    mine = place.rows_of(total)
    result = torch.empty(len(mine), *like.shape[1:], dtype=like.dtype)
    for rank in range(saved_by):
        theirs = _blocks(Place(rank, saved_by).rows_of(total))
        wanted = {_key(name, b): b for b in theirs if b.start < mine.stop and mine.start < b.stop}
        found = read(rank, wanted.__contains__) if wanted else {}
        for key, block in wanted.items():
            rows = found[key][max(mine.start - block.start, 0) : mine.stop - block.start]
            result[max(block.start - mine.start, 0) :][: len(rows)] = rows
    return result


def _blocks(rows: range) -> list[range]:
    return [rows[start : start + _BLOCK_ROWS] for start in range(0, len(rows), _BLOCK_ROWS)]


def _key(name: str, block: range) -> str:
    return f"{name}[{block.start}:{block.stop}]"
