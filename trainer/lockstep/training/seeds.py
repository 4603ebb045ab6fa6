"""Random numbers as a function of where in the run they are drawn, so any step can be redone."""

import random

import numpy as np
import torch

from lockstep.tracking.generators import derive as derive

STEP, ITEM, ON_STEP, EVALUATION, SAMPLE, UPDATE, SAMPLER, STREAM, ON_EVALUATE = range(9)


def seed_host(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def seed_all(*parts: int) -> None:
    seed = derive(*parts)
    seed_host(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def draw_on_host() -> tuple[float, ...]:
    return torch.rand(()).item(), random.random(), np.random.random()
