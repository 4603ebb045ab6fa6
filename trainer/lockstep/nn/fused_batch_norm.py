"""Synchronised batch norm on GPUs, with the kernels behind torch's own `SyncBatchNorm`.

That class cannot serve: its collectives bypass the round's abort, it has no stand-in batches, and
it makes the host wait in every layer.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from lockstep.collectives.place import Place

_CHANNELS_LAST = (torch.channels_last, torch.channels_last_3d)


def _dense(x: Tensor) -> Tensor:
    return x if any(x.is_contiguous(memory_format=f) for f in _CHANNELS_LAST) else x.contiguous()


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        layer: _BatchNorm,
        counts: bool,
    ) -> Tensor:
        x, channels, place = _dense(x), x.shape[1], Place(dist.get_rank(), dist.get_world_size())
        mean, invstd = torch.batch_norm_stats(x, layer.eps)
        # The kernel that merges the rows can take a count of 0, except in the first. Rank 0's
        # share of a batch is never empty.
        count = mean.new_full((1,), x.numel() // channels * counts)
        rows = place.stack(torch.cat([mean, invstd, count]))
        means, invstds, sizes = (part.contiguous() for part in rows.split(channels, 1))
        sizes, tracked = sizes.view(-1), layer.running_mean
        mean, invstd = torch.batch_norm_gather_stats_with_counts(
            x,
            means,
            invstds,
            tracked,
            layer.running_var,
            _next_momentum(layer),
            layer.eps,
            sizes if tracked is None else sizes.to(tracked.dtype),
        )
        ctx.save_for_backward(x, weight, mean, invstd, sizes.int())
        ctx.place, ctx.counts = place, counts
        return torch.batch_norm_elemt(x, weight, bias, mean, invstd, layer.eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, invstd, sizes = ctx.saved_tensors
        gradient, needed = _dense(gradient), ctx.needs_input_grad[:3]
        *sums, of_weight, of_bias = torch.batch_norm_backward_reduce(
            gradient, x, mean, invstd, weight, *needed
        )
        of_x = None
        if needed[0]:
            total, moment = ctx.place.sum(torch.stack(sums))
            scale = None if weight is None else weight.to(mean.dtype)
            of_x = torch.batch_norm_backward_elemt(
                gradient, x, mean, invstd, scale, total, moment, sizes
            )
            if not ctx.counts:
                of_x.zero_()
        return of_x, of_weight if needed[1] else None, of_bias if needed[2] else None, None, None


def _next_momentum(layer: _BatchNorm) -> float:
    if (batches := layer.num_batches_tracked) is None:
        return 0
    batches += 1
    return 1 / float(batches) if layer.momentum is None else layer.momentum


def fused_batch_norm(layer: _BatchNorm, x: Tensor, *, counts: bool) -> Tensor:
    normalise: Callable[..., Tensor] = _Normalise.apply
    return normalise(x, layer.weight, layer.bias, layer, counts)
