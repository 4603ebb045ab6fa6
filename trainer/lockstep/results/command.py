"""Runs the command of a `Recreate` job, and does for its files what an agent would."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from lockstep.results.log_keeper import keeping_output
from lockstep.results.sync import ResultsSync
from lockstep_api import SECRET_VARIABLE
from lockstep_api.results import FAILURE_PATIENCE_SECONDS, PATIENCE_SECONDS, ResultsSettings

_PASSED_ON = (
    *(signal.SIGTERM, signal.SIGINT, signal.SIGHUP),
    *(signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2),
)


def run(command: list[str], report_file: Path) -> int:
    """Returns the command's exit code, as a shell would give it."""
    secret = os.environ.pop(SECRET_VARIABLE, "").encode()
    with keeping_output(secret):
        return _run_with_files(command, report_file, secret)


def _run_with_files(command: list[str], report_file: Path, secret: bytes) -> int:
    settings = ResultsSettings.read(os.environ)
    sync = ResultsSync.from_environment(secret, is_script=True)
    if not (settings and sync):
        return _wait_for(command)[0]
    sync.generation = int(os.environ["LOCKSTEP_ATTEMPT"])
    if sync.needs_pull:
        sync.pull().result()
    code, was_stopped = _wait_for(command)
    patience = FAILURE_PATIENCE_SECONDS if code else PATIENCE_SECONDS
    sync.push(0 if was_stopped else patience).result()
    if sync.trouble:
        print(f"lockstep: warning: not all files are kept: {sync.trouble}", file=sys.stderr)
        if not code:  # after a failure, the operator takes the end of the log instead
            _report(report_file, settings.job_uid, sync.trouble)
    return code


def _wait_for(command: list[str]) -> tuple[int, bool]:
    """Its exit code, and whether it was asked to stop."""
    received: list[int] = []
    process = subprocess.Popen(command)

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        process.send_signal(number)

    for number in _PASSED_ON:
        signal.signal(number, pass_on)
    code = process.wait()
    return 128 - code if code < 0 else code, signal.SIGTERM in received


def _report(file: Path, job_uid: str, trouble: str) -> None:
    """Adds to what `lockstep.report` may have left there."""
    from lockstep_api.report import Report, termination_bytes  # pydantic would cost every pod

    report = Report.parse(file.read_bytes(), job_uid) or Report(job_uid=job_uid)
    report.results_trouble = trouble[:300]
    file.write_text(report.termination_message(termination_bytes(os.environ)))
