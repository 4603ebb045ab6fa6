"""Who is in the next round, and from whom they take the state. Pure functions of a `View`."""

from typing import NamedTuple

from lockstep.agent.leader import shards
from lockstep.agent.leader.view import View
from lockstep.protocol.messages import Order, RankId, Round, StateOffer, StateVersion
from lockstep_api.roster import WorkerId
from lockstep_api.text import listed, plural


class Lineup(NamedTuple):
    """The ranks of a round."""

    members: list[RankId]
    sources: list[RankId]
    transfer_only: bool = False
    found: shards.Found | None = None
    """A sharded state, in place of sources."""
    saves: bool = False


def for_training(view: View) -> Lineup:
    position = {worker: index for index, worker in enumerate(_in_order(view))}
    members = sorted(view.ranks_of(set(position)), key=lambda id: position[id.worker])
    best = view.furthest(members)
    return Lineup(members, [id for id in members if best and view.ranks[id].version == best][:1])


def next_offer(view: View) -> StateOffer | None:
    """That of the next round's source, provided that the workers keep their ranks."""
    ready = view.ranks_of(view.ready)
    best = view.furthest(ready)
    holders = [view.ranks[id] for id in ready if view.ranks[id].version == best]
    return min(holders, key=lambda status: status.rank or 0).offer if best else None


def _in_order(view: View) -> list[WorkerId]:
    """Workers keep the ranks that they had, where those still exist. The rest fill the gaps."""

    def had(worker: WorkerId) -> int | None:
        ranks = view.present[worker].ranks
        return None if ranks[0].rank is None else ranks[0].rank // len(ranks)

    by_claim = sorted(view.ready, key=lambda w: (-view.present[w].ranks[0].round, w))
    unplaced = by_claim[: view.wanted_workers]
    size, placed = len(unplaced), dict[int, WorkerId]()
    for wish in (had, lambda worker: worker[0]):
        for worker in unplaced:
            if (position := wish(worker)) is not None and position < size:
                placed.setdefault(position, worker)
        taken = set(placed.values())
        unplaced = [worker for worker in unplaced if worker not in taken]
    rest = iter(sorted(unplaced))
    return [placed.get(position) or next(rest) for position in range(size)]


def for_leavers(view: View, best: StateVersion, *, durable: bool) -> Lineup | None:
    """Who must meet so that the state outlives the leavers, and has a checkpoint."""
    staying = view.ready_among(view.ranks_of(view.stayers))
    everyone = view.ready_among(view.ranks_of(view.present.keys() - view.released))
    furthest = view.furthest(everyone)
    holders = [id for id in everyone if view.ranks[id].version == furthest]
    if staying and not view.at_step(view.ranks_of(view.stayers), best.step):
        return Lineup([view.last_writer(staying)], holders[:1], transfer_only=True)
    begun = (rank.storage.begun_step for rank in view.ranks.values() if rank.storage)
    if durable and max(begun, default=0) < best.step:
        writer = view.last_writer(view.at_step(staying, best.step) or holders)
        return Lineup([writer], [writer], transfer_only=True)
    return None


def can_spare_leavers(view: View, best: StateVersion, *, durable: bool) -> bool:
    if view.at_step(view.ranks_of(view.stayers), best.step):
        return True
    return (durable and is_saved(view, best.step)) or not (view.stayers or view.expects_successor)


def is_saved(view: View, step: int) -> bool:
    saved = (rank.storage.saved_step for rank in view.ranks.values() if rank.storage)
    return max(saved, default=0) >= step


def has_state(view: View, best: StateVersion | None) -> bool:
    """Whether a member of the next round has the furthest replicated state."""
    return best is not None and bool(view.at_step(for_training(view).members, best.step))


def obstacle(view: View, *, has_state: bool, is_patient: bool) -> str:
    """What training must wait for, if anything."""
    building = view.stayers - view.ready
    missing = max(view.roster.quorum, 1) - len(view.ready)
    is_short = len(view.ready) < view.wanted_workers
    would_shrink = is_patient and building - view.cold and is_short
    # A spare takes the place of a worker that is gone, not of one whose processes are restarting.
    would_displace = (
        is_patient
        and building & view.veterans
        and (len(view.ready & view.veterans) < view.wanted_workers)
    )
    if building and (would_shrink or would_displace or missing > 0 or (is_short and not has_state)):
        return f"{names(building)} to start training processes"
    # Before falling back to a checkpoint, hear from everyone who might hold more.
    if view.absent and (missing > 0 or not has_state):
        return f"{names(set(view.absent))} to answer or be replaced"
    if missing > 0:
        return plural(missing, "more worker")
    if view.leavers and not has_state:
        return f"{names(view.leavers)} to finish saving"
    return ""


def order_for(view: View, lineup: Lineup, number: int, follows: int | None) -> Order:
    generation, (members, sources, transfer_only, found, saves) = view.roster.generation, lineup
    order = Order(running=number, generation=generation, members=members, sources=sources)
    ranks, best = order.ranks, view.furthest(sources)
    # A script's agent can save only the pieces that it holds itself.
    have_common = {id.worker for id, _ in found.common} if found and transfer_only else ()
    writer = ranks.index(
        view.last_writer([id for id in members if id.worker in have_common] or members)
    )
    source = ranks.index(sources[0]) if sources else writer
    lacking = (r for r, id in enumerate(members) if not best or view.ranks[id].version != best)
    order.round = Round(
        number=number,
        generation=generation,
        size=len(ranks),
        source=source,
        receivers=[rank for rank in lacking if rank != source],
        writer=writer,
        follows=follows,
        resume=not (sources or found),
        transfer_only=transfer_only,
        host=view.host_of(ranks[0].worker),
        source_host=view.host_of(ranks[source].worker),
        hosts=[] if sources or found else [view.host_of(id.worker) for id in ranks],
        supply=found and shards.supply(view, found, members),
        saves=saves,
    )
    return order


def names(workers: set[WorkerId]) -> str:
    indices = sorted({index for index, _ in workers})
    return f"worker{'s' if len(indices) > 1 else ''} {listed(list(map(str, indices)))}"
