"""Blockwise model-update filtering: ranks train apart, and merge after each block of steps.

The mean change over a block acts as the gradient of an outer optimizer with momentum. Within a
block the ranks exchange nothing, so they may be at different steps.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lockstep.collectives import waits
from lockstep.collectives.group import Group
from lockstep.errors import BadInput
from lockstep.nn.margin_head import heads_in
from lockstep.state import packing
from lockstep.state.layouts import PerRank
from lockstep.training.learner import Learner
from lockstep.training.strategies.reducer import Reduced, Reducer
from lockstep.training.strategies.strategy import Agreed, Strategy
from lockstep.training.sums import MetricSums, means
from lockstep.training.tracking.buffers import Buffers

DEFAULT_BLOCK_STEPS = 50


class Bmuf(Strategy):
    """Each rank has a learner of its own. The weights at the last merge are the same on all."""

    layout = PerRank()
    sums_gradients = False

    def __init__(self, learner: Learner) -> None:
        super().__init__(learner)
        if heads_in(learner.model):
            raise BadInput("a ShardedMarginHead does not work with the bmuf strategy: use ddp")
        self._spec = learner.train.strategy
        self._block = self._spec.sync_every_steps or DEFAULT_BLOCK_STEPS
        self._warmup = self._spec.warmup_steps or 0
        self._catch_up_to = 0
        self._tensors: dict[str, list[Tensor]] = {}

    def begin_round(self, group: Group) -> None:
        super().begin_round(group)
        # So that the mean over ranks weights every sample alike, however uneven the shards.
        self._loss_weight, self._catch_up_to = group.size, 0
        if not self._tensors:
            self._start_afresh()

    def make_reducer(self) -> Reducer:
        learner, alone = self._learner, self._group.alone()
        names = list(learner.counters.metrics)
        return Reducer(learner.parameters, learner.buffers, alone, overlap=False, names=names)

    def state_dict(self) -> dict[str, Any]:
        return self._tensors

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._tensors = packing.map_tensors(saved, lambda _, t: t.to(self._learner.device))

    @property
    def _weights(self) -> list[Tensor]:
        """Looked up each time, since a recipe may give a parameter new data."""
        return [parameter.data for parameter in self._learner.parameters]

    def _start_afresh(self) -> None:
        self._tensors = {
            "anchors": [weight.clone() for weight in self._weights],
            "velocities": [torch.zeros_like(weight) for weight in self._weights],
        }

    def _merges_after(self, step: int) -> bool:
        ends_block = step > self._warmup and step % self._block == 0
        is_last = self._learner.plan.is_over(self._learner.counters)
        return ends_block or is_last or step == self._warmup

    def after_update(
        self, step: int, reduced: Reduced, totals: MetricSums, wants_save: bool
    ) -> Agreed:
        merges, paused = self._merges_after(step), self._group.signals.paused
        # Before anything for which one rank waits for another, or a pause could deadlock them.
        intervals = self._block, self._learner.train.checkpoint.every_steps or self._block
        due = (
            merges
            or any(step % n == 0 for n in intervals)
            or self._learner.plan.evaluates_after(self._learner.counters, is_last=False)
        )
        due = due or step == self._catch_up_to or (paused and step > self._catch_up_to)
        if not (due or self.must_meet):
            return Agreed(reduced.metrics, in_step=False)
        mine = {"step": step, "pause": paused, "save": wants_save, "sums": totals.to_host()}
        mine |= {"stop": self._learner.counters.stop, "moments": self._moment_names()}
        if not (reports := self._meet(mine)):
            return Agreed(reduced.metrics, in_step=False)
        if merges:
            self._merge(step, sorted({name for report in reports for name in report["moments"]}))
        return Agreed(
            means(report["sums"] for report in reports) if due else reduced.metrics,
            pause=any(report["pause"] for report in reports),
            save=any(report["save"] for report in reports),
            stop=due and any(report["stop"] for report in reports),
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
        spec, kept = self._spec, self._tensors
        anchors, velocities = kept["anchors"], kept["velocities"]
        momentum = 1 - 1 / self._group.size if spec.block_momentum is None else spec.block_momentum
        changes = list(torch._foreach_sub(anchors, self._weights))
        self._sum(changes, self._learner.buffers)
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
        self._sum(self._weights, self._learner.buffers)
        self._start_afresh()
        if not self._spec.average_moments:
            self._learner.optimizer.state.clear()

    def _moment_names(self) -> list[str]:
        kept = self._learner.optimizer.state.items() if self._spec.average_moments else ()
        return sorted(
            {name for p, moments in kept for name in moments if _is_moment(p, moments, name)}
        )

    def _average_moments(self, names: list[str]) -> None:
        """Over the ranks that have them: one that never used a parameter has none for it."""
        moments, present = [], []
        for parameter in self._learner.parameters:
            kept = self._learner.optimizer.state.get(parameter, {})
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
        model = self._learner.exported_model
        if model is self._learner.model and self._merges_after(self._learner.counters.step):
            yield
            return
        weights = [p.data for p in model.parameters() if p.is_floating_point()]
        own, buffers = (
            [weight.clone() for weight in weights],
            Buffers({"model": model}, self._group.device),
        )
        try:
            self._sum(weights, buffers)
            self._learner.buffers.remember()  # which an evaluation rolls back to
            torch._foreach_div_(weights, self._group.size)
            yield
        finally:
            torch._foreach_copy_(weights, own)
            buffers.roll_back()
            self._learner.buffers.remember()


def _is_moment(parameter: Tensor, kept: dict[str, Any], name: str) -> bool:
    value = kept.get(name)
    return name != "step" and isinstance(value, Tensor) and value.shape == parameter.shape
