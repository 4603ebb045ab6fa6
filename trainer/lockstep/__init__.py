"""What runs in a worker. Importing this package does not load torch."""

from lockstep.errors import BadInput
from lockstep.recipe import Recipe, StepContext

__all__ = ["BadInput", "Recipe", "StepContext"]
