"""The registry alone, with items of each layout."""

import threading
import time
from unittest import mock

import pytest
import torch
from torch import nn

from lockstep import Recipe
from lockstep.collectives.place import Place
from lockstep.state import packing
from lockstep.state.layouts import PerRank, Replicated, Sharded, Sharding
from lockstep.state.registry import Registry
from tests.harness.local import same_bits
from tests.harness.ranks import CPU, state_of


class Item:
    def __init__(self, tensor):
        self.tensor = tensor

    def state_dict(self):
        return {"tensor": self.tensor}

    def load_state_dict(self, saved):
        self.tensor = saved["tensor"]


class SevenRows(Sharding):
    def total(self, tensor):
        return 7


def mixed(place):
    rows = SevenRows()
    shard = Item(torch.tensor(place.rows_of(7)))
    items = Item(torch.ones(2)), shard, Item(torch.tensor([place.rank]))
    registry = Registry(CPU, {}, {}, mock.Mock())
    for name, item, layout in zip(
        "abc", items, (Replicated(), Sharded(rows), PerRank()), strict=True
    ):
        registry.add(name, item, layout)
    return registry, items


@pytest.mark.parametrize("ranks", [1, 2, 5])
def test_all_three_layouts_in_one_state_load_at_another_size(ranks):
    registries = [mixed(Place(rank, 3))[0] for rank in range(3)]
    shares = [one.split(one.export(), Place(rank, 3)) for rank, one in enumerate(registries)]
    for rank in range(ranks):
        place = Place(rank, ranks)
        registry, items = mixed(Place())
        registry.load(registry.join(shares[0].common, place, lambda r, _=None: shares[r].own))
        expected = [[1, 1], list(place.rows_of(7)), [rank % 3]]
        assert [item.tensor.tolist() for item in items] == expected
        assert not registry.is_replicated


def with_batch_norm():
    model = nn.Sequential(nn.BatchNorm1d(3))
    registry = state_of(lambda: Recipe(model=model, train_data=[0])).registry
    registry.add("alias", Item(model[0].running_mean), Replicated())
    return model, registry


def test_a_hand_over_has_the_buffers_of_the_last_commit():
    model, registry = with_batch_norm()
    with registry.commit():
        model(torch.randn(4, 3))
    committed = packing.tensors_of(packing.map_tensors(registry.export(), packing.cpu_copy))
    model(torch.randn(4, 3))
    model[0].running_var = torch.zeros(3)
    assert registry.read_committed((copies := []).append, freeze=True)
    assert same_bits(packing.tensors_of(copies[0]), committed)


def test_a_commit_waits_for_a_copy_beside_training():
    (model, registry), seen = with_batch_norm(), []
    registry.hold_while(lambda: time.sleep(0.2) or seen.append(model[0].weight.tolist()))
    with registry.commit():
        model[0].weight.data.fill_(7)
    assert seen == [[1] * 3]


def frozen_in_background(registry, copies):
    thread = threading.Thread(
        target=lambda: registry.read_committed(copies.append, freeze=True), daemon=True
    )
    thread.start()
    return thread


def test_a_hand_over_waits_for_a_commit_and_allows_no_other():
    (model, registry), copies = with_batch_norm(), []
    with registry.commit():
        thread = frozen_in_background(registry, copies)
        thread.join(0.2)
        assert not copies
        model[0].weight.data.fill_(7)
    thread.join()
    assert copies[0]["model"]["0.weight"].tolist() == [7] * 3
    assert not registry._lock.acquire(blocking=False)


def test_a_commit_that_failed_half_way_is_not_handed_over():
    _, registry = with_batch_norm()
    with pytest.raises(ValueError), registry.commit():
        raise ValueError
    assert not registry.read_committed(pytest.fail, freeze=True)


@pytest.mark.parametrize("reached", [False, True])
def test_a_hand_over_waits_for_a_queued_update_only_if_the_gpu_has_reached_it(reached):
    (_, registry), copies = with_batch_norm(), []
    with registry.queueing(mock.Mock(query=lambda: reached)):
        pass
    thread = frozen_in_background(registry, copies)
    thread.join(0.2 if reached else None)
    assert bool(copies) != reached
    if reached:
        registry.cancel_queued()
        thread.join()
        assert copies
