"""IR-Net's binary convolution (Qin et al., 2020)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def estimator_at(progress: float, first: float = 0.1, last: float = 10.0) -> tuple[float, float]:
    """The steepness t and the gain k of the estimate k·tanh(t·v), for progress from 0 to 1."""
    steepness = first * (last / first) ** progress
    return steepness, max(1 / steepness, 1)


class _Sign(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, steepness: float, gain: float) -> Tensor:
        ctx.save_for_backward(values)
        ctx.steepness, ctx.gain = steepness, gain
        return values.sign()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        slope = 1 - (ctx.saved_tensors[0] * ctx.steepness).tanh().square()
        return gradient * slope * (ctx.gain * ctx.steepness), None, None


class BinaryConv2d(nn.Conv2d):
    """Each filter is standardised, and becomes its signs times a power of two."""

    estimator = estimator_at(0)
    binary_inputs = True

    def forward(self, input: Tensor) -> Tensor:
        sign: Callable[..., Tensor] = _Sign.apply
        variance, mean = torch.var_mean(self.weight, (1, 2, 3), keepdim=True)
        # A constant filter has no signs, and must not divide by zero.
        standard = (self.weight - mean) / torch.where(variance > 0, variance, 1).sqrt()
        scale = 2 ** standard.detach().abs().mean((1, 2, 3), keepdim=True).log2().round()
        if self.binary_inputs:
            input = sign(input, *self.estimator)
        output: Tensor = self._conv_forward(
            input, sign(standard, *self.estimator) * scale, self.bias
        )
        return output
