"""What the supervisor needs of the world. The agent has the real things, the simulation others."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple, Protocol

from lockstep.protocol.heartbeat import Heartbeat
from lockstep.protocol.messages import Metrics, Outcome, Round, StorageStatus, Summary
from lockstep.protocol.rank_messages import Notice, Put, RankMessage
from lockstep.protocol.snapshots import Endpoint, Snapshot
from lockstep_api.job import Assignment
from lockstep_api.ledger import Ledger
from lockstep_api.status import Progress


class Process(Protocol):
    """One that the agent has started, or that has connected to it.

    It reports back through the supervisor's `hear`, `disconnected`, `got_stack` and `exited`.
    """

    @property
    def heartbeat(self) -> Heartbeat | None:
        """None until it has connected, which a shell never does."""

    def send(self, message: RankMessage) -> None: ...
    def terminate(self) -> None: ...
    def kill(self) -> None: ...
    def is_stopped(self) -> bool: ...
    def request_stack(self) -> None: ...


class Rendezvous(NamedTuple):
    """What a script's processes are told, so that they can form their own process group."""

    round: int
    host: str
    port: int
    origin: str = ""
    """The UID of the job that began the run, from which its random numbers and trackers derive."""
    auto_resume: bool = False
    """Whether a framework's trainer is to recover with no call of `resume`."""


class Processes(Protocol):
    """Starts the worker's processes."""

    @property
    def count(self) -> int:
        """How many to start: one for each rank, or one command that starts the ranks itself."""

    @property
    def is_warm(self) -> bool: ...
    def warm_up(self, index: int, workers: int) -> None:
        """Gets the fork servers ready for that place among so many workers."""

    def start(self, local_rank: int, rendezvous: Rendezvous | None) -> Process: ...
    def start_launched(self, local_rank: int, rendezvous: Rendezvous) -> Process:
        """A rank that the command's launcher has asked for."""

    def release_launcher(self) -> None:
        """Lets it exit with code 0."""

    def free_port(self) -> int: ...
    def kill_strays(self) -> Future[None]:
        """Whatever a script's round has left running."""


class Snapshots(Protocol):
    """The worker's cache of snapshots."""

    endpoint: Endpoint
    round: tuple[int, int] | None
    """That whose second copies it accepts from other workers, with its generation."""

    @property
    def held(self) -> list[Snapshot]: ...
    def fetch(self, snapshot: Snapshot) -> Future[Snapshot]: ...
    def drop(self, is_unwanted: Callable[[Snapshot], bool]) -> None: ...
    def roll_back(self) -> None:
        """From now on it holds only the last state that has passed the replica check."""


class RunFolder(Protocol):
    """The worker's part in the run's folder."""

    @property
    def status(self) -> StorageStatus | None: ...
    @property
    def stored_frozen(self) -> list[str]: ...
    def enter_round(self, round: Round, *, is_writer: bool) -> None: ...
    def leave_round(self, *, is_planned: bool) -> None: ...
    def save(self, snapshots: Sequence[Snapshot], round: int, generation: int) -> None: ...
    def note_uploads_elsewhere(self) -> None:
        """Another worker is still sending its parts of a checkpoint."""

    def find_origin(self) -> Future[str]: ...
    def note_origin(self, origin: str) -> None: ...
    def log_progress(self, progress: Progress) -> None: ...
    def finish(self, progress: Progress | None) -> Future[str | None]:
        """At a script's end. Gives the reason if the last checkpoint could not be saved."""

    def close(self, *, is_last_copy: bool, has_failed: bool) -> Future[None]: ...


class Memory(Protocol):
    """The room for the worker's copies. `allocator` has the details."""

    peak_bytes: int
    job_peak_bytes: int
    has_run_out: bool
    shortage: str | None


class Results(Protocol):
    """Copies the files that would otherwise go with the pod. `results.sync` has the details."""

    generation: int
    needs_pull: bool
    trouble: str | None

    @property
    def has_files(self) -> bool: ...
    def share(self) -> Future[None]: ...
    def push(self, patience: float) -> Future[None]: ...
    def pull(self) -> Future[None]: ...


class World(NamedTuple):
    """All of those together."""

    processes: Processes
    snapshots: Snapshots
    run_folder: RunFolder
    memory: Memory
    results: Results | None = None
    gpu_trouble: str | None = None
    """What was wrong with the pod's GPUs before any of its processes had used them."""


class Owner(Protocol):
    """The worker, which knows about the job as a whole."""

    job: Assignment
    node: str
    summary: Summary
    ledger: Ledger
    hang_timeout: int
    step: int

    @property
    def may_move(self) -> bool:
        """Whether the operator may be about to give this worker another machine."""

    def hear(self, message: Metrics | Notice | Outcome | Put) -> None: ...
    def changed(self) -> None:
        """From any thread: asks for a call of the supervisor's `advance`, and for a heartbeat."""
