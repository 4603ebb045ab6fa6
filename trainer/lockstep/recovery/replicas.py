"""Compares the ranks' copies of the replicated state, which must be the same bit for bit."""

import contextlib
import math
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from lockstep.errors import BadInput, Interrupted
from lockstep.notices import warn
from lockstep.protocol.rank_messages import Left, Raised, RankMessage, RollBack
from lockstep.recovery.context import Peers, Position
from lockstep.state import fingerprint
from lockstep.state.registry import Registry

# Between unlike machines only the tensors' norms are compared, to this relative tolerance.
_ROUNDING = 1e-3
_CAUSES = (
    "The likely cause is code that changes it from a rank's own batch, rank or random numbers:"
    " initialisation from the first batch, an Embedding with max_norm, an update in on_step or"
    " score, or in a script a forward pass past DistributedDataParallel or a last one inside"
    " no_sync. Make that change the same on all ranks. If there is none, suspect the hardware."
)


class Mismatch(NamedTuple):
    """The first name whose value differs, and the ranks that agree on each value, most first."""

    name: str
    camps: list[list[int]]

    def describe(self) -> str:
        camps = (f"rank{'s' * (len(c) > 1)} {_first_few(c)}" for c in self.camps[:4])
        return f"{self.name} differs between {' and '.join(camps)}"


def _first_few(things: Sequence[object]) -> str:
    return ", ".join(map(str, things[:8])) + ", ..." * (len(things) > 8)


def mismatches(
    tables: Sequence[Mapping[str, Any]], same: Callable[[Any, Any], bool]
) -> list[Mismatch]:
    """`tables` has each rank's values by name."""
    found = []
    for name in dict.fromkeys(name for table in tables for name in table):
        camps: list[list[int]] = []
        values = [table.get(name, 0) for table in tables]
        for rank, value in enumerate(values):
            camp = next((camp for camp in camps if same(values[camp[0]], value)), None)
            camps.append([rank]) if camp is None else camp.append(rank)
        if len(camps) > 1:
            found.append(Mismatch(name, sorted(camps, key=len, reverse=True)))
    return found


def outlier(found: list[Mismatch], lineages: Sequence[str]) -> int | None:
    """The one rank against which a majority agrees on everything, if there is one.

    Ranks of one lineage have shared an unchecked state, so their agreement counts as one vote.
    """
    majority, *others = found[0].camps
    votes = {lineages[rank] for rank in majority}
    is_one = len(votes) > 1 and len(others) == 1 and len(others[0]) == 1
    return others[0][0] if is_one and all(one.camps == found[0].camps for one in found) else None


def _is_close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=_ROUNDING) or (
        math.isnan(first) and math.isnan(second)
    )


class ReplicaCheck:
    """One round's checks. All ranks call them at the same points, and reach the same verdict."""

    def __init__(
        self,
        registry: Registry,
        position: Position,
        group: Peers,
        send: Callable[[RankMessage], None],
        every: int,
        lineage: str = "",
    ) -> None:
        """`lineage` is that of the state which this rank has kept or loaded."""
        self._send = send
        self._registry = registry
        self._position = position
        self._group = group
        self._every = every
        self._due_at = position.step + 1
        self._checked: object = None
        is_checked = position.checked_step == position.step
        self.lineage = lineage if lineage and not is_checked else uuid.uuid4().hex
        """The same on ranks that have copied one another since the last check."""

    def is_due(self) -> bool:
        """After a round's first step, and then at intervals."""
        return self._position.step >= self._due_at and self._group.size > 1

    def run(self) -> None:
        """Call it before the state is saved. It returns only if the replicas are alike."""
        position, group = self._position, self._group
        if group.size == 1 or self._checked == (position.step, position.phase):
            return
        required, expected = self._registry.replicated()
        tables = [_fingerprints(required), _fingerprints(expected)]
        totals = group.gather([sum(table.values()) for table in tables])
        required_totals, expected_totals = map(set, zip(*totals, strict=True))
        if len(required_totals) > 1:
            self._judge(self._compare(required, tables[0]))
        elif len(expected_totals) > 1:
            for mismatch in mismatches(group.gather(tables[1]), int.__eq__)[:1]:
                warn(
                    f"{mismatch.name} differs between the ranks. If training depends on it, a"
                    " recovery is not exact: make it a buffer, which all ranks take from rank 0"
                )
        with self._registry.backing_up():
            position.checked_step = position.step
        self._checked = position.step, position.phase
        self.lineage = uuid.uuid4().hex
        if position.step >= self._due_at:
            self._due_at = (position.step // self._every + 1) * self._every

    def _compare(self, tensors: dict[str, Any], table: dict[str, int]) -> list[Mismatch]:
        group = self._group
        if len(kinds := set(group.gather(_hardware(group.device)))) == 1:
            return mismatches(group.gather(table), int.__eq__)
        warn(
            f"the ranks compute on different hardware ({_first_few(sorted(kinds))}) and round"
            " differently: only the norms of their tensors are compared, and recovery is not exact"
        )
        values = {name: fingerprint.values_of(tensor) for name, tensor in tensors.items()}
        norms = {
            name: float(value.abs().sum(dtype=torch.float64)) for name, value in values.items()
        }
        return mismatches(group.gather(norms), _is_close)

    def _judge(self, found: list[Mismatch]) -> None:
        if not found:
            return
        group, step, checked = self._group, self._position.step, self._position.checked_step
        odd = outlier(found, group.gather(self.lineage))
        more = f" (and {len(found) - 1} more)" if found[1:] else ""
        facts = f"{found[0].describe()}{more} after step {step}"
        since = f"They were last alike after step {min(checked, step)}"
        self._registry.invalidate()
        # A machine's fault splits the ranks in two, and does not come back with the same steps.
        is_back = checked < group.signals.round.mismatch_step
        if is_back or any(len(one.camps) > 2 for one in found):
            self._meet()
            again = ", on a second try too" if is_back else ""
            raise BadInput(f"the replicas have diverged: {facts}{again}. {since}. {_CAUSES}")
        # Its gradients have reached every rank, so the majority's state is spoilt too.
        self._send(RollBack(step))
        self._meet()
        if group.rank == (odd or 0):
            blame = "" if odd is None else f" Rank {odd} alone disagrees: suspect its machine."
            report = f"{facts}.{blame} {since}, and training goes back"
            self._send(Raised("ReplicaMismatch", report, unprinted=report, is_shared=odd is None))
            self._send(Left())
        group.signals.wait_until(lambda: False)

    def _meet(self) -> None:
        """No rank may end the round before all know the verdict, or one could save a bad state."""
        with contextlib.suppress(Interrupted):
            self._group.barrier()


def _fingerprints(values: dict[str, Any]) -> dict[str, int]:
    tensors = {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}
    known = dict(zip(tensors, fingerprint.of_tensors(tensors.values()), strict=True))
    sums = {n: known[n] if n in known else fingerprint.of_value(v) for n, v in values.items()}
    # With the name, so that the total notices two values that swap places.
    return {name: total * (fingerprint.of_value(name) | 1) for name, total in sums.items()}


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return str(torch.cuda.get_device_properties(device).name)
    threads = f"{torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)}"
    return f"{torch.backends.cpu.get_cpu_capability()} with {threads}"
