"""`Recreate` jobs: what a script says through `lockstep.report`, and when its silence is a hang."""

from lockstep_api.ledger import Failure
from lockstep_operator.policy import reports
from lockstep_operator.policy.plan import Plan


def absorb(plan: Plan) -> None:
    """Only this attempt speaks, and it may well have resumed from an earlier step."""
    workers = plan.current_workers()
    ids = {worker.id for worker in workers}
    at_exit = [worker.exit.report for worker in workers if worker.exit and worker.exit.report]
    if troubles := [report.results_trouble for report in at_exit if report.results_trouble]:
        plan.bookkeeping.results_trouble = troubles[0]
    for report in (*at_exit, plan.facts.report):
        if not (report and report.progress and report.worker and report.worker in ids):
            continue
        speaker = plan.bookkeeping.speaker
        # The lowest worker that has spoken has the word, even after its exit.
        if speaker is None or speaker[1] != report.worker[1] or report.worker <= speaker:
            plan.bookkeeping.speaker = report.worker
            reports.show(plan, report.progress)
            return


def hang(plan: Plan) -> Failure | None:
    """Judged by the worker's own clock, so that a lost connection to it is no hang."""
    report, timeout = plan.facts.report, plan.spec.hang_timeout_seconds
    if not (report and report.last_failure and 0 < timeout <= report.silent_seconds):
        return None
    running = any(
        worker.id == report.worker and worker.running for worker in plan.current_workers()
    )
    if not running or report.reason == "Exiting":
        return None
    step = report.progress.step if report.progress else 0
    silence = f"no report for {report.silent_seconds} s after step {step}"
    node = plan.workers[report.worker].node if plan.facts.nodes and report.worker else None
    known = {"message": f"{report.last_failure.message}\n{silence}", "node": node}
    return Failure.model_validate(dict(report.last_failure) | known)
