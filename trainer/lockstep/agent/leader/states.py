"""Finds the furthest whole state among what the workers hold. Pure functions of a `View`."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from lockstep.agent.leader.view import View
from lockstep.protocol.snapshots import RestorePlan, Snapshot, StateVersion
from lockstep_api.roster import WorkerId
from lockstep_api.text import listed

_UNCOPIED = -1
"""Stands for a shard that has no copy."""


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
    if (whole.parts or whole.common.is_checked) and _has_later_checkpoint(view, version):
        return None
    parts = [whole.parts[shard] for shard in range(whole.common.shards)]
    return Available(version, RestorePlan(whole.common, parts))


def _has_later_checkpoint(view: View, version: StateVersion) -> bool:
    """A worker may have uploaded its part of a step, and died before it had sent the copy.

    Every checkpoint has passed the replica check too.
    """
    writers = (one for one in view.members.values() if one.last_wrote >= version.origin)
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
    # By round and then by node. None stands for what all ranks hold alike.
    held: dict[int, dict[str, set[int | None]]] = defaultdict(lambda: defaultdict(set))
    shards = 0
    for status in view.present.values():
        member, node = status.member, status.node
        if member.version:
            held[member.version.round][node].add(None)
        elif member.copied_shards:
            held[member.round][node].update(member.copied_shards)
        elif member.is_restored and not member.snapshots:
            held[member.round][""].add(_UNCOPIED)
        for snapshot in member.snapshots:
            held[snapshot.version.round][node].add(snapshot.shard)
        shards = max(shards, member.shards, member.snapshots[-1].shards if member.snapshots else 0)
    if not held:
        return None
    seen: set[int | None] = set()
    seen_twice: set[int | None] = set()
    for pieces in held[max(held)].values():
        seen_twice |= seen & pieces
        seen |= pieces
    return seen_twice >= seen.union([None], range(shards))
