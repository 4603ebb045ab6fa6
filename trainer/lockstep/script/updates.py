"""Keeps the last committed state readable while a script's optimizers change it.

An optimizer's step takes the registry's lock, and the commit gives it back. A collective in between
could block for good with the lock held, as the generator's backward pass does in a GAN. The first
step shows which optimizers are followed by one. From then on, those are backed up instead.
"""

import contextlib
from collections.abc import Callable, Sequence

import torch
from torch.nn.parameter import is_lazy

from lockstep.errors import BadInput
from lockstep.notices import warn
from lockstep.script import peers
from lockstep.script.items import Copies, Model, Optimizer, copied
from lockstep.state.packing import local, raw_bytes
from lockstep.state.registry import Registry

_NO_COMMIT = (
    "the optimizer has stepped, and the next step began with no commit in between:"
    " call run.commit() after optimizer.step() and scheduler.step()"
)
_COLLECTIVE = (
    "a collective, such as an all-reduce for logging, runs between optimizer.step() and"
    " run.commit(), so every step must first copy the weights: move it after the commit"
)
_CHANGED = (
    "the weights change after run.commit() and before the next optimizer.step(), so a recovery is"
    " not exact: make that change before the commit, or on a copy of the model"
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
        self._registry, self._models, self._optimizers = registry, models, optimizers
        self._before_lock = before_lock
        self._lock: contextlib.ExitStack | None = None
        self._stepped: dict[Optimizer, int | None] = {}
        """With the number of collectives before each."""
        self._need_backup: set[Optimizer] = set()
        self._backups: Copies = {}
        self._versions: list[int] = []
        self._samples: list[torch.Tensor] = []
        self._has_all_backups = False
        self._parameters = [parameter for model in models for parameter in model.parameters]
        # A write through `.data` leaves no mark, so a few values of each model are compared too.
        groups = [one.parameters for one in optimizers] + [one.parameters for one in models]
        self._sampled = list({id(p): p for some in groups for p in some[-1:]}.values())
        for model in models:
            model.backups = self._backups

    def before_step(self, optimizer: Optimizer) -> None:
        if self._lock is None and optimizer not in self._need_backup:
            self.lock()
        elif self._lock is None and optimizer.backup is None:
            self._back_up(optimizer)
        self._stepped.setdefault(optimizer, peers.collectives_so_far())

    def lock(self) -> None:
        if self._lock is None:
            self._before_lock()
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

    def _back_up(self, optimizer: Optimizer) -> None:
        self._wait_for_gpu()
        with self._registry.backing_up():
            optimizer.backup = copied(optimizer.target.state_dict())
            for parameter in self._lacking_backup([optimizer]):
                self._backups[id(parameter)] = parameter.detach().clone()

    def back_up_weights(self) -> None:
        """Before code that runs again after a restart, and so may do with them what it likes."""
        if self._versions and self.is_idle and not self._has_all_backups:
            self._wait_for_gpu()
            self.warn_if_changed()
            with self._registry.backing_up():
                for parameter in self._lacking_backup(self._optimizers):
                    self._backups[id(parameter)] = parameter.detach().to("cpu", copy=True)
                self._has_all_backups = True

    def _lacking_backup(self, optimizers: Sequence[Optimizer]) -> list[torch.Tensor]:
        """Of their parameters, and those of models that none trains, such as a moving average."""
        trained = {id(p) for one in self._optimizers for p in one.parameters}
        others = [m for m in self._models if trained.isdisjoint(map(id, m.parameters))]
        parameters = [p for one in optimizers for p in one.parameters]
        parameters += [p for one in others for p in one.parameters]
        return [parameter for parameter in parameters if id(parameter) not in self._backups]

    def check_committed(self) -> None:
        if self._stepped and len(self._stepped) == len(self._optimizers):
            raise BadInput(_NO_COMMIT)

    def note_collectives(self) -> None:
        """Call it at the commit, before Lockstep's own."""
        now, last = peers.collectives_so_far(), next(reversed(self._stepped), None)
        for optimizer, before in self._stepped.items():
            is_followed = optimizer is not last if now is None else now != before
            if is_followed and optimizer not in self._need_backup:
                self._need_backup.add(optimizer)
                if optimizer is last:
                    warn(_COLLECTIVE)

    def commit(self) -> None:
        assert self._lock
        self._stepped.clear()
        self._backups.clear()
        self._has_all_backups = False
        self._versions = [parameter._version for parameter in self._parameters]
        self._samples = [_sample(parameter).clone() for parameter in self._sampled]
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

    def warn_if_changed(self) -> None:
        """If weights that have no backup were written to outside of an update."""
        if self._has_all_backups:
            return
        versions = zip(self._parameters, self._versions, strict=False)
        samples = zip(self._sampled, self._samples, strict=False)
        changed: list[torch.Tensor] = [p for p, version in versions if p._version != version]
        changed += [p for p, sample in samples if raw_bytes(_sample(p)) != raw_bytes(sample)]
        if any(id(parameter) not in self._backups for parameter in changed):
            warn(_CHANGED)


def _sample(parameter: torch.Tensor) -> torch.Tensor:
    if is_lazy(parameter) or parameter.layout != torch.strided:
        return torch.zeros(1)
    rows = local(parameter).detach()
    return rows.as_strided([min(rows.numel(), 8)], [1])
