"""How the ranks' work on a step is combined. `spec.train.strategy.name` picks one."""

from lockstep.training.strategies.bmuf import Bmuf
from lockstep.training.strategies.ddp import Ddp
from lockstep.training.strategies.fsdp import Fsdp
from lockstep.training.strategies.strategy import Strategy

STRATEGIES: dict[str, type[Strategy]] = {"ddp": Ddp, "fsdp": Fsdp, "bmuf": Bmuf}
