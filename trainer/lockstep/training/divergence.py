"""Tells a run that has diverged from one that has skipped a step or two."""

import math

import torch
from torch import nn

from lockstep.state import packing
from lockstep.training.state import TrainingState
from lockstep_api.train import Train

# fp16 skips up to about 30 steps in a row at the start, while the loss scale settles.
_SKIPS, _SKIPS_IN_FP16 = 3, 30
_HOPELESS_SKIPS, _HOPELESS_SKIPS_IN_FP16 = 20, 50
_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64


def while_training(state: TrainingState) -> str | None:
    counters, train = state.counters, state.train
    if counters.skipped_in_a_row < (_SKIPS_IN_FP16 if train.precision == "fp16" else _SKIPS):
        return None
    first = counters.step - counters.skipped_in_a_row + 1
    cause = "not finite" + " or above skipGradNorm" * bool(train.skip_grad_norm)
    return _message(f"every step since {first} was skipped, as its gradient norm was {cause}")


def is_hopeless(train: Train, skipped_in_a_row: int) -> bool:
    """Whether so many steps in a row have been skipped that the job should fail."""
    limit = _HOPELESS_SKIPS_IN_FP16 if train.precision == "fp16" else _HOPELESS_SKIPS
    return skipped_in_a_row >= limit


def at_the_end(state: TrainingState, broken_tensor: str | None) -> str | None:
    """The last steps may have done harm that no later gradient could show."""
    if skipping := while_training(state):
        return skipping
    if broken_tensor:
        return _message(f"{broken_tensor} is not finite")
    losses = state.counters.metrics.get("loss", 0), state.counters.validation.get("validationLoss")
    if not any(loss is None or math.isfinite(loss) for loss in losses):
        return _message("neither the last loss nor the validation loss is finite")
    return None


def _message(finding: str) -> str:
    return f"training has diverged: {finding}; check the data, or try a lower learning rate"


def first_broken_tensor(model: nn.Module, *, only_buffers: bool = False) -> str | None:
    """Infinities count in a variance only: masks and quantization observers hold them by design."""
    parameters = () if only_buffers else model.named_parameters()
    for name, whole in (*parameters, *model.named_buffers()):
        tensor = packing.local(whole)
        if tensor.dtype in _FLOATS and packing.is_dense(tensor) and tensor.numel():
            largest = tensor.detach().max().item()
            if math.isnan(largest) or (math.isinf(largest) and name.endswith("running_var")):
                return name
    return None
