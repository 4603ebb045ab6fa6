"""LAMB: Adam's direction, with each tensor's step scaled to the tensor's own norm."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from lockstep.nn.shards import global_norms
from lockstep.state.packing import local


class Lamb(Optimizer):
    """The defaults follow timm's variant, without its clipping.

    Tensors without weight decay take a plain Adam step unless `always_adapt` is set.
    `max_grad_norm=1` gives timm's clipping; `bias_correction=False, always_adapt=True,
    weight_norm_cap=10` gives pytorch-lamb.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        *,
        always_adapt: bool = False,
        bias_correction: bool = True,
        max_grad_norm: float | None = None,
        weight_norm_cap: float | None = None,
    ) -> None:
        if min(lr, eps, weight_decay) < 0 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError("lr, eps and weight_decay must be 0 or more, and betas 0 to below 1")
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "always_adapt": always_adapt,
            "bias_correction": bias_correction,
            "max_grad_norm": max_grad_norm,
            "weight_norm_cap": weight_norm_cap,
        }
        super().__init__(params, defaults)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            shrink = self._clipping_divisor()
            for group in self.param_groups:
                for parameter in group["params"]:
                    if (gradient := parameter.grad) is not None:
                        gradient = local(gradient)
                        clipped = gradient if shrink is None else gradient / shrink
                        self._update(parameter, clipped, group)
        return loss

    def _clipping_divisor(self) -> Tensor | None:
        if (limit := self.defaults["max_grad_norm"]) is None:
            return None
        parameters = (p for group in self.param_groups for p in group["params"])
        norms = [global_norms(p, local(p.grad))[0] for p in parameters if p.grad is not None]
        divisor: Tensor = (torch.nn.utils.get_total_norm(norms) / limit).clamp(min=1)
        return divisor

    def _update(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state, (beta1, beta2) = self.state[parameter], group["betas"]
        if not state:
            state["step"] = 0
            state["exp_avg"] = torch.zeros_like(parameter)
            state["exp_avg_sq"] = torch.zeros_like(parameter)
        state["step"] += 1
        weight = local(parameter)
        mean = local(state["exp_avg"]).lerp_(gradient, 1 - beta1)
        square = (
            local(state["exp_avg_sq"]).mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        )
        if group["bias_correction"]:
            mean = mean / (1 - beta1 ** state["step"])
            square = square / (1 - beta2 ** state["step"])
        update = (mean / square.sqrt().add_(group["eps"])).add_(weight, alpha=group["weight_decay"])
        if group["weight_decay"] or group["always_adapt"]:
            length, norm = global_norms(parameter, update, weight)
            if group["weight_norm_cap"] is not None:
                norm = norm.clamp(max=group["weight_norm_cap"])
            update *= torch.where((norm > 0) & (length > 0), norm / length, 1)
        weight.sub_(update, alpha=group["lr"])
