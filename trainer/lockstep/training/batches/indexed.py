"""The training batches of a data set with indices."""

import itertools
from collections.abc import Iterator

from lockstep.collectives.place import Place
from lockstep.notices import warn
from lockstep.tracking import reach, stamps
from lockstep.tracking.variables import Baseline
from lockstep.training.batches.base import StepData, passes_for
from lockstep.training.batches.loader import load
from lockstep.training.fetching import Batch, Fetcher, Request
from lockstep.training.sources.orders import Indices, Sampled, Shuffled
from lockstep.training.state import TrainingState

_RESTARTS_WORTH_A_WARNING = 5


def _part(indices: Indices, number: int, parts: int) -> Indices:
    rows = Place(number, parts).rows_of(len(indices))
    return indices[rows.start : rows.stop]


def shares(batch: Indices, passes: int, rank: int, ranks: int) -> list[Indices]:
    """This rank's, for each forward pass."""
    return [_part(_part(batch, number, passes), rank, ranks) for number in range(passes)]


class IndexedBatches:
    """It can fetch the next batch early, while the ranks finish a step."""

    def __init__(
        self, state: TrainingState, order: Shuffled | Sampled, rank: int, ranks: int
    ) -> None:
        self._state, self._order, self._rank, self._ranks = state, order, rank, ranks
        recipe = state.recipe
        # These may change, between two steps, what the data set gives next.
        self._is_steered = bool(
            recipe.on_step or recipe.on_evaluate or recipe.state or recipe.score
        )
        self._ahead: Batch | Exception | None = None
        self._restarts_in_a_row = 0
        self._start()

    def _start(self) -> None:
        state, recipe, workers = self._state, self._state.recipe, self._state.train.loader_workers
        state.draw_order()
        fetcher = Fetcher(recipe.train_data, recipe, state.train.seed, state.generators.of_data)
        counters = state.counters
        requests = self._requests(counters.step, counters.epoch, counters.epoch_began)
        self._source = load(fetcher, requests, workers, state.device)
        self._as_forked: Baseline | None = None
        self._first_epoch = counters.epoch
        if workers and self._is_steered:
            roots = {
                "train_data": recipe.train_data,
                "collate": recipe.collate,
                "count": recipe.count,
            }
            found = reach.walk_data(roots, state.is_own).namespaces
            self._as_forked = Baseline(found, lambda _: False, stamps.EVERY_STEP)

    def _requests(self, step: int, first_epoch: int, epoch_began: int) -> Iterator[Request]:
        train, needs_data = self._state.train, self._state.strategy.every_rank_trains
        epochs = range(first_epoch, train.epochs) if train.epochs else itertools.count(first_epoch)
        for epoch in itertools.takewhile(self._order.is_known, epochs):
            for number in range(step - epoch_began, self._order.steps_in(epoch)):
                if step == train.steps:
                    return
                step, batch = step + 1, self._order.batch(epoch, number)
                passes = passes_for(len(batch), self._ranks, train)
                for share in shares(batch, passes, self._rank, self._ranks):
                    yield Request(step, epoch, share, int(batch[0]) if needs_data else None)
            epoch_began = step

    def begin_step(self) -> StepData:
        counters = self._state.counters
        # A sampler's order is drawn for one epoch at a time.
        is_used_up = isinstance(self._order, Sampled) and counters.epoch != self._first_epoch
        if self._has_changed() or is_used_up:
            self.close()
            self._start()
        number = counters.step - counters.epoch_began
        size = len(self._order.batch(counters.epoch, number))
        passes = passes_for(size, self._ranks, self._state.train)
        pass_sizes = (len(Place(one, passes).rows_of(size)) for one in range(passes))
        own = sum(len(Place(self._rank, self._ranks).rows_of(one)) for one in pass_sizes)
        return StepData(size, own, passes, number + 1 == self._order.steps_in(counters.epoch))

    def _has_changed(self) -> bool:
        """Loader processes have a copy of the data set, so they are forked again if it changes."""
        if not (change := self._as_forked and next(self._as_forked.changes(), None)):
            self._restarts_in_a_row = 0
            return False
        self._restarts_in_a_row += 1
        if self._restarts_in_a_row == _RESTARTS_WORTH_A_WARNING:
            warn(
                f"{change.name} changes at every step, so the loader processes start again at every"
                " step: change it less often, or set spec.train.loaderWorkers to 0"
            )
        return True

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

    def commit(self) -> None:
        """The counters are the position."""

    def close(self) -> None:
        self._source.close()
