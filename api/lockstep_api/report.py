"""The report: what a worker tells the operator, over HTTP and in its termination message."""

import contextlib
import json
from collections.abc import Mapping
from typing import Literal, Self

from pydantic import Field, ValidationError
from pydantic_core import from_json

from lockstep_api import METRICS_PORT
from lockstep_api.base import Record
from lockstep_api.ledger import Counter, Failure, Ledger
from lockstep_api.roster import WorkerId
from lockstep_api.spec import MAX_WORKERS
from lockstep_api.status import Progress, Protection, Recovery
from lockstep_api.text import Message, Reason, head, tail

REPORT_VERSION = 1
REPORT_PATH = "/report"
READY_PATH = "/ready"
MAX_NOTICES = 8
MAX_REPORT_BYTES = 64 * 1024
# The kubelet's limits. It divides the second evenly among a pod's containers.
TERMINATION_MESSAGE_BYTES, POD_TERMINATION_BYTES = 4096, 12 * 1024
TERMINATION_BYTES_VARIABLE = "LOCKSTEP_TERMINATION_BYTES"

Phase = Literal["Starting", "Training", "Recovering", "Succeeded", "Failed", "Left"]


def termination_bytes(environment: Mapping[str, str]) -> int:
    """How much of this container's termination message reaches the operator."""
    return int(environment.get(TERMINATION_BYTES_VARIABLE, TERMINATION_MESSAGE_BYTES))


class ReporterSettings(Record):
    """What a `command` worker needs for `lockstep.report`. It comes as one variable."""

    name: str
    namespace: str
    uid: str
    worker: WorkerId
    socket: str
    host: str = ""
    port: int = METRICS_PORT
    termination_file: str = "/dev/termination-log"

    def as_variables(self) -> dict[str, str]:
        return {"LOCKSTEP_REPORTER": self.model_dump_json(exclude_defaults=True)}


class Complaint(Record):
    """What speaks against a worker's machine, other than a failure."""

    worker: tuple[Counter, Counter]
    reason: Literal["Straggler", "DeviceCheck"]
    message: Message


class Report(Record):
    version: int = REPORT_VERSION
    job_uid: str = Field(max_length=64)
    phase: Phase = "Starting"
    reason: Reason = "Starting"
    message: Message = ""
    progress: Progress | None = None
    goodput: float | None = Field(default=None, ge=0, le=1)
    ledger: Ledger = Field(default_factory=Ledger)
    last_failure: Failure | None = None
    last_recovery: Recovery | None = None
    saved_step: Counter | None = None
    """That of the newest checkpoint."""
    unreachable: list[tuple[Counter, Counter]] = Field(default=[], max_length=2 * MAX_WORKERS)
    """Members whose heartbeat has stopped."""
    complaints: list[Complaint] = Field(default=[], max_length=MAX_NOTICES)
    spares: Counter | None = None
    """Those that are warm and idle, in a job that has any."""
    protection: Protection | None = None
    survives_node_loss: bool | None = None
    keeps_results: bool | None = None
    """Unset by an agent of an earlier release, which sends nothing to a results pod."""
    results_trouble: Message | None = None
    """Why some of the workers' files are not kept."""
    notices: list[Message] = Field(default=[], max_length=MAX_NOTICES)
    """Things to tell the user once, such as where training resumed."""
    worker: tuple[Counter, Counter] | None = None
    """In a `Recreate` job, who speaks."""
    silent_seconds: Counter = 0
    """In a `Recreate` job, the time since the last call; `last_failure` then says where it is."""

    @classmethod
    def parse(cls, text: str | bytes, job_uid: str) -> Self | None:
        """None for anything but a report of this job: workers run users' code."""
        if len(text) > MAX_REPORT_BYTES:
            return None
        try:
            report = cls.model_validate_json(text)
        except ValidationError:
            return None
        return report if report.job_uid == job_uid else None

    @classmethod
    def parse_termination(cls, text: str, job_uid: str) -> Self | None:
        """Also one that the kubelet has cut, as for a released agent or many injected sidecars."""
        if (report := cls.parse(text, job_uid)) or not text.startswith('{"version":'):
            return report
        with contextlib.suppress(ValueError):
            # Without the last value, which may be half a number.
            fields = from_json(text.rpartition(",")[0], allow_partial=True)
            while "phase" in fields and not (report := cls.parse(json.dumps(fields), job_uid)):
                fields.popitem()
        return report

    def suspects(self) -> set[WorkerId]:
        return set(self.unreachable)

    def termination_message(self, room: int = TERMINATION_MESSAGE_BYTES) -> str:
        """As much as fits. The kubelet would cut off the end, whatever stands there."""
        report = self.model_copy(deep=True, update={"unreachable": [], "complaints": []})
        limit = room
        while len((text := report.to_json()).encode()) > room:
            limit = limit * 3 // 4
            report.message = tail(report.message, max(limit, 64))
            if report.last_failure:
                report.last_failure.message = tail(report.last_failure.message, max(limit, 64))
            if report.protection:
                report.protection.message = head(report.protection.message, max(limit, 64))
            if limit < 1000:
                report.notices = []
                if report.progress and report.progress.metrics:
                    report.progress.metrics.popitem()
                elif not limit:
                    break
        return text
