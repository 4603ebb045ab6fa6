"""Deals the rest of an epoch to another number of ranks, with no sample missed or repeated."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from lockstep.script.loaders import Samples

Batch = list[Any]


def _orders(of_ranks: Sequence[Sequence[Batch]]) -> Iterator[list[Any]]:
    """The epoch's order, if the ranks take turns by samples, and if they do by batches."""
    flat = [list(itertools.chain.from_iterable(batches)) for batches in of_ranks]
    yield [one for turn in itertools.zip_longest(*flat) for one in turn if one is not None]
    turns = itertools.zip_longest(*of_ranks, fillvalue=[])
    yield [one for turn in turns for batch in turn for one in batch]


def rest_of_epoch(of_ranks: Sequence[Sequence[Batch]], taken: Samples, size: int) -> Batch | None:
    """The samples that are left, given each new rank's batches for the whole epoch.

    None unless the earlier ranks have taken the beginning of the same order. What a sampler adds
    to a data set of that `size`, to give all ranks as many, is left out.
    """
    for order in _orders(of_ranks):
        is_padded = len(order) > size and order[size:] == order[: len(order) - size]
        for known in (order[:size] * 2, order) if is_padded else (order, order * 2):
            if Samples().plus(known[: taken.count]) == taken:
                return order[taken.count : size if is_padded else None]
    return None


def deal(samples: Batch, batch_size: int, ranks: int, *, drop_last: bool) -> list[list[Batch]]:
    """Each step's batches, by rank. A sample is repeated only if a rank would have none."""
    full = batch_size * ranks
    sizes = [full] * (len(samples) // full)
    if (rest := len(samples) % full) and not drop_last:
        if rest < ranks and sizes and batch_size > 1:
            sizes[-1] -= ranks - rest
            rest = ranks
        sizes.append(rest)
    steps, start = [], 0
    for size in sizes:
        step = samples[start : start + size]
        steps.append([step[rank::ranks] or [step[rank % size]] for rank in range(ranks)])
        start += size
    return steps
