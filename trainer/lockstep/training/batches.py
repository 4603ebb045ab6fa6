"""The stream of batches on the device, from this process or from loader processes."""

import os
import signal
import sys
import threading
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from lockstep.errors import BadInput
from lockstep.notices import warn
from lockstep.training import upload
from lockstep.training.fetching import Batch, Fetcher, Request
from lockstep.training.state import TrainingState
from lockstep.training.tracking import reach, stamps
from lockstep.training.tracking.variables import Baseline

_RESTARTS_WORTH_A_WARNING = 5


def _as_is(batch: Any) -> Any:
    return batch


def _obey_only_the_rank(_: int) -> None:
    """A SIGTERM for the whole pod must not break the step that the rank wants to finish."""

    def wait() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=wait, daemon=True).start()


def load(
    fetcher: Fetcher, requests: Iterable[Request], workers: int, device: torch.device
) -> Generator[Batch, None, None]:
    to_gpu = upload.Uploader(device) if device.type == "cuda" else None
    batches: Iterable[Batch] = map(fetcher.__getitem__, requests)
    if workers:
        batches = DataLoader(
            fetcher,
            sampler=requests,
            batch_size=None,
            collate_fn=_as_is,
            num_workers=workers,
            pin_memory=bool(to_gpu),
            worker_init_fn=_obey_only_the_rank,
        )
    for batch in batches:
        if batch.problem:
            raise BadInput(batch.problem)
        if batch.warning:
            warn(batch.warning)
        yield batch._replace(data=to_gpu(batch.data)) if to_gpu else batch


class Batches:
    """One rank's training batches. It can fetch the next early, while the ranks finish a step."""

    def __init__(self, state: TrainingState, rank: int, ranks: int) -> None:
        self._state, self._rank, self._ranks, recipe = state, rank, ranks, state.recipe
        # These may change, between two steps, what the data set gives next.
        self._is_steered = bool(recipe.on_step or recipe.state or recipe.score)
        self._ahead: Batch | Exception | None = None
        self._restarts_in_a_row = 0
        self._start()

    def _start(self) -> None:
        state, recipe, workers = self._state, self._state.recipe, self._state.train.loader_workers
        fetcher = Fetcher(recipe.train_data, recipe, state.train.seed, state.generators.of_data)
        self._source = load(fetcher, self._requests(state.counters.step + 1), workers, state.device)
        self._as_forked: Baseline | None = None
        if workers and self._is_steered:
            roots = {
                "train_data": recipe.train_data,
                "collate": recipe.collate,
                "count": recipe.count,
            }
            found = reach.walk_data(roots, state.is_own).namespaces
            self._as_forked = Baseline(found, lambda _: False, stamps.EVERY_STEP)

    def _requests(self, first: int) -> Iterator[Request]:
        plan, needs_data = self._state.plan, self._state.strategy.every_rank_trains
        for step in range(first, plan.total_steps + 1):
            stand_in = int(plan.batch(step)[0]) if needs_data else None
            for shard in plan.shards(step, self._rank, self._ranks):
                yield Request(step, plan.epochs_in(step - 1), shard, stand_in)

    def begin_step(self) -> None:
        """Loader processes have a copy of the data set, so they are forked again if it changes."""
        if not (change := self._as_forked and next(self._as_forked.changes(), None)):
            self._restarts_in_a_row = 0
            return
        self._restarts_in_a_row += 1
        if self._restarts_in_a_row == _RESTARTS_WORTH_A_WARNING:
            warn(
                f"{change.name} changes at every step, so the loader processes start again at every"
                " step: change it less often, or set spec.train.loaderWorkers to 0"
            )
        self.close()
        self._start()

    def fetch_ahead(self) -> None:
        if not self._is_steered and self._ahead is None:
            try:
                self._ahead = next(self._source, None)
            except Exception as error:
                self._ahead = error  # it belongs to the next step, and must not undo this one

    def take(self) -> Batch:
        batch, self._ahead = self._ahead, None
        if isinstance(batch, Exception):
            raise batch
        return next(self._source) if batch is None else batch

    def close(self) -> None:
        self._source.close()
