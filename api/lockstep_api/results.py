"""What the operator tells a worker about keeping its files. It needs only the standard library."""

import json
from collections.abc import Mapping
from typing import NamedTuple, Self

VARIABLE = "LOCKSTEP_RESULTS"
WORKDIR = "workdir"
"""The folder of a run that holds what its scripts wrote to their working directory."""
DROPPED = ".dropped"
"""The folder in which a results pod leaves an empty file for each that it had no room for."""
UPLOADS = ".uploads"
INCOMPLETE_MARK = ".lockstep-incomplete"
"""With a pod's name, stands in a new folder of the store until that pod's files are all there."""
INCOMPLETE = "ResultsIncomplete"
PATIENCE_SECONDS = 300
"""How long a worker keeps trying to send its last files, or to fetch those it starts with."""
FAILURE_PATIENCE_SECONDS = 10


class ResultsSettings(NamedTuple):
    """Comes as a variable, which an agent that is too old for it ignores."""

    job_uid: str
    address: tuple[str, int] | None
    """Of the job's results pod. None if the job has storage."""
    volumes: list[str]
    """Where volumes are mounted that outlive the pod, and so need no copy."""
    may_hold_files: bool = False
    """Whether the store may have files for this pod, of which no other worker can tell it."""
    workdir: str = WORKDIR

    def to_json(self) -> str:
        return json.dumps(self._asdict())

    @classmethod
    def read(cls, environment: Mapping[str, str]) -> Self | None:
        if VARIABLE not in environment:
            return None
        given = json.loads(environment[VARIABLE])
        address = given["address"] and tuple(given["address"])
        return cls(
            given["job_uid"], address, given["volumes"], given["may_hold_files"], given["workdir"]
        )
