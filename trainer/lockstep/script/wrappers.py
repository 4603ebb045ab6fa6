"""Finds a script's DDP wrappers, and makes a restarted one sum as the one before it did."""

import gc
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parallel import DistributedDataParallel

from lockstep.script.peers import size
from lockstep.state import frozen

_HAS_INIT_SYNC = "init_sync" in inspect.signature(DistributedDataParallel).parameters

awaits_restore = False
"""Set while a framework wraps a model whose weights are about to be replaced."""


def before_wrapping(module: nn.Module, options: dict[str, Any]) -> dict[str, Any]:
    """The options for a new wrapper, which is about to give every rank the weights of rank 0."""
    if awaits_restore and _HAS_INIT_SYNC:
        return options | {"init_sync": False}
    frozen.note_as_built(module)
    return options


def wrappers_of(given: Sequence[nn.Module]) -> list[DistributedDataParallel]:
    """Those around or within the modules, in an order that is the same on every rank."""
    within = [[m for m in one.modules() if isinstance(m, DistributedDataParallel)] for one in given]
    found = [wrapper for wrappers in within for wrapper in wrappers]
    if size() > 1 and not all(within):
        # By type: `isinstance` would wake every lazy object in the process.
        found += [o for o in gc.get_objects() if issubclass(type(o), DistributedDataParallel)]
    order = {id(p): n for n, p in enumerate(p for one in given for p in one.parameters())}
    positions = {w: min(order.get(id(p), len(order)) for p in w.parameters()) for w in found}
    return sorted((w for w in positions if positions[w] < len(order)), key=positions.__getitem__)


def keep_alike(found: Sequence[DistributedDataParallel], module: nn.Module) -> bool:
    """Whether those wrappers average all the module's gradients over all ranks."""
    reduced = {
        id(parameter)
        for wrapper in found
        if wrapper.process_group.size() == size()
        for name, parameter in wrapper.module.named_parameters()
        if name not in wrapper.parameters_to_ignore
    }
    trained = {id(one) for one in module.parameters() if one.requires_grad}
    return bool(trained) and trained <= reduced


def pin_buckets(wrapper: Any) -> None:
    """DDP regroups its buckets after its first backward pass, so a process's first step would sum
    in another order than the later ones. This makes that pass a dummy, with no forward pass.
    """
    if size() < 3 or wrapper.find_unused_parameters or wrapper._has_rebuilt_buckets:
        return  # two ranks' sum has no order, and the others never regroup again
    named, ignored = wrapper.module.named_parameters(), wrapper.parameters_to_ignore
    parameters = [one for name, one in named if one.requires_grad and name not in ignored]
    is_sparse = any(getattr(module, "sparse", False) is True for module in wrapper.modules())
    if wrapper.static_graph or is_sparse or any(p.grad is not None for p in parameters):
        wrapper.reducer._push_all_rebuilt_params()
    else:
        wrapper.reducer.prepare_for_backward([])
        with torch.enable_grad():
            # Gradients arrive in reverse, as in most models, so the buckets still overlap well.
            torch.stack([p.sum().real.float() for p in parameters]).sum().backward()
        for parameter in parameters:
            parameter.grad = None
    wrapper._has_rebuilt_buckets = wrapper.reducer._rebuild_buckets()


def has_only_statistics(wrapper: DistributedDataParallel) -> bool:
    """Whether norm statistics are all the buffers that it broadcasts before each forward pass."""
    holders = [one for one in wrapper.modules() if one._buffers]
    is_broadcast = wrapper.broadcast_buffers and not wrapper.parameters_to_ignore
    return bool(is_broadcast and holders) and all(isinstance(one, _NormBase) for one in holders)


class LocalBroadcast:
    """Spares DDP its broadcast of norm statistics, which every rank has from the last exchange.

    No training pass reads running statistics, so rank 0's come out the same either way.
    """

    def __init__(
        self, wrapper: DistributedDataParallel, take_rank_zeros: Callable[[], None]
    ) -> None:
        self._take_rank_zeros = take_rank_zeros
        self.is_fresh = False
        """No forward pass has run since the ranks exchanged their states."""
        wrapper.register_forward_pre_hook(self._before_forward)

    def _before_forward(self, wrapper: Any, _: Any) -> None:
        if self.is_fresh and wrapper.training and wrapper.require_forward_param_sync:
            wrapper.require_forward_param_sync = False
            self._take_rank_zeros()
        self.is_fresh = False
