"""Who is in the next round, and how they get its state. Pure functions of a `View`."""

from lockstep.agent.leader.decisions import Decision, MemberId, Save, Transfer
from lockstep.agent.leader.states import Available
from lockstep.agent.leader.view import View
from lockstep.protocol.messages import Round
from lockstep.protocol.snapshots import RestorePlan
from lockstep_api.ledger import Ledger
from lockstep_api.roster import Roster, WorkerId
from lockstep_api.text import listed, plural


def next_members(view: View) -> list[WorkerId]:
    """In the order of their ranks. Workers keep their places, and the rest fill the gaps."""
    by_claim = sorted(view.ready, key=lambda worker: (-view.members[worker].round, worker))
    unplaced = by_claim[: view.wanted_workers]
    size = len(unplaced)
    placed: dict[int, WorkerId] = {}
    for wish in (lambda worker: view.members[worker].index, lambda worker: worker[0]):
        for worker in unplaced:
            if (position := wish(worker)) is not None and position < size:
                placed.setdefault(position, worker)
        taken = set(placed.values())
        unplaced = [worker for worker in unplaced if worker not in taken]
    rest = iter(sorted(unplaced))
    return [placed.get(position) or next(rest) for position in range(size)]


def transfer(view: View, state: Available, *, needs_snapshot: bool) -> Transfer | None:
    """For a replicated state. It is None if every likely member's ranks have that already."""
    if state.plan and state.plan.parts:
        return None
    has_enough = len(view.previous_members) >= view.wanted_workers
    likely = {*next_members(view), *(view.previous_members if has_enough else view.remaining)}
    lacking = frozenset(worker for worker in likely if not _has_all(view, worker, state))
    if not (lacking or needs_snapshot):
        return None
    if state.plan:
        return Transfer(version=state.version, snapshot=state.plan.common, receivers=lacking)
    holders = [
        worker
        for worker, member in view.members.items()
        if member.version == state.version and worker not in view.released
    ]
    # A worker that needs the snapshot itself is spared a transfer, and the writer can save it.
    source = max(
        holders,
        key=lambda one: (one in view.remaining, one in lacking, view.members[one].last_wrote),
    )
    return Transfer(version=state.version, source=source)


def _has_all(view: View, worker: WorkerId, state: Available) -> bool:
    member = view.members[worker]
    return member.is_uniform and member.version == state.version


def save(view: View, plan: RestorePlan, last_round: int) -> Save:
    """Under the last round's term, which keeps a newer round's writer in charge of the folder."""
    terms = (one.last_wrote for one in view.members.values() if one.last_wrote[0] == last_round)
    round, generation = max(terms, default=(last_round, view.roster.generation))
    return Save(plan, round, generation)


def obstacle(view: View, *, has_state: bool, is_patient: bool) -> str:
    """What training must wait for, if anything."""
    building = view.remaining - view.ready
    missing = view.quorum - len(view.ready)
    is_short = len(view.ready) < view.wanted_workers
    would_shrink = is_patient and building - view.cold and is_short
    # A spare takes the place of a worker that is gone, not of one whose processes are restarting.
    would_displace = (
        is_patient
        and building & view.previous_members
        and (len(view.ready & view.previous_members) < view.wanted_workers)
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


def next_round(
    view: View, state: Available | None, ledger: Ledger, follows: int | None, *, is_script: bool
) -> Decision:
    """A script's writer is the worker of rank 0, whose reports make the history."""
    workers = next_members(view)
    generation = view.roster.generation
    plan = state.plan if state else None
    round = Round(
        number=ledger.round,
        generation=generation,
        size=len(workers),
        writer=0 if is_script else workers.index(view.last_writer(workers)),
        follows=follows,
        host=host_of(view.roster, workers[0]),
        state=plan.common if plan else None,
        resumes=state is None,
        saved_step=view.saved_step,
        may_auto_resume=not ledger.auto_resume_ended,
    )
    members = [MemberId(worker, view.members[worker].join_number) for worker in workers]
    return Decision(ledger.round, generation, round=round, members=members, plan=plan)


def host_of(roster: Roster, worker: WorkerId) -> str:
    address = next(member.address for member in roster.members if member.id == worker)
    return address.rpartition(":")[0].strip("[]")


def names(workers: set[WorkerId]) -> str:
    indices = sorted({index for index, _ in workers})
    return f"worker{'s' if len(indices) > 1 else ''} {listed(list(map(str, indices)))}"
