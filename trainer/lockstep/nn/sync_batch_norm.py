"""Batch norm over the samples of all ranks. Unlike torch's, it trains on CPUs and empty shards."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from lockstep.collectives.place import sum_over_ranks
from lockstep.nn.fused_batch_norm import fused_batch_norm
from lockstep.nn.shards import uncompiled

_REPLACED = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.to(like.dtype).view(-1, *[1] * (like.dim() - 2))


def _other_dimensions(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float, counts: bool) -> tuple[Tensor, ...]:
        # In float64, where the mean of squares minus the squared mean loses nothing that matters.
        variance, mean = (t.double() for t in torch.var_mean(x, _other_dimensions(x), correction=0))
        sums = torch.stack([torch.ones_like(mean), mean, variance + mean**2])
        sums *= x.numel() // x.shape[1] * counts
        sum_over_ranks(sums)
        count, mean = sums[0], sums[1] / sums[0]
        variance = (sums[2] / count - mean**2).clamp(min=0)
        scale = _per_channel((variance + eps).rsqrt(), x)
        normal = (x - _per_channel(mean, x)) * scale
        unbiased = variance * count / (count - 1).clamp(min=1)
        ctx.save_for_backward(normal, scale * counts, count)
        ctx.mark_non_differentiable(mean, unbiased)
        return normal, mean, unbiased

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *unused: Tensor) -> tuple[Tensor, None, None]:
        normal, scale, count = ctx.saved_tensors
        dimensions = _other_dimensions(normal)
        sums = torch.stack([gradient.sum(dimensions), (gradient * normal).sum(dimensions)]).double()
        sum_over_ranks(sums)
        shift, tilt = (_per_channel(total / count, normal) for total in sums)
        return (gradient - shift - normal * tilt) * scale, None, None


class SyncBatchNorm(_BatchNorm):
    """Takes the place of torch's batch-norm classes under `spec.train.syncBatchNorm`."""

    stand_in = False
    """The batch only keeps this rank in step with the others, and counts for nothing."""

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"batch norm needs at least 2 dimensions, not {input.dim()}")

    @uncompiled
    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and dist.is_initialized()):
            return super().forward(input)
        self._check_input_dim(input)
        if input.is_cuda:
            return fused_batch_norm(self, input, counts=not self.stand_in)
        x = input.to(torch.promote_types(input.dtype, torch.float32))
        normalise: Callable[..., tuple[Tensor, ...]] = _Normalise.apply
        output, mean, variance = normalise(x, self.eps, not self.stand_in)
        self._track(mean, variance)
        if self.weight is not None:
            output = output * _per_channel(self.weight, x)
        if self.bias is not None:
            output = output + _per_channel(self.bias, x)
        return output.to(input.dtype)

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        batches = self.num_batches_tracked
        if batches is None or self.running_mean is None or self.running_var is None:
            return
        batches += 1
        weight = 1 / batches if self.momentum is None else self.momentum
        self.running_mean += weight * (mean.to(self.running_mean) - self.running_mean)
        self.running_var += weight * (variance.to(self.running_var) - self.running_var)


def synchronise_batch_norms(model: nn.Module) -> None:
    """In place, so that every reference to a layer and every name in the state dict holds."""
    for module in model.modules():
        if type(module) in _REPLACED:
            module.__class__ = SyncBatchNorm
