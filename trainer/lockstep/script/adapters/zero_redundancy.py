"""`ZeroRedundancyOptimizer`. A rank's state is that of the local optimizer within it."""

from collections.abc import Sequence
from typing import Any

from lockstep.errors import BadInput
from lockstep.script.items import Item, Optimizer
from lockstep.tracking import reach


def adapt(target: Any, _: Sequence[Any]) -> list[Item] | None:
    if not reach.is_a(target, "ZeroRedundancyOptimizer"):
        return None
    if target._overlap_with_ddp:
        raise BadInput(
            "with overlap_with_ddp, ZeroRedundancyOptimizer changes the weights in the backward"
            " pass, where Lockstep cannot keep them: turn that off"
        )
    local = Optimizer(target.optim)
    local.given = target
    local.is_opaque = True
    return [local]
