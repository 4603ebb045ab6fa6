"""Decides who is on a job's roster, and hands the roster to the leader."""

from datetime import timedelta

from lockstep_api.roster import ROSTER_VERSION, Member, Roster
from lockstep_operator.policy import nodes
from lockstep_operator.policy.model import Publish, Worker
from lockstep_operator.policy.plan import Plan

# An elastic job waits this long for all of its workers before it starts with fewer.
FULL_START_SECONDS = 10
# How long the others wait for a silent worker, if they cannot go on without its state.
LAST_HOLDER_SECONDS = 60


def update(plan: Plan) -> None:
    bookkeeping = plan.bookkeeping
    members = _remaining(plan)
    quorum = _quorum(plan, staying(members))
    members += _newcomers(plan, members, quorum)
    quorum = _quorum(plan, staying(members))
    limits = plan.job.limits.model_copy(update={"may_move": nodes.may_move(plan) or None})
    known = bookkeeping.members, bookkeeping.quorum, bookkeeping.roster_limits
    if (members, quorum, limits) != known:
        bookkeeping.members = members
        bookkeeping.quorum = quorum
        bookkeeping.roster_limits = limits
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
            limits=limits,
            ledger=bookkeeping.ledger,
        )
        plan.actions.append(Publish(leader.id, roster))


def staying(members: list[Member]) -> list[Member]:
    return [member for member in members if not member.leaving]


def _remaining(plan: Plan) -> list[Member]:
    """A worker on its way out stays while it runs, since it may alone hold the state."""
    wanted = {worker.id for worker in plan.current_workers()}
    remaining = []
    for member in plan.bookkeeping.members:
        worker = plan.workers.get(member.id)
        if not (worker and worker.running):
            continue
        if member.id not in wanted:
            member = _as_leaver(plan, member)
        is_apart = member.leaving and member.id in plan.facts.partitioned
        if not (plan.is_lost(worker) or is_apart):
            remaining.append(member)
        elif awaited := _as_awaited(plan, member):
            remaining.append(awaited)
    return remaining


def _as_awaited(plan: Plan, member: Member) -> Member | None:
    """Keeps a silent worker until training goes on without it, or its time is up.

    That delays nothing where another copy exists: the leader waits for an absent member only if
    nobody else has the state.
    """
    report = plan.facts.report
    until = member.awaited_until or plan.second + timedelta(seconds=LAST_HOLDER_SECONDS)
    is_done_without = report is not None and report.phase == "Training"
    if not plan.has_had_state or is_done_without or plan.passed(until):
        return None
    return member.model_copy(update={"awaited_until": until})


def _as_leaver(plan: Plan, member: Member) -> Member:
    successor = plan.current(member.worker) if member.worker < len(plan.bookkeeping.slots) else None
    relieved = successor and successor.node and not (successor.waiting or successor.exit)
    avoided = plan.avoided(plan.workers[member.id].node)
    is_faulty = avoided and avoided.reason != nodes.STRAGGLER and not (successor and successor.warm)
    facts = {"relieved": bool(relieved) or None, "is_faulty": is_faulty or member.is_faulty}
    return member.model_copy(update={"leaving": True, **facts})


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
