"""Makes the optimizer that `spec.train.optimizer` names."""

from collections.abc import Callable

import torch
from torch import nn

from lockstep.optim.lamb import Lamb
from lockstep.state import packing
from lockstep_api.train import Optimizer

_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "lamb": Lamb,
}
_NOT_ARGUMENTS = {"name", "bias_lr_multiplier", "bias_decay_multiplier"}
_FUSED_ON_CPUS = ("adam", "adamw")
_FUSED_ON_GPUS = ("adam", "adamw", "sgd")


def _can_fuse(model: nn.Module) -> bool:
    """The fused kernels take a parameter for a block without gaps, and do not check."""
    if any(getattr(module, "sparse", False) for module in model.modules()):
        return False
    return all(
        p.is_floating_point() and p.stride() == torch.empty_like(p, device="meta").stride()
        for p in map(packing.local, model.parameters())
    )


def _start_momentum_at_zero(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Fused SGD fails on a parameter that gets its first gradient late, or a skipped first step."""
    for group in optimizer.param_groups:
        for parameter in group["params"] if group["fused"] and group["momentum"] else ():
            if parameter.grad is not None and not optimizer.state[parameter]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def add_parameter(optimizer: torch.optim.Optimizer, name: str, parameter: nn.Parameter) -> None:
    """To an optimizer from `build_optimizer`, for a parameter that is unfrozen later."""
    optimizer.param_groups[name.endswith("bias")]["params"].append(parameter)


def build_optimizer(spec: Optimizer, model: nn.Module) -> torch.optim.Optimizer:
    trainable = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    weights = {"params": [p for name, p in trainable if not name.endswith("bias")]}
    biases = {"params": [p for name, p in trainable if name.endswith("bias")]}
    arguments = {name: v for name, v in spec if v is not None and name not in _NOT_ARGUMENTS}
    if spec.betas:
        arguments["betas"] = tuple(spec.betas)
    on_gpu = all(parameter.is_cuda for _, parameter in trainable)
    if spec.name in (_FUSED_ON_GPUS if on_gpu else _FUSED_ON_CPUS) and _can_fuse(model):
        arguments["fused"] = True
    optimizer = _OPTIMIZERS[spec.name]([weights, biases], **arguments)
    if spec.name == "sgd":
        optimizer.register_step_pre_hook(_start_momentum_at_zero)
    optimizer.param_groups[1]["lr"] *= spec.bias_lr_multiplier
    optimizer.param_groups[1]["weight_decay"] *= spec.bias_decay_multiplier
    return optimizer
