"""Decides who is on a job's roster, and hands the roster to the leader."""

from lockstep_api.roster import ROSTER_VERSION, Member, Roster
from lockstep_operator.policy.model import Publish, Worker
from lockstep_operator.policy.plan import Plan

# An elastic job waits this long for all of its workers before it starts with fewer.
FULL_START_SECONDS = 10


def update(plan: Plan) -> None:
    bookkeeping = plan.bookkeeping
    members = _remaining(plan)
    quorum = _quorum(plan, staying(members))
    members += _newcomers(plan, members, quorum)
    quorum = _quorum(plan, staying(members))
    if (members, quorum, plan.job.limits) != (
        bookkeeping.members,
        bookkeeping.quorum,
        bookkeeping.roster_limits,
    ):
        bookkeeping.members, bookkeeping.quorum, bookkeeping.roster_limits = (
            members,
            quorum,
            plan.job.limits,
        )
        bookkeeping.roster_generation += 1
    # The oldest leads. A pod that is terminating no longer sees changes to its annotations.
    leader = next(iter(staying(members)), None)
    if leader and plan.workers[leader.id].roster_generation != bookkeeping.roster_generation:
        roster = Roster(
            version=ROSTER_VERSION if plan.spec.spares else 1,
            generation=bookkeeping.roster_generation,
            members=members,
            quorum=quorum,
            workers=plan.spec.workers,
            step=plan.status.progress.step if plan.status.progress else 0,
            limits=plan.job.limits,
            ledger=bookkeeping.ledger,
        )
        plan.actions.append(Publish(leader.id, roster))


def staying(members: list[Member]) -> list[Member]:
    return [member for member in members if not member.leaving]


def _remaining(plan: Plan) -> list[Member]:
    """A worker on its way out stays while it runs, since it may alone hold the state."""
    wanted = {worker.id for worker in plan.current_workers()}
    return [
        member if member.id in wanted else _as_leaver(plan, member)
        for member in plan.bookkeeping.members
        if (worker := plan.workers.get(member.id)) and worker.running and not plan.is_lost(worker)
    ]


def _as_leaver(plan: Plan, member: Member) -> Member:
    successor = plan.current(member.worker) if member.worker < len(plan.bookkeeping.slots) else None
    relieved = successor and successor.node and not (successor.waiting or successor.exit)
    return member.model_copy(update={"leaving": True, "relieved": bool(relieved) or None})


def _quorum(plan: Plan, members: list[Member]) -> int:
    if plan.spec.min_workers:
        return plan.spec.min_workers
    if not plan.bookkeeping.started:
        return plan.spec.workers
    # A job that is being scaled up trains on at the size that it has.
    return min(plan.spec.workers, max(plan.bookkeeping.quorum, len(members)))


def _newcomers(plan: Plan, members: list[Member], quorum: int) -> list[Member]:
    listed = {member.id for member in members}
    waiting = [
        worker for worker in plan.current_workers() if worker.running and worker.id not in listed
    ]
    if not plan.bookkeeping.started and not members and not _may_start(plan, waiting, quorum):
        return []
    # Those who can train never wait for a worker that is still importing torch.
    has_quorum = len(staying(members)) >= quorum
    cold = [worker for worker in waiting if not worker.warm]
    room = 0 if has_quorum else plan.spec.workers - len(staying(members)) - len(waiting) + len(cold)
    waiting = [worker for worker in waiting if worker not in cold[max(room, 0) :]]
    return [
        Member(worker=worker.index, incarnation=worker.incarnation, address=worker.address or "")
        for worker in waiting
    ]


def _may_start(plan: Plan, running: list[Worker], quorum: int) -> bool:
    if len(running) >= plan.spec.workers:
        return True
    since = plan.bookkeeping.active_since or plan.now
    return len(running) >= quorum and plan.passed(since, FULL_START_SECONDS)
