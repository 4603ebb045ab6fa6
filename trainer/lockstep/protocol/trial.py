"""What `lockstep verify` tells the ranks of a run, and where they leave their accounts."""

from dataclasses import dataclass

VARIABLE = "LOCKSTEP_VERIFY"
"""A `Trial` as JSON."""
FOLDER = ".lockstep-verify"
"""In the working directory."""


@dataclass(frozen=True)
class Trial:
    """One run."""

    origin: str
    steps: int
    kills: list[list[int]]
    """A rank, and the step in which it dies."""
