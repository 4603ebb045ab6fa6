"""Keeps the last committed state readable while a script's optimizers change it.

An optimizer's step takes the registry's lock, and the commit gives it back. A collective in between
could block for good with the lock held, as the generator's backward pass does in a GAN. The first
step shows which optimizers are followed by one. From then on, those are backed up instead. So is a
small model, whose step can then be taken back if a rank dies before its commit.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from lockstep.errors import BadInput, NoRoom
from lockstep.notices import warn
from lockstep.recovery import host_copies
from lockstep.recovery.link import Link
from lockstep.script import peers
from lockstep.script.items import Copies, Model, Optimizer, sample
from lockstep.state.packing import raw_bytes
from lockstep.state.registry import Registry
from lockstep.state.shadows import Shadows

# Weights of these sizes are copied at each step: always, and if the script turns out to need it.
_SMALL_BYTES = 256 * 1024
_AFFORDABLE_BYTES = 64 * 2**20
_SAMPLED_STEPS = 3

_NO_COMMIT = (
    "the optimizer has stepped, and the next step began with no commit in between:"
    " call run.commit() after optimizer.step() and scheduler.step()"
)
_COLLECTIVE = (
    "a collective, such as an all-reduce for logging, runs between optimizer.step() and"
    " run.commit(), so every step must first copy the weights: move it after the commit"
)
_CHANGED = (
    "the weights change after run.commit() and before the next optimizer.step(), so a fault at"
    " that moment goes back to the last checkpoint: make that change on a copy of the model"
)


class Updates:
    """The span from a step's first change of the weights to its commit."""

    def __init__(
        self,
        registry: Registry,
        models: Sequence[Model],
        optimizers: Sequence[Optimizer],
        before_lock: Callable[[], None],
    ) -> None:
        self._registry = registry
        self._models = models
        self._optimizers = {id(one.target): one for one in optimizers}
        self._before_lock = before_lock
        self._lock: contextlib.ExitStack | None = None
        self._stepped: dict[int, int | None] = {}
        """By each optimizer's id, the number of collectives before it."""
        self._need_backup: set[int] = set()
        self._backups: Copies = {}
        self._versions: list[int] = []
        self._samples: list[Tensor] = []
        self._parameters = [weight for model in models for weight in model.weights.values()]
        self._ids = set(map(id, self._parameters))
        # A write through `.data` leaves no mark, so a few values of each model are compared too.
        groups = [[p for p in one.parameters if id(p) in self._ids] for one in optimizers]
        groups += [list(one.weights.values()) for one in models]
        self._sampled = {id(some[-1]): some for some in groups if some}
        self._volatile: dict[int, Tensor] = {}
        """The parameters that are backed up from one commit to the next."""
        self._shadows = Shadows()
        self._step_shadows: dict[int, Shadows] = {}
        self._steps = 0
        self._changed_in_step: int | None = None
        self._takes_steps_back = False
        self._has_late_collective = False
        for model in models:
            model.backups = self._backups
        self._take_steps_back_if_within(_SMALL_BYTES)

    def _take_steps_back_if_within(self, limit: int) -> None:
        is_plain = self._registry.is_replicated and not any(map(is_lazy, self._parameters))
        if is_plain and sum(one.numel() * one.element_size() for one in self._parameters) <= limit:
            self._takes_steps_back = True
            self._volatile = {id(one): one for one in self._parameters}

    def prefer_taking_steps_back(self) -> None:
        """For a script whose ranks each change values of their own between update and commit."""
        if not self._takes_steps_back:
            self._take_steps_back_if_within(_AFFORDABLE_BYTES)

    # A step.

    def before_step(self, optimizer: Any) -> None:
        key = id(optimizer)
        if key not in self._optimizers:
            stepped = (id(p) for group in optimizer.param_groups for p in group["params"])
            if self._ids.isdisjoint(stepped):
                return  # what it trains is among the rank's variables
        if self.is_idle:
            self.note_changes()
        # A sharded state is never read in the middle of a step, so its lock may be held for good.
        needs_backup = self._takes_steps_back or key in self._need_backup
        is_backed_up = needs_backup and self._registry.is_replicated
        if self._lock is None and not is_backed_up:
            self._before_lock()
            self._take_lock()
        elif self._lock is None and key not in self._stepped:
            self._back_up(optimizer)
        self._stepped.setdefault(key, peers.collectives_so_far())

    def _take_lock(self) -> None:
        self._wait_for_gpu()
        lock = contextlib.ExitStack()
        lock.enter_context(self._registry.commit())
        self._lock = lock

    def _wait_for_gpu(self) -> None:
        """Or the update would be queued behind an all-reduce that may never end."""
        for model in self._models:
            if model.parameters and (first := model.parameters[0]).is_cuda:
                torch.cuda.current_stream(first.device).synchronize()
                return

    def _back_up(self, optimizer: Any) -> None:
        """One that `resume` was not given has its state among the rank's variables."""
        self._wait_for_gpu()
        with self._registry.backing_up():
            if self._versions and (item := self._optimizers.get(id(optimizer))):
                item.back_up()
            if len(self._backups) == len(self._parameters):
                return
            groups = optimizer.param_groups
            stepped = self._may_change([p for group in groups for p in group["params"]])
            stepped -= self._backups.keys()
            shadows = self._step_shadows.setdefault(id(optimizer), Shadows())
            shadows.copy([one for one in self._parameters if id(one) in stepped])
            self._backups |= shadows.by_id

    def _may_change(self, stepped: list[Tensor]) -> set[int]:
        """The ids of those, and of the models that no optimizer trains, such as an average."""
        trained = {id(p) for one in self._optimizers.values() for p in one.parameters}
        models = (set(map(id, model.weights.values())) for model in self._models)
        return {*map(id, stepped)}.union(*filter(trained.isdisjoint, models))

    def back_up_weights(self, link: Link) -> None:
        """Before code that runs again after a restart, and so may do with them what it likes."""
        if self._versions and self.is_idle and not self._changed():
            self._wait_for_gpu()
            wanted = self._may_change([p for o in self._optimizers.values() for p in o.parameters])
            wanted.update(id(one) for one in self._parameters if one.requires_grad)
            weights = {id(one): one for one in self._parameters}
            missing = {key: weights[key] for key in weights.keys() & wanted - self._backups.keys()}
            with self._registry.backing_up(), contextlib.suppress(NoRoom):  # as the status says
                self._backups |= host_copies.of(missing, link, self._registry.staging)

    def check_committed(self) -> None:
        if self._stepped and self._stepped.keys() >= self._optimizers.keys():
            raise BadInput(_NO_COMMIT)

    def has_stepped(self, optimizer: Any) -> bool:
        return id(optimizer) in self._stepped

    def is_accumulating(self) -> bool:
        """Whether gradients wait for a later step, as after one of Accelerate's micro-batches."""
        parameters = (p for one in self._optimizers.values() for p in one.parameters)
        return self.is_idle and any(parameter.grad is not None for parameter in parameters)

    def note_collectives(self) -> None:
        """Call it at the commit, before Lockstep's own."""
        self._steps += 1
        if self._lock is None:
            return
        now, last = peers.collectives_so_far(), next(reversed(self._stepped), None)
        for key, before in self._stepped.items():
            is_followed = key != last if now is None else now != before
            if is_followed and key not in self._need_backup:
                self._need_backup.add(key)
                self._has_late_collective |= key == last

    def warn_of_collectives(self) -> None:
        """Once it is known whether the state is sharded."""
        if self._has_late_collective and self._registry.is_replicated:
            warn(_COLLECTIVE)

    def commit(self) -> None:
        """The weights as they are now, and all else that the registry remembers."""
        if self._lock is None:
            self._take_lock()
        assert self._lock
        self._stepped.clear()
        self._backups.clear()
        self._shadows.copy(list(self._volatile.values()))
        self._backups.update(self._shadows.by_id)
        self._versions = [parameter._version for parameter in self._parameters]
        if not self._takes_steps_back:
            self._samples = [sample(some[-1]).clone() for some in self._sampled.values()]
        lock, self._lock = self._lock, None
        lock.close()

    def give_up(self) -> None:
        """At the script's exit. A state that it left in the middle of an update is of no use."""
        if lock := self._lock:
            self._lock = None
            lock.__exit__(RuntimeError, RuntimeError("the script has ended"), None)

    @property
    def is_idle(self) -> bool:
        return self._lock is None and not self._stepped

    @property
    def holds_lock(self) -> bool:
        return self._lock is not None

    # Changes outside of an update.

    def _changed(self, *, samples: bool = True) -> list[Tensor]:
        """The weights that have been written to since the commit, and have no backup."""
        if len(self._backups) == len(self._parameters):
            return []
        versions = zip(self._parameters, self._versions, strict=False)
        changed: list[Tensor] = [p for p, version in versions if p._version != version]
        for some, before in zip(self._sampled.values(), self._samples * samples, strict=False):
            is_unseen = id(some[-1]) not in self._backups
            if is_unseen and raw_bytes(sample(some[-1])) != raw_bytes(before):
                changed += some
        return [parameter for parameter in changed if id(parameter) not in self._backups]

    def is_reversible(self) -> bool:
        return not self._changed()

    @property
    def is_as_committed(self) -> bool:
        """Whether no weight has been written to since the commit, with a backup or without."""
        versions = [parameter._version for parameter in self._parameters]
        return self.is_idle and versions == self._versions

    def note_changes(self) -> None:
        """Weights that change in this way in two steps in a row are backed up from then on."""
        if not (changed := self._changed(samples=self._steps <= _SAMPLED_STEPS)):
            return
        is_affordable = sum(p.numel() * p.element_size() for p in changed) <= _AFFORDABLE_BYTES
        if is_affordable or self._changed_in_step == self._steps - 1:
            self._volatile.update((id(parameter), parameter) for parameter in changed)
        elif self._steps > _SAMPLED_STEPS:
            warn(_CHANGED)
        self._changed_in_step = self._steps
