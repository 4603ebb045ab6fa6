"""A dead rank's random state is gone, so the generators are seeded from where training stands.

The seeds derive from the script's own: ranks that it seeded alike stay alike, and others differ.
"""

import random
import sys
import zlib

import torch

from lockstep.state.packing import raw_bytes

EPOCH, BATCH, FETCH, STEP = range(4)


class Seeds:
    """One number for each of torch's, Python's and numpy's global generators."""

    def __init__(self, bases: list[int] | None = None) -> None:
        self.bases = bases or _from_generators()

    def derive(self, *where: int) -> list[int]:
        return [hash((base, *where)) % 2**63 for base in self.bases]

    def apply(self, *where: int) -> None:
        of_torch, of_python, of_numpy = self.derive(*where)
        torch.default_generator.manual_seed(of_torch)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(of_torch)
        random.seed(of_python)
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed(of_numpy % 2**32)


def _from_generators() -> list[int]:
    numpy_random = sys.modules.get("numpy.random")
    of_numpy = zlib.crc32(numpy_random.get_state()[1]) if numpy_random else 0
    return [zlib.crc32(raw_bytes(torch.get_rng_state())), hash(random.getstate()[1]), of_numpy]
