"""Says how an unfinished job is going, or what is in its way."""

from lockstep_api.status import Protection
from lockstep_api.text import plural
from lockstep_operator.policy import gang, incidents, membership, moves, results
from lockstep_operator.policy.model import Why
from lockstep_operator.policy.plan import Plan

_RECREATE = (
    "after a fault the script starts again from its own checkpoint: set spec.restartStrategy to"
    " InPlace"
)


def state(plan: Plan) -> None:
    bookkeeping = plan.bookkeeping
    running, report = sum(worker.running for worker in plan.current_workers()), plan.facts.report
    plan.status.workers = min(running, plan.spec.workers)
    if report or not bookkeeping.members:
        plan.status.survives_node_loss = report.survives_node_loss if report else None
    if not plan.spec.has_agent:
        plan.status.protection = Protection(protected=False, message=_RECREATE)
    if plan.spec.spares:
        warm = (report.spares if report else plan.status.spares) or 0
        plan.status.spares = min(warm, running - plan.status.workers)
    if is_running(plan):
        bookkeeping.started = True
        # Workers that were told to leave train on for a while, and the wait comes after that.
        if not any(worker.running and not plan.is_lost(worker) for worker in plan.retired()):
            bookkeeping.retry_cause = None
        plan.set_state("Running", _activity(plan))
        return
    why = obstacle(plan)
    if bookkeeping.retry_cause:
        why = Why(why.reason, f"{bookkeeping.retry_cause}; {why.message}")
    if staying := moves.remark(plan):
        why = Why(why.reason, f"{why.message}; {staying}")
    plan.set_state("Recovering" if bookkeeping.started else "Pending", why)


def is_running(plan: Plan) -> bool:
    workers = plan.current_workers()
    if not plan.spec.has_agent:
        slots = plan.bookkeeping.slots
        return sum(w.running for w in workers) + sum(bool(s.done) for s in slots) >= len(slots)
    members, needed = plan.bookkeeping.members, gang.needed(plan.spec, plan.bookkeeping)
    if plan.facts.report:
        # The report may be a second old, and speak of workers that have gone since.
        has_workers = len(members) >= needed and any(worker.running for worker in workers)
        return has_workers and plan.facts.report.phase in ("Training", "Succeeded")
    if plan.facts.is_silent:
        return False
    # Training does not depend on the operator's poll, so neither does the state.
    stayers = [plan.workers.get(member.id) for member in membership.staying(members)]
    return sum(bool(worker and worker.warm) for worker in stayers) >= needed


def obstacle(plan: Plan) -> Why:
    is_queued = bool(plan.facts.queue_message)
    unhindered = sum(not (w.waiting or (is_queued and not w.node)) for w in plan.current_workers())
    is_only_for_spares = plan.spec.spares and unhindered >= plan.spec.workers
    return (None if is_only_for_spares else _hindrance(plan)) or _waiting_for(plan)


def _hindrance(plan: Plan) -> Why | None:
    if plan.facts.refusal:
        return plan.facts.refusal.why
    why = _first_hindered(plan)
    if not (words := plan.facts.queue_message) or all(w.node for w in plan.current_workers()):
        return why
    detail = f"; {why.message}" if why and not why.message.endswith(words) else ""
    return Why("Queued", f"{words}{detail}")


def _first_hindered(plan: Plan) -> Why | None:
    for worker in plan.current_workers():
        if worker.waiting and not (
            plan.spec.uses_kueue and worker.waiting.reason == "SchedulingGated"
        ):
            return Why(worker.waiting.reason, f"worker {worker.index}: {worker.waiting.message}")
    return None


def _waiting_for(plan: Plan) -> Why:
    bookkeeping, workers = plan.bookkeeping, plan.current_workers()
    if (report := plan.facts.report) and report.phase == "Failed":
        return Why("Stopping", f"training failed ({report.reason}); the workers save and exit")
    if failed := incidents.failed_among(workers):
        worker, exit = incidents.first_culprit(failed)
        return Why("WorkerExited", f"worker {worker.index} exited with code {exit.code}")
    if bookkeeping.retry_at:
        return Why("BackOff", f"restarting at {bookkeeping.retry_at:%H:%M:%S} UTC")
    old = [worker for worker in plan.retired() if worker.exit is None]
    if old and (not workers or (plan.spec.uses_kueue and len(workers) < plan.spec.workers)):
        return Why("Stopping", f"waiting for {plural(len(old), 'old worker')} to stop")
    if (scheduling := plan.spec.scheduling) and workers and not any(w.node for w in workers):
        queue = f" from queue {scheduling.queue}" if scheduling.queue else ""
        return Why("Queued", f"waiting for {scheduling.provider} to place the workers{queue}")
    if plan.facts.is_silent:
        return Why("Unreachable", "no worker answers: check their nodes and the network")
    if plan.state_is_missing and (awaited := [m for m in bookkeeping.members if m.awaited_until]):
        return Why(
            "WaitingForState",
            f"no other worker has the training state, so worker {awaited[0].worker} has until"
            f" {awaited[0].awaited_until:%H:%M:%S} UTC to answer",
        )
    running = sum(worker.running for worker in workers)
    if running < gang.needed(plan.spec, plan.bookkeeping):
        return Why("Starting", f"{running} of {plural(plan.spec.workers, 'worker')} running")
    if report and report.message:
        return Why(report.reason, report.message)
    work = "building the recipe" if plan.spec.train else "the script's other imports"
    return Why("Starting", f"the workers are loading torch and {work}")


def _activity(plan: Plan) -> Why:
    report = plan.facts.report
    reason, notes = "Training" if plan.spec.train else "Running", []
    if report and report.phase == "Training" and report.message:
        reason, notes = report.reason, [report.message]
    if plan.status.workers < plan.spec.workers and (hindrance := _hindrance(plan)):
        notes.append(f"on {plan.status.workers} of {plan.spec.workers}; {hindrance.message}")
    elif (spares := plan.status.spares or 0) < plan.spec.spares and (hindrance := _hindrance(plan)):
        notes.append(f"{spares} of {plural(plan.spec.spares, 'spare')} warm; {hindrance.message}")
    if staying := moves.remark(plan):
        notes.append(staying)
    if lost := plan.bookkeeping.ledger.steps_lost:
        notes.append(f"{plural(lost, 'step')} lost so far")
    if trouble := results.hindrance(plan) or plan.bookkeeping.results_trouble:
        notes.append(f"results are not being kept: {trouble}")
    notes = notes or [f"{plural(plan.spec.workers, 'worker')} at work"]
    protection = plan.status.protection
    # Other jobs cannot expect more than they have, and the field alone says so.
    could_be = plan.spec.has_agent and plan.spec.workers * plan.spec.processes > 1
    if protection and not protection.protected and could_be:
        notes.append(protection.line())
    return Why(reason, "; ".join(notes))
