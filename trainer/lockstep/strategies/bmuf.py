"""Blockwise model-update filtering: ranks train apart, and merge after each block of steps.

The mean change over a block acts as the gradient of an outer optimizer with momentum. Within a
block the ranks exchange nothing, so they may be at different steps.
"""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lockstep.group import waits
from lockstep.group.group import Group
from lockstep.strategies.strategy import Agreed, Strategy
from lockstep.training.buffers import Buffers
from lockstep.training.reducer import Reduced, Reducer
from lockstep.training.tally import Tally, means

if TYPE_CHECKING:
    from lockstep.training.state import TrainingState

DEFAULT_BLOCK_STEPS = 50


class Bmuf(Strategy):
    ranks_differ = True

    def __init__(self, state: "TrainingState", group: Group) -> None:
        super().__init__(state, group)
        self.reducer = Reducer(state.parameters, state.buffers, group.alone(), overlap=False)
        # So that the mean over ranks weights every sample alike, however uneven the shards.
        self.loss_weight = group.size
        self._spec = state.train.strategy
        self._block = self._spec.sync_every_steps or DEFAULT_BLOCK_STEPS
        self._warmup = self._spec.warmup_steps or 0
        self._catch_up_to = 0
        if not state.strategy_tensors:
            self._start_afresh()

    @property
    def _weights(self) -> list[Tensor]:
        """Looked up each time, since a recipe may give a parameter new data."""
        return [parameter.data for parameter in self._state.parameters]

    def _start_afresh(self) -> None:
        self._state.strategy_tensors = {
            "anchors": [weight.clone() for weight in self._weights],
            "velocities": [torch.zeros_like(weight) for weight in self._weights],
        }

    def _merges_after(self, step: int) -> bool:
        ends_block = step > self._warmup and step % self._block == 0
        return ends_block or step in (self._warmup, self._state.plan.total_steps)

    def conclude(self, step: int, reduced: Reduced, tally: Tally, wants_save: bool) -> Agreed:
        merges, paused = self._merges_after(step), self._group.signals.paused
        # Before anything for which one rank waits for another, or a pause could deadlock them.
        intervals = self._block, self._state.train.checkpoint.every_steps or self._block
        due = (
            merges
            or any(step % n == 0 for n in intervals)
            or self._state.plan.evaluates_after(step)
        )
        if not (due or step == self._catch_up_to or (paused and step > self._catch_up_to)):
            return Agreed(reduced.figures)
        mine = {"step": step, "pause": paused, "save": wants_save, "sums": tally.to_host()}
        if not (reports := self._meet(mine | {"moments": self._moment_names()})):
            return Agreed(reduced.figures)
        if merges:
            self._merge(step, sorted({name for report in reports for name in report["moments"]}))
        return Agreed(
            means(report["sums"] for report in reports),
            pause=any(report["pause"] for report in reports),
            save=any(report["save"] for report in reports),
        )

    def _meet(self, mine: dict[str, Any]) -> list[dict[str, Any]] | None:
        """A pause finds the ranks at different steps. Those behind get None, and catch up."""
        while True:
            reports = self._group.gather(mine)
            self._catch_up_to = max(report["step"] for report in reports)
            if mine["step"] < self._catch_up_to:
                return None
            if all(report["step"] == mine["step"] for report in reports):
                return reports

    def _merge(self, step: int, moment_names: list[str]) -> None:
        if moment_names:
            self._average_moments(moment_names)
        if step <= self._warmup:
            self._end_warm_up()
            return
        spec, kept = self._spec, self._state.strategy_tensors
        anchors, velocities = kept["anchors"], kept["velocities"]
        momentum = 1 - 1 / self._group.size if spec.block_momentum is None else spec.block_momentum
        changes = list(torch._foreach_sub(anchors, self._weights))
        self._sum(changes, self._state.buffers)
        torch._foreach_mul_(changes, (spec.block_lr or 1) / self._group.size)
        torch._foreach_mul_(velocities, momentum)
        torch._foreach_add_(velocities, changes)
        if spec.nesterov_rule == "textbook":
            torch._foreach_sub_(anchors, changes)
        else:
            torch._foreach_sub_(anchors, velocities)
        if spec.nesterov:
            torch._foreach_sub_(anchors, velocities, alpha=momentum)
        torch._foreach_copy_(self._weights, anchors)

    def _end_warm_up(self) -> None:
        if self._group.rank:
            torch._foreach_zero_(self._weights)
        self._sum(self._weights, self._state.buffers)
        self._start_afresh()
        if not self._spec.average_moments:
            self._state.optimizer.state.clear()

    def _moment_names(self) -> list[str]:
        kept = self._state.optimizer.state.items() if self._spec.average_moments else ()
        return sorted(
            {name for p, moments in kept for name in moments if _is_moment(p, moments, name)}
        )

    def _average_moments(self, names: list[str]) -> None:
        """Over the ranks that have them: one that never used a parameter has none for it."""
        moments, present = [], []
        for parameter in self._state.parameters:
            kept = self._state.optimizer.state.get(parameter, {})
            for name in names:
                present.append(_is_moment(parameter, kept, name))
                moments.append(kept[name] if present[-1] else torch.zeros_like(parameter))
        counts = torch.tensor(present, dtype=moments[0].dtype, device=self._group.device)
        self._sum([*moments, counts])
        torch._foreach_div_(moments, counts.clamp(min=1).tolist())

    def _sum(self, tensors: list[Tensor], buffers: Buffers | None = None) -> None:
        """In place, with one collective for each type. `buffers` take rank 0's values."""
        encoded = torch.zeros(buffers.length if buffers else 0, device=self._group.device)
        if buffers and buffers.length and self._group.rank == 0:
            buffers.encode(encoded)
        by_type: dict[torch.dtype, list[Tensor]] = {}
        for tensor in (*tensors, encoded):
            if tensor.numel():
                by_type.setdefault(tensor.dtype, []).append(tensor)
        for alike in by_type.values():
            flat = torch.cat([tensor.reshape(-1) for tensor in alike])
            with self._group.waiting():
                waits.all_reduce(flat)
                waits.synchronize(flat)
            for tensor, piece in zip(alike, flat.split([t.numel() for t in alike]), strict=True):
                tensor.copy_(piece.view(tensor.shape))
        if buffers:
            buffers.assign(encoded)

    @contextlib.contextmanager
    def one_model(self) -> Iterator[None]:
        """The mean of the ranks' models, which training then forgets again."""
        model = self._state.exported_model
        if model is self._state.model and self._merges_after(self._state.books.step):
            yield
            return
        weights = [p.data for p in model.parameters() if p.is_floating_point()]
        own, buffers = [weight.clone() for weight in weights], Buffers(model)
        try:
            self._sum(weights, buffers)
            torch._foreach_div_(weights, self._group.size)
            yield
        finally:
            torch._foreach_copy_(weights, own)
            buffers.roll_back()


def _is_moment(parameter: Tensor, kept: dict[str, Any], name: str) -> bool:
    value = kept.get(name)
    return name != "step" and isinstance(value, Tensor) and value.shape == parameter.shape
