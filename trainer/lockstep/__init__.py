"""What runs in a worker. Importing this package does not load torch."""

from lockstep.errors import BadInput
from lockstep.recipe import Recipe, StepContext
from lockstep.reporting.client import report
from lockstep.script.api import Run, resume

__all__ = ["BadInput", "Recipe", "Run", "StepContext", "report", "resume"]
