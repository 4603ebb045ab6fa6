"""Spares DDP its broadcast of norm statistics, which every rank has from the last commit anyway."""

from collections.abc import Callable
from typing import Any

from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parallel import DistributedDataParallel


def has_only_statistics(wrapper: DistributedDataParallel) -> bool:
    """Whether those are all the buffers that it broadcasts before each forward pass."""
    holders = [one for one in wrapper.modules() if one._buffers]
    is_broadcast = wrapper.broadcast_buffers and not wrapper.parameters_to_ignore
    return bool(is_broadcast and holders) and all(isinstance(one, _NormBase) for one in holders)


class LocalBroadcast:
    """No training pass reads running statistics, so rank 0's come out the same either way."""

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
