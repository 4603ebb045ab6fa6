"""Finds a whole sharded state among the pieces that the workers hold. Pure functions."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from lockstep.agent.leader.view import View
from lockstep.protocol.messages import RankId, Section, StateVersion, Supply
from lockstep_api.roster import WorkerId
from lockstep_api.text import listed

Held = tuple[RankId, Section]


class Found(NamedTuple):
    """The pieces that there are of one version of the state."""

    version: StateVersion
    common: list[Held]
    usable: list[Held]
    """For each shard the best comes last: its owner's, with no step left to take."""

    @property
    def shards(self) -> int:
        return self.common[0][1].shards

    @property
    def parts(self) -> dict[int, Held]:
        return {one.shard: (id, one) for id, one in self.usable if one.shard is not None}

    @property
    def missing(self) -> list[int]:
        return sorted(set(range(self.shards)) - self.parts.keys())


def _held(view: View, ids: Iterable[RankId]) -> list[Held]:
    return [(id, section) for id in ids for section in view.ranks[id].sections]


def _version(section: Section) -> StateVersion:
    return StateVersion(section.step, bool(section.evaluated), section.round, section.generation)


def _versions(view: View, workers: set[WorkerId]) -> list[Found]:
    """The furthest first."""
    held, everything, found = _held(view, view.ranks_of(workers)), _held(view, view.ranks), []
    common = [(id, one) for id, one in held if one.shard is None]
    for version in sorted({_version(one) for _, one in common}, reverse=True):
        of_round = (one for _, one in everything if _version(one)[2:] == version[2:])
        trusts_replay = all(one.trusts_replay for one in of_round)
        usable = [pair for pair in held if _serves(pair[1], version, trusts_replay=trusts_replay)]
        usable.sort(key=lambda pair: (pair[1].step, not pair[1].is_replayed))
        found.append(Found(version, [p for p in common if _version(p[1]) == version], usable))
    return found


def _serves(section: Section, version: StateVersion, *, trusts_replay: bool) -> bool:
    if _version(section)[2:] != version[2:]:
        return False
    if trusts_replay:
        return version.step in (section.step, section.step + section.has_next_step)
    is_alike = section.step == version.step and section.evaluated in (None, version.evaluated)
    return is_alike and not section.is_replayed


def furthest(view: View, workers: set[WorkerId]) -> Found | None:
    return next((one for one in _versions(view, workers) if not one.missing), None)


def supply(view: View, found: Found, members: Collection[RankId]) -> Supply:
    def located(id: RankId, section: Section) -> Section:
        return section.model_copy(update={"host": view.host_of(id.worker)})

    own = {id.worker: (id, section) for id, section in found.common}
    common = [
        located(*own.get(member.worker, found.common[rank % len(found.common)]))
        for rank, member in enumerate(members)
    ]
    parts = [located(*held) for _, held in sorted(found.parts.items())]
    saved = {rank.storage.saved_step for rank in view.ranks.values() if rank.storage}
    return Supply(
        version=found.version, common=common, parts=parts, is_saved=found.version.step in saved
    )


def what_is_lost(view: View) -> str | None:
    """For a round that starts from storage, although some pieces are left."""
    if not (versions := _versions(view, set(view.present))):
        return None
    best = min(versions, key=lambda one: len(one.missing))
    if not (missing := best.missing):
        return None
    which = f"shard{'s' * (len(missing) > 1)} {listed(list(map(str, missing)))}"
    return (
        f"warning: every copy of {which} of {best.shards} was lost at step"
        f" {best.version.step}, so training goes back to the last checkpoint, or to its start"
    )


def survives_node_loss(view: View) -> bool | None:
    """None while no worker holds a state."""
    shards, holdings = _who_holds_what(view)
    nodes: dict[int, set[str]] = defaultdict(set)
    for id, shard in holdings:
        nodes[shard].add(view.present[id.worker].node)
    return all(len(nodes[shard]) > 1 for shard in range(shards)) if holdings else None


def _who_holds_what(view: View) -> tuple[int, list[tuple[RankId, int]]]:
    """The number of shards, and their holders. A replicated state counts as one shard."""
    ranks = view.ranks
    if training := [(id, shard) for id, rank in ranks.items() for shard in rank.holds]:
        return ranks[training[0][0]].shards, training
    if found := furthest(view, set(view.present)):
        return found.shards, [(id, one.shard) for id, one in found.usable if one.shard is not None]
    rounds = {id: rank.version.round for id, rank in ranks.items() if rank.version}
    latest = max(rounds.values(), default=0)
    return 1, [(id, 0) for id, round in rounds.items() if round == latest]
