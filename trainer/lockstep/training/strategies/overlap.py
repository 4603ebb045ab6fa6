"""What it takes for gradient buckets to leave while the backward pass is still running."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction


def reached_parameters(loss: Tensor) -> set[Tensor] | None:
    """Those that a backward pass from `loss` can give a gradient. None if that cannot be known."""
    reached, seen, nodes = set[Tensor](), set[Any](), [loss.grad_fn]
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        seen.add(node)
        # Such a function may run a backward pass of its own, as reentrant checkpointing does.
        if isinstance(node, BackwardCFunction) and node.name() != "CompiledFunctionBackward":
            return None
        if hasattr(node, "variable"):
            reached.add(node.variable)
        nodes += [following for following, _ in node.next_functions]
    return reached


def compile_in_buckets(model: nn.Module, bucket_bytes: int) -> Callable[..., Any]:
    """One compiled graph gives all its gradients at the end. This splits it as torch's DDP does."""
    from torch._dynamo.backends.distributed import DDPOptimizer

    inductor = torch._dynamo.lookup_backend("inductor")
    splitter = DDPOptimizer(bucket_bytes, inductor, first_bucket_cap=bucket_bytes)
    return torch.compile(model, backend=splitter.compile_fn)
