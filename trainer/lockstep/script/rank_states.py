"""Every rank's own state, on every rank: its variables, its generators and its place in the data.

So any one survivor, and any checkpoint, has all that each rank needs. The ranks send each other
only what has changed, and a large tensor that is alike on all of them is not sent at all.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from lockstep.notices import warn
from lockstep.script import peers
from lockstep.script.items import Item
from lockstep.state import packing
from lockstep.tracking import objects
from lockstep.tracking.changes import Update
from lockstep.tracking.entries import SHARED, TOO_LARGE, Entries, is_part, read_entry

# Of the tensors that differ between the ranks.
_RANK_BYTES = 64 * 2**20
_JOB_BYTES = 1024 * 2**20
# Larger variables are no part of what orders the data.
_EPOCH_START_BYTES = 16 * 2**20

Delta = Mapping[str, bytes | None]


class States(NamedTuple):
    """All ranks' at one point of the script. No dict in it is ever changed."""

    own: list[Entries]
    shared: dict[str, Tensor]

    def of(self, rank: int) -> Entries:
        """After a resize, a new rank takes over the last rank's."""
        return self.own[min(rank, len(self.own) - 1)] if self.own else {}

    def state_dict(self) -> dict[str, Any]:
        own = [packing.tensor_of(objects.to_bytes(entries)) for entries in self.own]
        return {"own": own, "shared": self.shared}

    @classmethod
    def load(cls, saved: Mapping[str, Any]) -> "States":
        own = [objects.from_bytes(packing.raw_bytes(data)) for data in saved["own"]]
        return cls(own, dict(saved["shared"]))


def note_name(key: str) -> str:
    """That of an entry of Lockstep's own, which no variable can have."""
    return f"\0{key}"


def read_note(entries: Entries, key: str, default: Any = None) -> Any:
    data = entries.get(note_name(key))
    return default if data is None else objects.from_bytes(data)


def variable_of(name: str) -> str:
    return name.partition("\0")[0]


class RankStates(Item):
    """An item of the state. All ranks call `exchange` at the same points of the script."""

    def __init__(self) -> None:
        super().__init__(None)
        self.latest = States([], {})
        self.at_epoch_start = States([], {})
        self.at_workers_start = States([], {})
        """Persistent workers keep the data set as it was in the epoch that started them."""
        self.guessed: list[str] = []
        """The variables of which `guess` has given other ranks an older value."""
        self.differing: set[str] = set()
        """The entries that the ranks have each changed in their own way, since an update."""
        self._guess: States | None = None
        self._own_tensors: set[str] = set()
        self._expected: dict[str, int] = {}
        self._exported: list[tuple[States, dict[str, Any]]] = []

    def exchange(self, update: Update, point: str) -> None:
        """`point` names the place in a step, since messages of one place have similar sizes."""
        entries = dict(update.entries)
        entries |= self._as_entries(update, self._own_tensors & update.tensors.keys())
        sums = {name: total for name, total in update.checksums.items() if name not in entries}
        said = self._gather((entries, sums), point)
        deltas: list[dict[str, bytes | None]] = [delta for delta, _ in said]
        named = {name for _, theirs in said for name in theirs}
        alike = {name for name in sums if all(one.get(name) == sums[name] for _, one in said)}
        if unlike := named - alike:
            self._own_tensors |= unlike
            more = self._gather(self._as_entries(update, unlike & sums.keys()), "tensors")
            deltas = [delta | theirs for delta, theirs in zip(deltas, more, strict=True)]
        if self._guess:
            first, changed = (
                deltas[0],
                {name for delta in deltas for name in delta if variable_of(name)},
            )
            self.differing |= {n for n in changed if any(d.get(n) != first.get(n) for d in deltas)}
        before = [{}] * len(deltas) if update.is_whole else self.latest.own
        markers = dict.fromkeys(alike, SHARED)
        own = [_applied(old, new | markers) for old, new in zip(before, deltas, strict=True)]
        self.latest = States(own, self._with_shared(own, update, alike))
        self._guess = None
        self.guessed = []

    def _gather(self, message: Any, point: str) -> list[Any]:
        gathered = peers.gather_bytes(objects.to_bytes(message), self._expected.get(point, 0))
        self._expected[point] = max(map(len, gathered)) + 256
        return list(map(objects.from_bytes, gathered))

    def _as_entries(self, update: Update, names: set[str]) -> dict[str, bytes]:
        if not names:
            return {}
        limit = min(_RANK_BYTES, _JOB_BYTES // peers.size())
        mine = {} if update.is_whole else self.latest.of(peers.rank())
        room = limit - sum(len(mine.get(name, b"")) for name in self._own_tensors - names)
        entries = {}
        for name in sorted(names, key=lambda name: update.tensors[name].nbytes):
            if (room := room - update.tensors[name].nbytes) >= 0:
                entries[name] = objects.to_bytes(objects.copy_of_tensor(update.tensors[name]))
                continue
            entries[name] = TOO_LARGE
            warn(
                f"{variable_of(name)} differs between the ranks, and each may keep {limit >> 20}"
                " MiB of its own, so a recovery will not be exact: make it alike on all ranks"
            )
        return entries

    def _with_shared(self, own: list[Entries], update: Update, new: set[str]) -> dict[str, Tensor]:
        """A tensor that has changed only once may be a constant, and is kept off the GPU."""
        shared = self.latest.shared
        copies = {
            name: tensor.clone() if name in shared else packing.cpu_copy(name, tensor)
            for name in new
            for tensor in [update.tensors[name]]
        }
        used = (name for name in shared if any(one.get(name) == SHARED for one in own))
        return {name: shared[name] for name in used} | copies

    def guess(self, update: Update) -> None:
        """For a commit that cannot wait for `exchange`, since the weights have changed already.

        What the ranks had alike at the update, the others are taken to have changed as this one.
        """
        latest, me = self.latest, peers.rank()
        delta = update.entries | dict.fromkeys(update.tensors, SHARED)
        mine = latest.of(me)
        unlike = {n for n in delta if any(one.get(n) != mine.get(n) for one in latest.own)}
        unlike |= self.differing | (self._own_tensors & update.tensors.keys())
        doubted = set(map(variable_of, unlike)) - {""}
        common = {name: data for name, data in delta.items() if variable_of(name) not in doubted}
        own = [_applied(old, delta if r == me else common) for r, old in enumerate(latest.own)]
        self._guess = States(own, self._with_shared(own, update, set(update.tensors)))
        self.guessed = sorted(doubted)

    def note_epoch_start(self) -> None:
        def small(entries: Entries) -> Entries:
            sizes = ((n, data) for n, data in entries.items() if not is_part(n))
            large = {n for n, data in sizes if read_entry(data).nbytes > _EPOCH_START_BYTES}
            return {name: data for name, data in entries.items() if variable_of(name) not in large}

        own = list(map(small, self.latest.own))
        shared = {n: t for n, t in self.latest.shared.items() if any(n in one for one in own)}
        self.at_epoch_start = States(own, shared)

    def remember(self) -> None:
        states = {
            "latest": self._guess or self.latest,
            "atEpochStart": self.at_epoch_start,
            "atWorkersStart": self.at_workers_start,
        }
        self._remembered = states, self.guessed

    def state_dict(self) -> dict[str, Any]:
        states, guessed = self._remembered
        # Those of an epoch's start stay the same from one copy to the next, and grow with the job.
        known = {id(one): exported for one, exported in self._exported}
        self._exported = pairs = [
            (one, known.get(id(one)) or one.state_dict()) for one in states.values()
        ]
        exported = {name: dict(tree) for name, (_, tree) in zip(states, pairs, strict=True)}
        return exported | {"guessed": guessed}

    def load_state_dict(self, saved: Any) -> None:
        if saved:
            self.latest = States.load(saved["latest"])
            self.at_epoch_start = States.load(saved["atEpochStart"])
            self.at_workers_start = States.load(saved["atWorkersStart"])
            self.guessed = saved["guessed"]


def _applied(entries: Entries, delta: Delta) -> Entries:
    if not delta:
        return entries
    merged: dict[str, Any] = {**entries, **delta}
    for name in [name for name, data in delta.items() if data is None]:
        del merged[name]
    return merged
