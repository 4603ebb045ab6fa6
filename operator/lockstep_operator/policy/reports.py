"""Takes over what the workers say: progress, failures inside pods, and how training ended."""

import zlib

from lockstep_api.report import MAX_NOTICES, Report
from lockstep_api.status import Progress
from lockstep_operator.policy import curve, nodes
from lockstep_operator.policy.model import Event, Why
from lockstep_operator.policy.plan import Plan

_WARNING = "warning: "


def absorb(plan: Plan) -> None:
    if plan.facts.report:
        _take_progress(plan, plan.facts.report)
    members = {member.id for member in plan.bookkeeping.members}
    members |= {worker.id for worker in plan.current_workers()}
    for worker in plan.workers.values():
        # What a worker says after it was given up on may be long out of date.
        if worker.id not in members or not worker.exit or not (report := worker.exit.report):
            continue
        _take_progress(plan, report)
        if report.phase == "Succeeded" or report.phase == "Failed":
            plan.finish(report.phase, Why(report.reason, report.message))
            return


def _take_progress(plan: Plan, report: Report) -> None:
    known = plan.bookkeeping.ledger
    plan.bookkeeping.ledger = known.merged(report.ledger)
    if report.last_failure and report.ledger.process_failures > known.process_failures:
        plan.status.last_failure = report.last_failure
        plan.events.append(Event("WorkerFailed", report.last_failure.headline, warning=True))
        nodes.note_failure(plan, report.last_failure)
    if report.last_recovery and report.ledger.recoveries > known.recoveries:
        plan.status.last_recovery = report.last_recovery
        lost = report.last_recovery.steps_lost > 0
        plan.events.append(Event("Recovered", report.last_recovery.line(), warning=lost))
    if report.survives_node_loss is not None:
        plan.bookkeeping.holds_state = True
    plan.status.protection = report.protection or plan.status.protection
    if report.keeps_results:
        plan.bookkeeping.results_trouble = report.results_trouble
    _take_warnings(plan, report.notices)
    if report.progress is None:
        return
    # Reports arrive in any order, so a lower step counts only when steps were in fact lost.
    went_back = report.ledger.steps_lost > known.steps_lost
    shown = plan.status.progress
    if shown is None or report.progress.step >= shown.step or went_back:
        show(plan, report.progress)
        if report.goodput is not None:
            plan.status.goodput = round(report.goodput, 3)


def _take_warnings(plan: Plan, notices: list[str]) -> None:
    for notice in notices:
        known, checksum = plan.bookkeeping.warnings or [], zlib.crc32(notice.encode())
        if notice.startswith(_WARNING) and checksum not in known:
            plan.bookkeeping.warnings = [*known, checksum][-4 * MAX_NOTICES :]
            plan.events.append(Event("TrainerWarning", notice.removeprefix(_WARNING), warning=True))


def show(plan: Plan, progress: Progress) -> None:
    shown = plan.status.progress = _rounded(progress.finite())
    if shown.loss is not None:
        plan.bookkeeping.loss_curve = curve.extended(
            plan.bookkeeping.loss_curve or [], shown.step, shown.loss
        )


def _rounded(progress: Progress) -> Progress:
    """Six digits keep kubectl's columns narrow. The run's folder has the exact metrics."""
    short = {name: float(f"{v:.6g}") for name, v in progress if isinstance(v, float)}
    return progress.model_copy(update=short)
