"""Splits a state into what is saved once and one rank's part, and joins it at any world size.

The common state describes the parts under `parts`:

    ranks         how many parts there are
    perRank       the items that each part has whole
    partOfRank    which part each rank takes, if those items are opaque
    rows          by name, the first dimension of each split tensor. Its stand-in has the others
    cuts          by name, those of the tensors that are not simply split by rows
    coordinates   each part's place on each axis, if that is not simply its number
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lockstep.collectives.place import Place
from lockstep.errors import BadInput
from lockstep.state import packing
from lockstep.state.layouts import (
    BY_ROWS,
    Coordinates,
    Cuts,
    Layout,
    Opaque,
    PerRank,
    Sharded,
    Sharding,
)
from lockstep.state.snapshot import Chunk

Tree = dict[str, Any]
Box = tuple[range, ...]
"""The indices that a shard has in each dimension of its tensor."""

PART_OF_RANK = "partOfRank"
# A recipe's checkpoints of formats 1 and 2 have their rows in blocks of this size.
_BLOCK_ROWS = 16384


class ReadPart(Protocol):
    """Gives the part that a rank saved, or only those of its tensors that are asked for."""

    def __call__(self, rank: int, only: Callable[[str], bool] = ...) -> Tree: ...


class _Block(NamedTuple):
    """A box of the tensor `name`, which a part holds under `key`."""

    key: str
    name: str
    box: Box


def sharding_of(layouts: Mapping[str, Layout]) -> Sharding | None:
    found = (one.sharding for one in layouts.values() if isinstance(one, Sharded | Opaque))
    return next(found, None)


def box_of(shape: Sequence[int], cuts: Cuts, coordinates: Coordinates, *, is_chunked: bool) -> Box:
    box = list(map(range, shape))
    for dimension, axis in cuts:
        place = Place(*coordinates[axis])
        share = (place.chunk_of if is_chunked else place.rows_of)(len(box[dimension]))
        box[dimension] = box[dimension][share.start : share.stop]
    return tuple(box)


def _own_box(sharding: Sharding, place: Place, name: str, shape: Sequence[int]) -> Box:
    cuts, coordinates = sharding.cuts(name, shape), sharding.coordinates(place)
    return box_of(shape, cuts, coordinates, is_chunked=sharding.is_chunked)


class Split(NamedTuple):
    """One rank's state, in two. Both share their tensors with it."""

    common: Tree
    """What all ranks hold alike, with an empty tensor for each shard."""
    own: Tree
    chunks: dict[str, Chunk]
    """Of the shards in `own`."""


def split(tree: Tree, layouts: Mapping[str, Layout], place: Place) -> Split:
    own = {name: tree[name] for name, one in layouts.items() if isinstance(one, PerRank | Opaque)}
    common = {name: item for name, item in tree.items() if name not in own}
    parts: Tree = {"ranks": place.ranks, "perRank": list(own)}
    chunks: dict[str, Chunk] = {}
    if (sharding := sharding_of(layouts)) is None:
        return Split(common | {"parts": parts}, own, chunks)
    sharding.check(None)
    parts["ranks"] = sharding.among(place).ranks
    if any(isinstance(one, Opaque) for one in layouts.values()):
        parts[PART_OF_RANK] = sharding.part_of_each_rank
        return Split(common | {"parts": parts}, sharding.to_local(own), chunks)
    parts |= {"rows": {}, "cuts": {}, "chunked": sharding.is_chunked, "unblocked": True}
    if sharding.coordinates_of_parts:
        parts["coordinates"] = [list(map(tuple, one)) for one in sharding.coordinates_of_parts]

    def take_shard(name: str, tensor: Tensor) -> Tensor:
        if not (total := sharding.total(tensor)):
            return tensor
        shape, shard = (total, *tensor.shape[1:]), packing.local(tensor).detach()
        parts["rows"][name] = total
        if (cuts := sharding.cuts(name, shape)) != BY_ROWS:
            parts["cuts"][name] = cuts
        box = _own_box(sharding, place, name, shape)
        if shard.shape != _size(box):
            raise BadInput(
                f"{name} is not split as its weight is: create the optimizer's state in its first"
                " step, or use an optimizer such as SGD, Adam or AdamW"
            )
        if box[0]:
            own[name] = shard
            chunks[name] = Chunk(shape, [one.start for one in box])
        return shard.new_empty(0, *shape[1:])

    sharded = {name: tree[name] for name, one in layouts.items() if isinstance(one, Sharded)}
    return Split(common | packing.map_tensors(sharded, take_shard) | {"parts": parts}, own, chunks)


def as_one_part(tree: Tree, whole: Mapping[str, Tensor]) -> Tree:
    """An unsharded state as a common one, whose only part holds the tensors named in `whole`."""

    def empty(name: str, tensor: Tensor) -> Tensor:
        like = whole.get(name)
        return tensor if like is None else like.new_empty(0, *like.shape[1:], device="cpu")

    totals = {name: len(like) for name, like in whole.items()}
    parts = {"ranks": 1, "rows": totals, "unblocked": True}
    return dict(packing.map_tensors(tree, empty)) | {"parts": parts}


def join(common: Tree, layouts: Mapping[str, Layout], place: Place, read: ReadPart) -> Tree:
    if (parts := common.get("parts")) is None:
        return common
    sharding = sharding_of(layouts)
    if part_of_rank := parts.get(PART_OF_RANK):
        if len(part_of_rank) != place.ranks or sharding is None:
            raise BadInput(
                f"the saved state is spread over {len(part_of_rank)} ranks in a way that cannot be"
                f" split anew, and the job has {place.ranks}: run the same script on as many ranks"
                " as it had, or use a new folder"
            )
        return common | sharding.from_local(read(part_of_rank[place.rank]))
    if "rows" not in parts:
        # Where every rank must now hold the same, all take the writer's.
        is_per_rank = any(isinstance(layout, PerRank) for layout in layouts.values())
        part = (sharding.among(place) if sharding else place).rank % parts["ranks"]
        return common | read(part) if is_per_rank else common
    if sharding:
        sharding.check(set(parts["rows"].values()))
    elif not parts.get("chunked"):
        raise BadInput(
            "the checkpoint has sharded weights, and the model has none:"
            " restore the recipe's code, or use a new folder"
        )
    return put_together(common, sharding, place, read)


def put_together(common: Tree, sharding: Sharding | None, place: Place, read: ReadPart) -> Tree:
    """With no `sharding`, each tensor is whole."""
    parts, likes = common["parts"], packing.tensors_of(common)
    shapes = {name: (total, *likes[name].shape[1:]) for name, total in parts["rows"].items()}
    wanted = {
        name: _own_box(sharding, place, name, shape) if sharding else tuple(map(range, shape))
        for name, shape in shapes.items()
    }
    own_part = (sharding.among(place) if sharding else place).rank % parts["ranks"]
    found = _read_boxes(parts, likes, wanted, own_part, read)
    were_whole = sharding.to_split({n: likes[n] for n in likes.keys() - shapes}) if sharding else {}

    def put_shard(name: str, like: Tensor) -> Tensor:
        if sharding and name in were_whole:
            box = _own_box(sharding, place, name, like.shape)
            whole = tuple(map(range, like.shape))
            return sharding.for_loading(name, like[_within(box, whole)].clone(), like.shape)
        if name not in wanted:
            return like
        shard = found.pop(name) if name in found else like.new_empty(_size(wanted[name]))
        return sharding.for_loading(name, shard, shapes[name]) if sharding else shard

    tree = dict(packing.map_tensors(common, put_shard))
    if names := parts.get("perRank"):
        part = read(own_part, lambda name: name.partition("/")[0] in names and name[-1] != "]")
        tree |= {name: part[name] for name in names if name in part}
    return tree


def _size(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def _overlap(first: Box, second: Box) -> Box:
    pairs = zip(first, second, strict=True)
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)


def _within(inner: Box, outer: Box) -> tuple[slice, ...]:
    pairs = zip(inner, outer, strict=True)
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in pairs)


def _read_boxes(
    parts: Tree, likes: Mapping[str, Tensor], wanted: Mapping[str, Box], first: int, read: ReadPart
) -> dict[str, Tensor]:
    """It begins with the part `first`, and needs no other if the layout is as it was."""
    result: dict[str, Tensor] = {}
    lacking = {name: math.prod(_size(box)) for name, box in wanted.items()}
    seen: set[tuple[str, Box]] = set()

    def nbytes(block: _Block) -> int:
        return math.prod(_size(block.box)) * likes[block.name].element_size()

    def keep(block: _Block, tensor: Tensor) -> None:
        name, mine = block.name, wanted[block.name]
        shared = _overlap(block.box, mine)
        lacking[name] -= math.prod(_size(shared))
        seen.add((name, block.box))
        if block.box == mine:
            result[name] = tensor
            return
        if name not in result:
            result[name] = torch.empty(_size(mine), dtype=tensor.dtype, device="cpu")
        result[name][_within(shared, mine)] = tensor[_within(shared, block.box)]

    for part in (*range(first, parts["ranks"]), *range(first)):
        overlapping = [
            block
            for name, count in lacking.items()
            for block in (_blocks(parts, part, name, likes[name]) if count else ())
            if all(_overlap(block.box, wanted[name])) and (name, block.box) not in seen
        ]
        for batch in packing.in_batches(overlapping, nbytes):
            found = read(part, {block.key for block in batch}.__contains__)
            for block in batch:
                keep(block, found[block.key])
    return result


def _blocks(parts: Tree, part: int, name: str, like: Tensor) -> list[_Block]:
    shape = parts["rows"][name], *like.shape[1:]
    cuts = parts.get("cuts", {}).get(name, BY_ROWS)
    places = parts["coordinates"][part] if "coordinates" in parts else [Place(part, parts["ranks"])]
    rows, *rest = box = box_of(shape, cuts, places, is_chunked=bool(parts.get("chunked")))
    if parts.get("unblocked"):
        return [_Block(name, name, box)]
    blocks = (rows[start : start + _BLOCK_ROWS] for start in range(0, len(rows), _BLOCK_ROWS))
    return [_Block(f"{name}[{one.start}:{one.stop}]", name, (one, *rest)) for one in blocks]
