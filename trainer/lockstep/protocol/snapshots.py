"""Names the snapshots of a training state, and says where they are."""

from dataclasses import dataclass
from typing import NamedTuple


class StateVersion(NamedTuple):
    """Names a training state: equal versions have equal bits, and the larger one is further."""

    step: int
    phase: int
    """How much of what follows the step is done, such as an evaluation."""
    round: int
    generation: int = 0

    @property
    def origin(self) -> tuple[int, int]:
        """The round that trained it, and that round's generation."""
        return self.round, self.generation


class Endpoint(NamedTuple):
    """Where an agent serves its snapshots. Only the job's own workers are told the token."""

    host: str = ""
    port: int = 0
    token: str = ""


@dataclass(frozen=True)
class Snapshot:
    """An archive in an agent's memory: a replicated state, or one piece of a sharded one."""

    id: str
    version: StateVersion
    nbytes: int
    shard: int | None = None
    """None for what all ranks hold alike."""
    shards: int = 0
    """How many parts complete it. 0 if the state is replicated."""
    is_primary: bool = True
    """False for a part's second copy, and for a replica's under hybrid sharding."""
    endpoint: Endpoint = Endpoint()  # noqa: RUF009
    is_checked: bool = False
    """It was taken as the replicas were found alike, and steps may have been trained since."""

    def has_content_of(self, other: "Snapshot") -> bool:
        return (self.version, self.shard) == (other.version, other.shard)


@dataclass(frozen=True)
class RestorePlan:
    """The snapshots that make up one whole state."""

    common: Snapshot
    parts: list[Snapshot]
    """One for each shard, in order."""

    @property
    def version(self) -> StateVersion:
        return self.common.version
