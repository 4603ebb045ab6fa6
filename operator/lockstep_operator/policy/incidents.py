"""Tells failures, which use up the budget, from disruptions, which do not, and counts both."""

import re
from datetime import timedelta

from lockstep_api.ledger import SETUP_FAILED, Failure
from lockstep_api.roster import Member
from lockstep_api.text import listed
from lockstep_operator.policy import nodes
from lockstep_operator.policy.model import Event, Exit, Why, Worker
from lockstep_operator.policy.plan import Plan

MAX_BACKOFF_SECONDS = 300
REJECTED_SECONDS = 5
# Pods that crash or are preempted this close together are one incident.
SAME_INCIDENT_SECONDS = 10

_PEER_ERROR = re.compile(
    "Connection (closed|reset) by (remote )?peer|Broken pipe|DistNetworkError|DistStoreError"
    "|ncclRemoteError|remote process exited|Failed to recv|Read error|Socket (closed|Timeout)"
)


def disruption_of(plan: Plan, index: int) -> Why | None:
    """What took this worker away through no fault of its own, if anything did."""
    worker = plan.current(index)
    if worker is None:
        return Why("Deleted", "its pod was deleted") if plan.bookkeeping.slots[index].seen else None
    if worker.disruption:
        return worker.disruption
    if worker.deleting:
        return Why("Deleted", "its pod was deleted")
    if worker.id in plan.given_up:
        return Why("Partitioned", f"other workers could not reach it on node {worker.node}")
    if worker.exit is None and plan.is_lost(worker):
        return Why("Unreachable", f"the heartbeat from node {worker.node} stopped")
    if worker.exit and worker.exit.report and worker.exit.report.phase == "Left":
        return Why("Terminated", "it was sent SIGTERM")
    return None


def count_disruption(plan: Plan, indices: list[int], why: Why) -> None:
    index, which = indices[0], listed(list(map(str, indices)))
    who = f"workers {which} were" if indices[1:] else f"worker {which} was"
    if (worker := plan.current(index)) and worker.preempted:
        _count_preemption(plan, why)
        return
    _count(plan, len(indices), f"{who} lost ({why.reason}): {why.message}")
    if worker and worker.exit and not (worker.address or worker.deleting):
        # A node that turned this pod away may well do so again.
        plan.bookkeeping.retry_at = plan.now + timedelta(seconds=REJECTED_SECONDS)


def _count_preemption(plan: Plan, why: Why) -> None:
    """A scheduler takes a job's pods one by one."""
    last, plan.bookkeeping.preempted_at = plan.bookkeeping.preempted_at, plan.now
    if last is None or plan.now - last > timedelta(seconds=SAME_INCIDENT_SECONDS):
        _count(plan, 1, f"the job was preempted ({why.reason}): {why.message}")


def _count(plan: Plan, disruptions: int, cause: str) -> None:
    plan.status.disruptions += disruptions
    plan.bookkeeping.retry_cause = cause
    plan.events.append(Event("WorkerDisrupted", cause, warning=True))


def first_culprit(failed: list[tuple[Worker, Exit]]) -> tuple[Worker, Exit]:
    """Exit times are in whole seconds, and a culprit may be slower to exit than its victims."""

    def order(candidate: tuple[Worker, Exit]) -> tuple[object, ...]:
        worker, exit = candidate
        killed = exit.reason == "OOMKilled" or exit.code > 128
        took_the_blow = exit.reason != "OOMKilled" and bool(_PEER_ERROR.search(exit.message))
        return took_the_blow, exit.at, not killed, worker.index

    return min(failed, key=order)


def failure_of(plan: Plan, worker: Worker, exit: Exit) -> Failure:
    return Failure(
        worker=worker.index,
        rank=worker.index if plan.spec.processes == 1 else None,
        reason=exit.reason,
        exit_code=max(exit.code, 0),
        message=exit.message,
        node=worker.node if plan.facts.nodes else None,
    )


def count_failure(plan: Plan, failure: Failure, culprit: Worker | None) -> None:
    """Ends the job or sets the time of the next try. The culprit's pod is kept for its log."""
    ledger = plan.bookkeeping.ledger
    step = plan.status.progress.step if plan.status.progress else 0
    last = plan.status.last_failure
    if failure.node and last and (last.worker, last.node) == (failure.worker, failure.node):
        failure = failure.model_copy(update={"is_repeat": True})
    repeated = None if step else failure.startup_verdict(last)
    ledger.forgive_if_past(step)
    ledger.pod_failures += 1
    plan.status.last_failure = failure
    if culprit:
        plan.bookkeeping.culprit = Member(worker=culprit.index, incarnation=culprit.incarnation)
    # The installer's words are all that there is to know, and the trainer's log is empty.
    words = f": {failure.message}" if failure.reason == SETUP_FAILED else ""
    plan.events.append(Event("WorkerFailed", failure.headline, warning=True))
    nodes.note_failure(plan, failure)
    if verdict := ledger.verdict(failure, plan.job.limits) or repeated:
        plan.finish("Failed", Why(verdict[0], verdict[1] + words))
        return
    delay = min(2 ** min(ledger.streak - 1, 16) - 1, MAX_BACKOFF_SECONDS)
    plan.bookkeeping.retry_at = plan.now + timedelta(seconds=delay)
    plan.bookkeeping.retry_cause = failure.headline + words


def failed_among(workers: list[Worker]) -> list[tuple[Worker, Exit]]:
    return [(worker, worker.exit) for worker in workers if worker.exit and worker.exit.code != 0]
