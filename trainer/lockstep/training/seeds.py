"""Random numbers as a function of where in the run they are drawn, so any step can be redone."""

import random

import numpy as np
import torch

STEP, ITEM, ON_STEP, EVALUATION, SAMPLE, UPDATE, SAMPLER, STREAM, ON_EVALUATE = range(9)
_MASK = 2**64 - 1


def derive(*parts: int) -> int:
    """SplitMix64 over the parts. torch's CPU generator reads only 32 bits, so all must be mixed."""
    value = 0
    for part in parts:
        value = (value + part + 0x9E3779B97F4A7C15) & _MASK
        value = ((value ^ value >> 30) * 0xBF58476D1CE4E5B9) & _MASK
        value = ((value ^ value >> 27) * 0x94D049BB133111EB) & _MASK
        value ^= value >> 31
    return value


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
