"""What runs in a worker. Importing this package does not load torch."""

from lockstep.errors import BadInput
from lockstep.recipe import Recipe, StepContext
from lockstep.reporting.client import report

__all__ = ["BadInput", "Recipe", "StepContext", "report"]
