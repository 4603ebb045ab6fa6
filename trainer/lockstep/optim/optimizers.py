"""Makes the optimizer that `spec.train.optimizer` names."""

from collections.abc import Callable

import torch
from torch import nn

from lockstep.optim.lamb import Lamb
from lockstep_api.train import Optimizer

_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "lamb": Lamb,
}
_NOT_ARGUMENTS = {"name", "bias_lr_multiplier", "bias_decay_multiplier"}
# Not SGD, whose fused form fails on a parameter that gets its first gradient late.
_FUSED = ("adam", "adamw")


def _can_fuse(model: nn.Module) -> bool:
    """The fused kernels take a parameter for a block without gaps, and do not check."""
    if any(getattr(module, "sparse", False) for module in model.modules()):
        return False
    return all(
        p.is_floating_point() and p.stride() == torch.empty_like(p, device="meta").stride()
        for p in model.parameters()
    )


def build_optimizer(spec: Optimizer, model: nn.Module) -> torch.optim.Optimizer:
    trainable = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    weights = {"params": [p for name, p in trainable if not name.endswith("bias")]}
    biases = {"params": [p for name, p in trainable if name.endswith("bias")]}
    arguments = {name: v for name, v in spec if v is not None and name not in _NOT_ARGUMENTS}
    if spec.betas:
        arguments["betas"] = tuple(spec.betas)
    if spec.name in _FUSED and _can_fuse(model):
        arguments["fused"] = True
    optimizer = _OPTIMIZERS[spec.name]([weights, biases], **arguments)
    optimizer.param_groups[1]["lr"] *= spec.bias_lr_multiplier
    optimizer.param_groups[1]["weight_decay"] *= spec.bias_decay_multiplier
    return optimizer
