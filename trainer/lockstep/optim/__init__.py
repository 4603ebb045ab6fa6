"""Optimizers that torch lacks."""

from lockstep.optim.lamb import Lamb

__all__ = ["Lamb"]
