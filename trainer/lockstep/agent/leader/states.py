"""Finds the furthest whole state among what the workers hold. Pure functions of a `View`."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from lockstep.agent.leader.view import View
from lockstep.protocol.snapshots import RestorePlan, Snapshot, StateVersion
from lockstep_api.roster import WorkerId
from lockstep_api.text import listed


class Available(NamedTuple):
    """A state from which training could go on."""

    version: StateVersion
    plan: RestorePlan | None
    """None while it is only in processes, which can write a snapshot of it."""


class _Pieces(NamedTuple):
    """The snapshots that there are of one version."""

    common: Snapshot
    parts: dict[int, Snapshot]

    @property
    def missing(self) -> list[int]:
        return [shard for shard in range(self.common.shards) if shard not in self.parts]


def _pieces(view: View, workers: Collection[WorkerId]) -> list[_Pieces]:
    """The furthest first. Of equal snapshots it takes the last writer's, or a part's owner's."""
    common: dict[StateVersion, Snapshot] = {}
    parts: dict[StateVersion, dict[int, Snapshot]] = defaultdict(dict)
    for worker in sorted(workers, key=lambda one: (view.members[one].last_wrote, one)):
        for snapshot in view.members[worker].snapshots:
            if snapshot.shard is None:
                common[snapshot.version] = snapshot
            elif snapshot.is_primary or snapshot.shard not in parts[snapshot.version]:
                parts[snapshot.version][snapshot.shard] = snapshot
    return [_Pieces(common[version], parts[version]) for version in sorted(common, reverse=True)]


def furthest(view: View, workers: Collection[WorkerId]) -> Available | None:
    """None if it takes a checkpoint, or a new start."""
    live = max(filter(None, (view.members[worker].version for worker in workers)), default=None)
    whole = next((one for one in _pieces(view, workers) if not one.missing), None)
    if whole is None or (live and live > whole.common.version):
        return live and Available(live, None)
    version = whole.common.version
    if whole.parts and _has_later_checkpoint(view, version):
        return None
    parts = [whole.parts[shard] for shard in range(whole.common.shards)]
    return Available(version, RestorePlan(whole.common, parts))


def _has_later_checkpoint(view: View, version: StateVersion) -> bool:
    """A worker may have uploaded its part of a step, and died before it had sent the copy."""
    writers = (one for one in view.members.values() if one.last_wrote == version.origin)
    return any(one.storage and one.storage.saved_step > version.step for one in writers)


def holders_up_to(view: View, round: int) -> set[WorkerId]:
    """The workers with a snapshot of that round, or of an earlier one."""
    return {
        worker
        for worker, member in view.members.items()
        if round and any(one.version.round <= round for one in member.snapshots)
    }


def what_is_lost(view: View) -> str | None:
    """A warning for a round that starts from storage, although some snapshots are left."""
    best = min(_pieces(view, view.members), key=lambda one: len(one.missing), default=None)
    if not (best and best.missing):
        return None
    which = f"shard{'s' * (len(best.missing) > 1)} {listed(list(map(str, best.missing)))}"
    return (
        f"warning: every copy of {which} of {best.common.shards} was lost at step"
        f" {best.common.version.step}, so training goes back to the last checkpoint,"
        " or to its start"
    )


def survives_node_loss(view: View) -> bool | None:
    """Whether each piece of the last round's state is on two nodes. None if nobody holds one."""
    holdings: list[tuple[int, int | None, str]] = []
    shards = 0
    for status in view.present.values():
        member = status.member
        if member.version:
            holdings.append((member.version.round, None, status.node))
        elif member.is_restored and not (member.snapshots or member.copied_shards):
            holdings.append((member.round, -1, ""))  # a shard with no copy
        holdings += [(member.round, shard, status.node) for shard in member.copied_shards]
        holdings += [(one.version.round, one.shard, status.node) for one in member.snapshots]
        shards = max([shards, member.shards, *(one.shards for one in member.snapshots)])
    if not holdings:
        return None
    latest = max(round for round, _, _ in holdings)
    nodes: dict[int | None, set[str]] = {shard: set() for shard in (None, *range(shards))}
    for round, shard, node in holdings:
        if round == latest:
            nodes.setdefault(shard, set()).add(node)
    return all(len(some) > 1 for some in nodes.values())
