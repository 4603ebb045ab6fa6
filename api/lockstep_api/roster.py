"""The roster: who trains together. The operator writes it and the leader's agent reads it."""

from datetime import datetime

from lockstep_api.base import Record
from lockstep_api.ledger import Ledger, Limits

ROSTER_VERSION = 2
"""Only a job with spares gets 2: an agent that knows 1 would train on every member."""

WorkerId = tuple[int, int]
"""A worker's index and incarnation. Within a job, no two pods ever share one."""


class Member(Record):
    worker: int
    incarnation: int
    address: str = ""
    """host:port of its agent."""
    leaving: bool | None = None
    relieved: bool | None = None
    """Its successor has a node, and nothing is known to be in its way."""
    is_faulty: bool | None = None
    """It leaves a faulty machine, so it does not train on until its successor is warm."""
    awaited_until: datetime | None = None
    """It has stopped answering, and may hold the only state. Until then it may bring that back."""

    @property
    def id(self) -> WorkerId:
        return self.worker, self.incarnation


class Roster(Record):
    version: int = 1
    generation: int
    members: list[Member]
    quorum: int
    """How many members it takes to train."""
    workers: int | None = None
    """How many the job wants. No round has more."""
    step: int = 0
    """The step in the job's status, from which a leader with no memory tells what was lost."""
    limits: Limits
    ledger: Ledger
