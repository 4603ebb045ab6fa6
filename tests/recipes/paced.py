"""A convex model, whose result rounding cannot derail, with steps slow enough to be interrupted."""

import os
import time

from torch import nn

import lockstep
from lockstep.recipes.data.arrays import digits


def build(seconds=0.1, raise_from=None, sizes=os.devnull, tokens=False):
    data = digits()

    def on_step(context):
        with open(sizes, "a") as log:
            log.write(f"{os.environ['WORLD_SIZE']}\n")
        if raise_from and context.step >= raise_from:
            raise ValueError("no further")
        if not os.path.exists(os.environ.get("HURRY", "")):
            time.sleep(seconds)

    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    kind = lockstep.Recipe
    if tokens:  # a released image lacks this module
        from lockstep.training.tokens import TokenRecipe as kind
    return kind(
        model=model, train_data=data.train, validation_data=data.validation, on_step=on_step
    )
