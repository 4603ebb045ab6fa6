"""Which samples each step and each rank take, by default and with a sampler."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    Subset,
    WeightedRandomSampler,
)

from lockstep import BadInput, Recipe
from lockstep.training.batches import open_batches
from lockstep.training.batches.base import passes_for
from lockstep.training.batches.indexed import shares
from lockstep.training.sources.orders import Shuffled
from lockstep_api.train import Train
from tests.harness.jobs import train
from tests.harness.ranks import group_of, on_ranks, replaced, state_of, take_steps
from tests.recipes.streams import by_step, recording

SIZES = st.integers(1, 40)


@given(
    samples=SIZES,
    size=SIZES,
    micro=st.none() | SIZES,
    ranks=st.integers(1, 9),
    epoch=st.integers(0, 3),
)
def test_an_epoch_takes_each_sample_once_in_an_order_that_no_size_changes(
    samples, size, micro, ranks, epoch
):
    settings = Train.model_validate(train(batchSize=size, microBatchSize=micro))
    order, taken = Shuffled(settings, samples), []
    for number in range(order.steps_in(epoch)):
        batch = order.batch(epoch, number)
        passes = passes_for(len(batch), ranks, settings)
        by_pass = list(zip(*(shares(batch, passes, r, ranks) for r in range(ranks)), strict=True))
        assert all(len(parts[0]) for parts in by_pass)
        assert all(len(part) <= (micro or size) for parts in by_pass for part in parts)
        assert [i for parts in by_pass for part in parts for i in part] == batch.tolist()
        taken += batch.tolist()
    assert sorted(taken) == list(range(samples))


@pytest.mark.parametrize(("drops", "sizes"), [(False, [64, 64, 2]), (True, [64, 64])])
@pytest.mark.parametrize("sampler", [None, range(130)])
def test_a_short_last_batch_is_dropped_only_on_request(drops, sizes, sampler):
    steps = by_step(
        [recording(group_of(), range(130), {"sampler": sampler}, epochs=2, dropLast=drops)]
    )
    assert list(map(len, steps)) == sizes * 2


class Buckets:
    """Batches of like length. It counts its own epochs, and they have unlike numbers of steps."""

    def __init__(self):
        self.epochs = 0

    def __iter__(self):
        self.epochs += 1
        by_length = sorted(range(30), key=lambda index: (index % 5, random.random()))
        size = 3 + self.epochs
        yield from (by_length[start : start + size] for start in range(0, 30, size))


SAMPLERS = {
    "weighted": lambda: WeightedRandomSampler([1.0] * 5 + [0.0] * 25, 20),
    "seeded": lambda: BatchSampler(RandomSampler(range(30), generator=torch.Generator()), 7, False),
    "buckets": Buckets,
}


def with_each_sampler(group, workers=0):
    fields = {"epochs": 3, "batchSize": 8, "microBatchSize": 2, "loaderWorkers": workers}
    return {
        name: recording(group, range(30), {"sampler": make()}, **fields)
        for name, make in SAMPLERS.items()
    }


def test_a_sampler_gives_the_same_batches_at_any_size():
    alone, three = with_each_sampler(group_of(), workers=1), on_ranks(3, with_each_sampler)
    for name in SAMPLERS:
        assert by_step([one[name] for one in three]) == by_step([alone[name]])
    weighted, seeded, buckets = (by_step([alone[name]]) for name in SAMPLERS)
    assert list(map(len, weighted)) == [8, 8, 4] * 3 and max(map(max, weighted)) == 4
    assert seeded[:5] != seeded[5:10]
    assert list(map(len, buckets)) == [4] * 7 + [2] + [5] * 6 + [6] * 5


def steered():
    """Its hook moves the sampler's weight to other samples, in the middle of an epoch."""
    sampler = WeightedRandomSampler(torch.ones(30), 30)

    def on_step(context):
        sampler.weights[context.step % 30] += 50

    return {"sampler": sampler, "on_step": on_step}


@pytest.mark.parametrize("fields", [steered, lambda: {"sampler": Buckets()}])
@pytest.mark.parametrize("stop", [3, 8, 11])
def test_a_replaced_process_goes_on_with_the_same_batches(fields, stop, notices):
    def build():
        data = torch.utils.data.TensorDataset(torch.arange(30.0)[:, None], torch.arange(30) % 2)
        return state_of(
            lambda: Recipe(model=torch.nn.Linear(1, 2), train_data=data, **fields()), batchSize=4
        )

    take_steps(whole := build(), 20)
    take_steps(first := build(), stop)
    take_steps(second := replaced(first, build()), 20 - stop)
    assert second.model.weight.equal(whole.model.weight) and not notices


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        (DistributedSampler(range(9), 2, 0), "give a sampler over the whole data set"),
        (range(10), "yields the index 9, but train_data has 9"),
        ([], "yields nothing"),
        ([0.5], "must yield indices"),
        (iter(range(9)), "once for each epoch"),
        (type("Endless", (), {"__iter__": lambda _: iter(int, 1)})(), "has not ended"),
    ],
)
def test_a_sampler_that_cannot_work_is_refused(sampler, message):
    with pytest.raises(BadInput, match=message):
        recording(group_of(), range(9), {"sampler": sampler})


class Rows(torch.utils.data.Dataset):
    def __init__(self, noise):
        self.noise, self.calls = noise, []

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.calls.append(1)
        return index + (random.random() if self.noise else 0)

    def __getitems__(self, indices):
        self.calls.append(len(indices))
        return [index + (random.random() if self.noise else 0) for index in indices]


class Doubled(Rows):
    def __getitem__(self, index):
        return 2 * super().__getitem__(index)


def first_batch(data, ranks=1):
    state = state_of(
        lambda: Recipe(model=torch.nn.Linear(1, 2), train_data=data, collate=list), batchSize=6
    )
    return [i for r in range(ranks) for i in open_batches(state, group_of(r, ranks)).take().data]


def test_getitems_is_used_where_it_changes_no_result():
    plain = first_batch(Subset(data := Rows(noise=False), range(12)))
    assert data.calls == [6]
    assert first_batch(Doubled(noise=False)) == [2 * index for index in plain]
    assert first_batch(Rows(noise=True), ranks=2) == first_batch(Rows(noise=True))
