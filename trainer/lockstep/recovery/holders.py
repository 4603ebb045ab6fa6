"""Chooses the rank whose agent keeps the second copy of each shard."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

# Or the one rank on a small node would have to hold the shards of a large one.
MAX_COPIES = 2


class Location(NamedTuple):
    """Where a rank runs, and which shard it trains."""

    node: str
    worker: str
    shard: int


def choose(ranks: Sequence[Location]) -> dict[int, int]:
    """Each holder by the rank that it copies: on another node, or else in another worker."""

    def distance(first: int, second: int) -> tuple[bool, bool]:
        one, other = ranks[first], ranks[second]
        return one.node != other.node, one.worker != other.worker

    owners: dict[int, list[int]] = defaultdict(list)
    for rank, location in enumerate(ranks):
        owners[location.shard].append(rank)
    holders, load = dict[int, int](), Counter[int]()
    for owner, *replicas in owners.values():
        following = [*range(owner, len(ranks)), *range(owner)]
        free = [rank for rank in following if load[rank] < MAX_COPIES]
        best = max(free, key=lambda rank: (distance(owner, rank), -load[rank]), default=owner)
        # Under hybrid sharding a replica that is as far away is a second copy already.
        if distance(owner, best) > max(distance(owner, rank) for rank in (owner, *replicas)):
            holders[owner] = best
            load[best] += 1
    return holders
