"""A convex model, whose result rounding cannot derail, with steps slow enough to be interrupted."""

import os
import time

from torch import nn

import lockstep
from lockstep.recipes.data.arrays import digits
from lockstep.storage import checkpoints


def build(seconds=0.1, save_seconds=0, raise_from=None):
    data, write = digits(), checkpoints.write

    def on_step(context):
        if raise_from and context.step >= raise_from:
            raise ValueError("no further")
        if not os.path.exists(os.environ.get("HURRY", "")):
            time.sleep(seconds)

    def slow_write(*arguments):
        time.sleep(save_seconds)
        write(*arguments)

    checkpoints.write = slow_write
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    return lockstep.Recipe(
        model=model, train_data=data.train, validation_data=data.validation, on_step=on_step
    )
