"""What layers and optimizers need for parameters whose rows are split over the ranks."""

from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lockstep.collectives.place import Place, sum_over_ranks
from lockstep.state.dtensors import place_of
from lockstep.state.packing import is_dtensor

Function = TypeVar("Function", bound=Callable[..., object])

_SPLIT = "_lockstep_split"


def uncompiled(function: Function) -> Function:
    """For a layer that waits for other ranks. A compiled graph could not give that wait up."""
    disable: Callable[[Function], Function] = torch.compiler.disable
    return disable(function)


def mark_as_shard(parameter: Tensor, place: Place) -> None:
    setattr(parameter, _SPLIT, place.ranks > 1)


def global_norms(parameter: Tensor, *tensors: Tensor) -> list[Tensor]:
    """The norms that `tensors`, each laid out like `parameter`, have over all shards."""
    norms = [torch.linalg.vector_norm(tensor) for tensor in tensors]
    if not (is_dtensor(parameter) or getattr(parameter, _SPLIT, False)):
        return norms
    squares = torch.stack(norms).square()
    if is_dtensor(parameter):  # under hybrid sharding several ranks hold each shard
        squares /= dist.get_world_size() // place_of(parameter).ranks
    sum_over_ranks(squares, verify=True)
    return list(squares.sqrt())
