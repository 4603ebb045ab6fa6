"""DDP goes on with rank 0's buffers, so they must reach the others before rank 0 can die."""

from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parallel import DistributedDataParallel


class BufferSync:
    """Broadcasts a wrapper's buffers before the update, where DDP waits for the next step."""

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self._wrapper, ignored = wrapper, wrapper.parameters_to_ignore
        self._places = [
            (module._buffers, name)
            for prefix, module in wrapper.module.named_modules()
            for name in module._buffers
            if name not in module._non_persistent_buffers_set
            and f"{prefix}.{name}".removeprefix(".") not in ignored
        ]
        self._is_fresh = False
        if all(isinstance(one, _NormBase) for one in wrapper.modules() if one._buffers):
            wrapper.register_forward_pre_hook(self._spare_second_broadcast)

    def _spare_second_broadcast(self, wrapper: Any, _: Any) -> None:
        """No training pass reads running statistics, whatever has become of them since."""
        if self._is_fresh and wrapper.training:
            wrapper.require_forward_param_sync = False
        self._is_fresh = False

    def run(self) -> None:
        found = (buffers[name] for buffers, name in self._places)
        # Through `.data`, since a backward pass that is still to come may have saved a buffer.
        # The widest first, so that each starts at a multiple of its element's size.
        buffers = sorted((b.data for b in found if b is not None), key=lambda b: -b.element_size())
        if not buffers:
            return
        flat = torch.cat([buffer.reshape(-1).view(torch.uint8) for buffer in buffers])
        group = self._wrapper.process_group
        dist.broadcast(flat, group=group, group_src=0)
        if group.rank():
            for buffer, data in zip(buffers, flat.split([b.nbytes for b in buffers]), strict=True):
                buffer.copy_(data.view(buffer.dtype).view(buffer.shape))
        self._is_fresh = True
