"""Keeps the last committed state readable while a script's optimizers change it.

An optimizer's step takes the registry's lock, and the commit gives it back. A collective in between
could block for good with the lock held, as the generator's backward pass does in a GAN. The first
step shows which optimizers are followed by one. From then on, those are backed up instead.
"""

import contextlib
from collections.abc import Callable, Sequence

import torch

from lockstep.errors import BadInput
from lockstep.script import link, peers
from lockstep.script.items import Copies, Model, Optimizer, copied
from lockstep.state.registry import Registry

_NO_COMMIT = (
    "the optimizer has stepped, and the next step began with no commit in between:"
    " call run.commit() after optimizer.step() and scheduler.step()"
)
_COLLECTIVE = (
    "a collective, such as an all-reduce for logging, runs between optimizer.step() and"
    " run.commit(), so every step must first copy the weights: move it after the commit"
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
        """With the models that no optimizer trains, such as a moving average."""
        trained = {id(p) for one in self._optimizers for p in one.parameters}
        others = [m.parameters for m in self._models if trained.isdisjoint(map(id, m.parameters))]
        self._wait_for_gpu()
        with self._registry.backing_up():
            optimizer.backup = copied(optimizer.target.state_dict())
            for parameter in (*optimizer.parameters, *(p for some in others for p in some)):
                if id(parameter) not in self._backups:
                    self._backups[id(parameter)] = parameter.detach().clone()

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
                    link.warn(_COLLECTIVE)

    def commit(self) -> None:
        assert self._lock
        self._stepped.clear()
        self._backups.clear()
        self._versions = self._current_versions()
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

    def _current_versions(self) -> list[int]:
        return [parameter._version for model in self._models for parameter in model.parameters]

    def changed_since_commit(self) -> bool:
        """Whether weights that have no backup were written to outside of an update."""
        parameters = (parameter for model in self._models for parameter in model.parameters)
        pairs = zip(parameters, self._versions, strict=False)
        return any(p._version != version and id(p) not in self._backups for p, version in pairs)
