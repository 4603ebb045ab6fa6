"""Finds out from a stream's first samples whether it is repeatable, and how it splits."""

from lockstep.collectives.group import Group
from lockstep.errors import BadInput
from lockstep.notices import warn
from lockstep.training.sources.reader import NOT_REPEATABLE, Source, Task, checksum, first_samples
from lockstep.training.sources.shards import Split

_SAMPLES = 4


def beginning(source: Source, split: Split, shard: int = 0) -> list[int]:
    task = Task([shard], split, 0, is_probe=True)
    return list(map(checksum, first_samples(source, task, _SAMPLES)))


def find_split(source: Source, readers: int) -> Split:
    """A data set splits itself if it begins otherwise for another worker or rank."""
    fixed = source.shards.fixed_split
    if beginning(source, fixed or Split()) != beginning(source, fixed or Split()):
        warn(NOT_REPEATABLE.format(source.shards.name))
        return fixed or Split()
    for by in () if fixed or readers == 1 else ("worker", "rank"):
        split = Split(readers, by)
        if beginning(source, split, 0) != beginning(source, split, 1):
            return split
    return fixed or Split()


def check_alike(source: Source, split: Split, group: Group) -> None:
    mine = beginning(source, split)
    if all(theirs == mine for theirs in group.gather(mine)):
        return
    if any(group.gather(beginning(source, split) != mine)):
        warn(NOT_REPEATABLE.format(source.shards.name))
        return
    raise BadInput(
        f"Recipe.{source.shards.name} gives other samples on each rank, but Lockstep splits a"
        " stream itself: build the same whole stream on every rank, and give shuffle a seed"
    )
