"""A convex model, whose result rounding cannot derail, with steps slow enough to be interrupted."""

import os
import sys
import time

from torch import nn

import lockstep
from lockstep.recipes.data.arrays import digits
from lockstep.storage import checkpoints


def _hang_like_a_mount(event, arguments):
    """Every operation on the run's folder blocks, with no error, while the file $HANG exists."""
    is_on_files = event == "open" or event.startswith("os.")
    if is_on_files and arguments and str(arguments[0]).startswith(os.environ["LOCKSTEP_RUN_DIR"]):
        while os.path.exists(os.environ["HANG"]):
            time.sleep(0.05)


def build(seconds=0.1, save_seconds=0, raise_from=None, sizes=os.devnull, tokens=False):
    data, write = digits(), checkpoints.write
    if "HANG" in os.environ:
        sys.addaudithook(_hang_like_a_mount)

    def on_step(context):
        with open(sizes, "a") as log:
            log.write(f"{os.environ['WORLD_SIZE']}\n")
        if raise_from and context.step >= raise_from:
            raise ValueError("no further")
        if not os.path.exists(os.environ.get("HURRY", "")):
            time.sleep(seconds)

    def slow_write(*arguments):
        time.sleep(save_seconds)
        write(*arguments)

    checkpoints.write = slow_write
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    kind = lockstep.Recipe
    if tokens:  # a released image lacks this module
        from lockstep.training.tokens import TokenRecipe as kind
    return kind(
        model=model, train_data=data.train, validation_data=data.validation, on_step=on_step
    )
