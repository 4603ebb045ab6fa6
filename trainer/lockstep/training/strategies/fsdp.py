"""Fully sharded data parallelism: each rank keeps some rows of every weight and of its moments."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import nn

from lockstep.collectives import waits
from lockstep.collectives.group import Group
from lockstep.collectives.place import Place, guard_collectives
from lockstep.errors import BadInput
from lockstep.recovery.outputs import Weights
from lockstep.state import packing
from lockstep.state.dtensors import DTensorSharding, ShardedModule
from lockstep.state.layouts import Sharded
from lockstep.training import export
from lockstep.training.learner import Learner
from lockstep.training.strategies.reducer import Reducer
from lockstep.training.strategies.strategy import Strategy

Result = TypeVar("Result")


class Fsdp(Strategy):
    """torch reduces the gradients in each backward pass. The reducer carries only the rest."""

    every_rank_trains = every_rank_evaluates = every_rank_scores = True

    def __init__(self, learner: Learner) -> None:
        super().__init__(learner)
        assert learner.root
        self._root = cast(Any, learner.root)
        self.views = {path: ShardedModule(module) for path, module in learner.modules.items()}
        self._sharding = DTensorSharding(self.views)
        self.layout = Sharded(self._sharding)
        self._used: set[nn.Parameter] = set()
        self._watched: set[nn.Parameter] = set()
        self._places = {
            shard: (module, name)
            for module in learner.model.modules()
            for name, shard in module.named_parameters(recurse=False)
        }
        for unit in self._root.units:
            shards = [shard for shard in unit.parameters() if shard in self._places]
            unit.register_forward_pre_hook(functools.partial(self._watch_use, shards))

    def _watch_use(self, shards: list[nn.Parameter], *_: object) -> None:
        """FSDP gives an unused weight a gradient of zeros, for which weight decay would apply."""
        for shard in (one for one in shards if one not in self._watched):
            whole = getattr(*self._places[shard])
            if whole.requires_grad and not packing.is_dtensor(whole):
                whole.register_post_accumulate_grad_hook(lambda _, one=shard: self._used.add(one))
                self._watched.add(shard)

    def begin_round(self, group: Group) -> None:
        super().begin_round(group)
        guard_collectives(group.waiting)

    def begin_step(self) -> None:
        super().begin_step()
        self._used.clear()

    def make_reducer(self) -> Reducer:
        learner, group = self._learner, self._group
        return Reducer(
            [],
            learner.buffers,
            group,
            overlap=False,
            names=list(learner.counters.metrics),
            shards=learner.parameters,
            used_shards=self._used,
            replicas=group.size // self._sharding.among(Place()).ranks,
        )

    def model_for(self, *, is_stand_in: bool) -> Callable[..., Any]:
        self._mark_stand_in(is_stand_in)
        return self._learner.model  # its blocks are compiled one by one

    def with_weights(self, function: Callable[[], Result]) -> Result:
        try:
            result: Result = self._root(function)
        except RuntimeError as error:
            if "mixed torch.Tensor and DTensor" not in str(error):
                raise
            raise BadInput(
                "the model uses a block's weights without calling that block, so fsdp has not"
                " gathered them: name larger blocks in spec.train.strategy.wrap"
            ) from error
        if not torch.is_grad_enabled():
            self._root.reshard()
        return result

    def backward(self, loss: torch.Tensor, share: float, *, is_last: bool) -> None:
        super().backward(loss, share, is_last=is_last)
        self._group.heartbeat.beat()

    def align_replicas(self, group: Group) -> None:
        for shard in (one for view in self.views.values() for one in view.shards.values()):
            mesh, rows = shard.device_mesh, packing.local(shard).detach()
            if mesh.ndim > 1 and rows.numel():
                with group.waiting():
                    waits.wait(
                        dist.broadcast(rows, group=mesh.get_group(0), group_src=0, async_op=True)
                    )

    def exported_weights(self) -> Weights:
        return export.gather_to_file(self._learner.exported_model.state_dict(), self._group)
