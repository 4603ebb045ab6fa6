"""Splits a state that no rank holds whole into what is common and one rank's part, and back."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from lockstep import packing
from lockstep.errors import BadInput
from lockstep.nn.shards import Place

if TYPE_CHECKING:
    from lockstep.training.state import TrainingState

# Rows are filed in blocks, so that after a resize a rank reads little more than its own.
_BLOCK_ROWS = 16384


class ReadPart(Protocol):
    def __call__(self, rank: int, only: Callable[[str], bool] = ...) -> dict[str, Any]: ...


def split(state: "TrainingState", place: Place) -> tuple[dict[str, Any], dict[str, Any]]:
    """Both share their tensors with the live state."""
    exported = state.export()
    if not state.heads:
        own = {key: value for key, value in exported.items() if key != "strategy"}
        return exported | {"parts": {"ranks": place.ranks}}, own
    state.heads.refuse_loose_copies(state.recipe)
    totals: dict[str, int] = {}
    blocks: dict[str, Tensor] = {}

    def take_rows(name: str, tensor: Tensor) -> Tensor:
        if not (total := state.heads.whole_rows(tensor, state.optimizer)):
            return tensor
        totals[name], rows = total, place.rows_of(total)
        for block in _blocks(rows):
            blocks[_key(name, block)] = tensor[block.start - rows.start : block.stop - rows.start]
        return tensor[:0]

    common = packing.map_tensors(exported, take_rows)
    return common | {"parts": {"ranks": place.ranks, "rows": totals}}, blocks


def join(
    state: "TrainingState", common: dict[str, Any], place: Place, read: ReadPart
) -> dict[str, Any]:
    """This rank's state. The checkpoint may come from any number of ranks."""
    if (parts := common.get("parts")) is None:
        return common
    if "rows" not in parts:
        return common | read(place.rank % parts["ranks"])
    if stray := set(parts["rows"].values()) - state.heads.class_counts:
        raise BadInput(
            f"the checkpoint has a sharded head of {min(stray)} classes, and the model has none:"
            " restore the recipe's code, or use a new folder"
        )

    def put_rows(name: str, like: Tensor) -> Tensor:
        if (total := parts["rows"].get(name)) is None:
            return like
        mine = place.rows_of(total)
        result = torch.empty(len(mine), *like.shape[1:], dtype=like.dtype)
        for rank in range(parts["ranks"]):
            theirs = _blocks(Place(rank, parts["ranks"]).rows_of(total))
            wanted = {
                _key(name, b): b for b in theirs if b.start < mine.stop and mine.start < b.stop
            }
            found = read(rank, wanted.__contains__) if wanted else {}
            for key, block in wanted.items():
                rows = found[key][max(mine.start - block.start, 0) : mine.stop - block.start]
                result[max(block.start - mine.start, 0) :][: len(rows)] = rows
        return result

    return dict(packing.map_tensors(common, put_rows))


def _blocks(rows: range) -> list[range]:
    return [rows[start : start + _BLOCK_ROWS] for start in range(0, len(rows), _BLOCK_ROWS)]


def _key(name: str, block: range) -> str:
    return f"{name}[{block.start}:{block.stop}]"
