"""Chooses the rank whose agent keeps the second copy of each shard."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

# Or the one rank on a small node would have to hold the shards of a large one.
MAX_COPIES = 2


class Location(NamedTuple):
    """Where a rank runs, and which shard it trains."""

    node: str
    worker: str
    shard: int


def choose(ranks: Sequence[Location]) -> dict[int, int]:
    """Each holder by the rank that it copies: on another node, or else in another worker.

    The ranks stand in a ring, node by node, and each looks as far ahead as the largest node is
    long. Unless one node has most of the ranks, that gives every rank one copy to hold.
    """
    owners: dict[int, int] = {}
    for rank, location in enumerate(ranks):
        owners.setdefault(location.shard, rank)
    holders: dict[int, int] = {}
    load = Counter[int]()
    unplaced = dict(owners)
    for domains in ([one.node for one in ranks], [(one.node, one.worker) for one in ranks]):
        # Under hybrid sharding a replica that is as far away is a second copy already.
        for rank, location in enumerate(ranks):
            if domains[rank] != domains[owners[location.shard]]:
                unplaced.pop(location.shard, None)
        free = {rank: domain for rank, domain in enumerate(domains) if load[rank] < MAX_COPIES}
        for owner, holder in _pairs(free, set(unplaced.values())):
            if load[holder] < MAX_COPIES:
                holders[owner] = holder
                load[holder] += 1
                del unplaced[ranks[owner].shard]
    return holders


def _pairs(domains: Mapping[int, object], owners: set[int]) -> list[tuple[int, int]]:
    """For each owner, a rank in another domain, if there is one."""
    members: dict[object, list[int]] = {}
    for rank, domain in domains.items():
        members.setdefault(domain, []).append(rank)
    largest = max(members.values(), key=len, default=[])
    if 2 * len(largest) <= len(domains):
        ring = [rank for some in members.values() for rank in some]
        pairs = list(zip(ring, ring[len(largest) :] + ring[: len(largest)], strict=True))
    else:
        others = [rank for some in members.values() if some is not largest for rank in some]
        wanting = [rank for rank in largest if rank in owners]
        pairs = list(zip(wanting, others * MAX_COPIES, strict=False))
        pairs += zip(others, largest, strict=False)
    return [(owner, holder) for owner, holder in pairs if owner in owners]
