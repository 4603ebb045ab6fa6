"""How the ranks' work on a step is combined. `spec.train.strategy.name` picks one."""

from lockstep.strategies.bmuf import Bmuf
from lockstep.strategies.ddp import Ddp
from lockstep.strategies.strategy import Strategy

STRATEGIES: dict[str, type[Strategy]] = {"ddp": Ddp, "bmuf": Bmuf}
