"""Puts an exception into the few lines that fit a status."""

import os
import traceback
from pathlib import Path

from lockstep.text import shortened


def describe(error: BaseException) -> str:
    """From the first frame that is not Lockstep's. Notes come before the error, which is last."""
    summary = traceback.TracebackException.from_exception(error)
    ours = str(Path(__file__).parents[1]) + os.sep
    foreign = [i for i, frame in enumerate(summary.stack) if not frame.filename.startswith(ours)]
    del summary.stack[: foreign[0] if foreign else 0]
    notes, summary.__notes__ = getattr(error, "__notes__", []), None
    *frames, last = summary.format()
    return "".join(map(shortened, [*frames, *(f"  ({note})\n" for note in notes), last]))
