"""Shards a recipe's modules with torch's `fully_shard`, one block at a time."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from lockstep.collectives import direct, waits
from lockstep.collectives.group import Group
from lockstep.errors import BadInput
from lockstep.nn.margin_head import heads_in
from lockstep.recipe import Recipe
from lockstep.training.materialize import Materializer, modules_of
from lockstep.training.strategies import blocks
from lockstep.training.tokens import TokenRecipe
from lockstep_api.train import Train

Result = TypeVar("Result")

_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}
will_be_sharded = ContextVar("will_be_sharded", default=False)
"""For a built-in recipe, which must then not copy its whole model."""


@contextlib.contextmanager
def announced(train: Train) -> Iterator[None]:
    token = will_be_sharded.set(train.strategy.name == "fsdp")
    try:
        yield
    finally:
        will_be_sharded.reset(token)


class Root(nn.Module):
    """FSDP's root. It runs a function, so a loss may use any part of the model outside a block."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        super().__init__()
        self.held = nn.ModuleList(modules)

    def forward(self, function: Callable[[], Result]) -> Result:
        return function()

    @property
    def units(self) -> list[Any]:
        return [module for module in self.modules() if isinstance(module, FSDPModule)]


def shards_among(ranks: int, wanted: int | None) -> int:
    """The smallest group that divides the ranks, and gives none a larger share than was planned."""
    return next(n for n in range(min(wanted or ranks, ranks), ranks + 1) if ranks % n == 0)


def shard(recipe: Recipe, captured: Iterable[object], train: Train, group: Group) -> Root:
    """With every module that is part of the state, since a moving average mixes their weights."""
    root = Root(
        dict.fromkeys([*modules_of(recipe), *(m for m in captured if isinstance(m, nn.Module))])
    )
    _check(root, recipe, train)
    sharder = _Sharder(train, group, recipe.dtype if isinstance(recipe, TokenRecipe) else None)
    for module in root.held:
        materializer = Materializer(module, train.seed, group.device)
        materializer.keeps_values = group.signals.round.state is None
        chosen = set(blocks.choose(module, train.strategy.wrap))
        materializer.fill_all(functools.partial(sharder.shard_if_among, chosen))
    sharder.shard(root, MixedPrecisionPolicy())
    return root


def _check(root: Root, recipe: Recipe, train: Train) -> None:
    if heads_in(root):
        raise BadInput("a ShardedMarginHead splits its own weights: use the ddp strategy with it")
    for name, parameter in recipe.model.named_parameters():
        if not parameter.dim():
            raise BadInput(f"fsdp cannot shard {name}, which is a scalar: give it the shape [1]")
    if any(getattr(module, "sparse", False) is True for module in root.modules()):
        raise BadInput("fsdp needs dense gradients: remove sparse=True from the model's embeddings")
    blocks.check(recipe.model, train.strategy.wrap)


class _Sharder:
    def __init__(self, train: Train, group: Group, dtype: torch.dtype | None) -> None:
        self._train, self._group, self._dtype = train, group, dtype
        self._mesh = self._new_mesh()

    def _new_mesh(self) -> DeviceMesh:
        group = self._group
        shards = shards_among(group.size, self._train.strategy.shard_ranks)
        if shards == group.size:
            return init_device_mesh(group.device.type, (shards,))
        with group.waiting():
            shape, names = (group.size // shards, shards), ("replicate", "shard")
            mesh = init_device_mesh(group.device.type, shape, mesh_dim_names=names)
        for ranks in mesh.get_all_groups():
            c10d._set_pg_timeout(waits.NEVER, ranks)
        return mesh

    def shard_if_among(self, chosen: set[nn.Module], block: nn.Module) -> None:
        self._group.keep_alive()
        if block not in chosen or isinstance(block, FSDPModule):
            return
        if self._train.compile:
            block.forward = torch.compile(block.forward)
        if self._train.strategy.activation_checkpointing:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        # Batch norm needs its weights in the type of its running statistics.
        has_statistics = any(getattr(m, "running_mean", None) is not None for m in block.modules())
        half = None if has_statistics else _HALF.get(self._train.precision)
        self.shard(block, MixedPrecisionPolicy(half, half and torch.float32))

    def shard(self, module: nn.Module, precision: MixedPrecisionPolicy) -> None:
        group = self._group
        for weight in module.parameters():
            if type(weight) is nn.Parameter:
                is_cast = self._dtype and weight.is_floating_point()
                weight.data = weight.data.to(self._dtype if is_cast else weight.dtype).contiguous()
        unit: Any = fully_shard(module, mesh=self._mesh, mp_policy=precision)
        # The loss is weighted already, so the gradients are summed.
        unit.set_force_sum_reduction_for_comms(True)
        unit.set_gradient_divide_factor(1.0)
        if hasattr(unit, "set_reduce_scatter_unused_params"):  # since torch 2.13
            unit.set_reduce_scatter_unused_params(True)
        if not group.on_gpu:
            unit.set_custom_all_gather(direct.AllGather(group))
            unit.set_custom_reduce_scatter(direct.ReduceScatter(group))
            unit.set_all_reduce_hook(lambda _: group.heartbeat.beat())
