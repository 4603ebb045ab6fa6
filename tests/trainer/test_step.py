"""What one step does and, above all, what it leaves alone."""

import math
import random
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import Dataset

from lockstep import Recipe
from lockstep.collectives.exchange import Exchange
from lockstep.errors import Interrupted
from lockstep.state import packing
from lockstep.training.batches import open_batches
from lockstep.training.strategies.reducer import Reducer
from tests.harness.local import same_bits
from tests.harness.ranks import group_of, on_ranks, snapshot, state_of, take_steps
from tests.recipes import awkward


def recipe(norm=True, **fields):
    return lambda: Recipe(
        **{"model": awkward.Network(norm), "train_data": awkward.data(101, 1)} | fields
    )


def cross_entropy(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


# The tests of what happens on GPUs need the collective that they use.
as_on_gpus = mock.patch.object(Exchange, "pays_off", lambda *_: False)


@as_on_gpus
def step_with_garbage_after_an_abort(group):
    """As on NCCL, where an aborted collective reports success and leaves anything behind."""
    seen = []
    state = state_of(recipe(on_step=seen.append), precision="fp16")
    take_steps(state, 2, group)
    before, counters = snapshot(state), dict(vars(state.counters))

    def hook(reducer, flat):
        def wait(*_):
            group.signals.abort()
            flat.fill_(0.5)[-1 - state.buffers.length - len(state.parameters) - 32] = 0

        return mock.Mock(wait=wait)

    with mock.patch.object(Reducer, "_all_reduce", hook), pytest.raises(Interrupted):
        take_steps(state, 1, group)
    return (
        same_bits(snapshot(state), before),
        vars(state.counters) == counters,
        len(seen),
        not state.registry.is_consistent,
    )


def test_nothing_is_committed_from_an_aborted_round():
    assert on_ranks(2, step_with_garbage_after_an_abort) == [(True, True, 2, False)] * 2


def overflow_on_rank_1(group):
    def loss(model, batch):
        return cross_entropy(model, batch) * (
            math.inf if group.rank and state.counters.step == 1 else 1e-2
        )

    state = state_of(recipe(loss=loss), precision="fp16")
    take_steps(state, 1, group)
    before = snapshot(state)
    take_steps(state, 1, group)
    skipped = same_bits(snapshot(state), before)
    take_steps(state, 1, group)
    return (
        skipped,
        state.counters.step,
        state.counters.skipped_steps,
        state.counters.loss_scale,
        snapshot(state),
    )


def test_an_overflow_on_one_rank_skips_the_step_on_all_and_halves_the_scale():
    (*first, weights), (*second, same) = on_ranks(2, overflow_on_rank_1)
    assert first == second == [True, 3, 1, 32768]
    assert same_bits(weights, same)


@as_on_gpus
@mock.patch("lockstep.training.sums._is_free_to_read", lambda _: False)
def count_communication(group):
    class Reads(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            self.count += operation is torch.ops.aten._local_scalar_dense.default
            return operation(*arguments, **options or {})

    def measure(steps):
        model = nn.Sequential(nn.Flatten(), nn.Linear(16, 3), nn.BatchNorm1d(3))
        state = state_of(recipe(model=model), clipGradNorm=0.1, batchSize=8)
        tolist, fetched = torch.Tensor.tolist, []
        with (
            mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce,
            mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather,
            mock.patch.object(
                torch.Tensor, "tolist", lambda self: fetched.append(1) or tolist(self)
            ),
            Reads() as reads,
        ):
            take_steps(state, steps, group)
        return np.array([reduce.call_count + gather.call_count, len(fetched) + reads.count])

    return (measure(11) - measure(1)).tolist()


def test_an_ordinary_step_has_one_collective_and_reads_the_device_once():
    assert on_ranks(2, count_communication) == [[10, 10]] * 2


def metrics_that_differ_by_rank(group):
    def loss(model, batch):
        extra = {"second": torch.tensor(5.0)} if group.rank and state.counters.step else {}
        return {"loss": cross_entropy(model, batch), "rank": group.rank, **extra}

    state, metrics = state_of(recipe(loss=loss), batchSize=5), []
    state.recipe.on_step = lambda context: metrics.append({**context.metrics, "loss": None})
    take_steps(state, 3, group)
    return metrics


def test_named_metrics_are_means_over_the_samples_that_had_them():
    shared = {"loss": None, "rank": pytest.approx(2 / 5)}
    later = shared | {"second": pytest.approx(5)}
    assert on_ranks(2, metrics_that_differ_by_rank) == [[shared, later, later]] * 2


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_keeps_float32_weights_and_the_same_clipped_update(precision):
    types = []

    def update(**fields):
        state = state_of(recipe(norm=False), clipGradNorm=0.01, **fields)
        layer = state.model.body[0]
        layer.register_forward_hook(lambda *call: types.append(call[2].dtype))
        before = layer.weight.detach().clone()
        (result,) = take_steps(state, 1)
        return layer.weight.detach() - before, result.gradient_norm

    (exact, norm), (half, half_norm) = update(), update(precision=precision)
    assert types == [torch.float32, torch.bfloat16 if precision == "bf16" else torch.float16]
    assert half_norm == pytest.approx(norm, rel=0.03)
    torch.testing.assert_close(half, exact, rtol=0, atol=0.03 * exact.abs().max().item())


def test_a_large_gradient_is_skipped_with_its_batch_statistics():
    state = state_of(recipe(), skipGradNorm=1e-6)
    before = snapshot(state)
    take_steps(state, 2)
    assert same_bits(snapshot(state), before)
    assert (state.counters.step, state.counters.samples, state.counters.skipped_steps) == (
        2,
        101,
        2,
    )


@pytest.mark.parametrize("name", ["sgd", "adam", "adamw", "lamb"])
def test_every_optimizer_learns_and_goes_on_from_its_saved_state(name):
    settings = {"optimizer": {"name": name, "lr": 0.03}, "batchSize": 101, "steps": 60}
    state, resumed = (state_of(recipe(), **settings) for _ in range(2))
    take_steps(state, 1)
    first = state.counters.metrics["loss"]
    take_steps(state, 49)
    assert state.counters.metrics["loss"] < 0.8 * first
    resumed.registry.load(
        torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, state.registry.export())
    )
    for one in (state, resumed):
        take_steps(one, 5)
    assert same_bits(snapshot(state), snapshot(resumed))


class Noisy(Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return index, (torch.rand(1).item(), random.random(), np.random.rand())


def test_augmentation_depends_only_on_the_epoch_and_the_sample():
    def draws(ranks, **fields):
        state = state_of(recipe(train_data=Noisy(), collate=list), batchSize=10, epochs=2, **fields)
        sources = [open_batches(state, group_of(rank, ranks)) for rank in range(ranks)]
        passes = state.plan.total_steps * sources[0].begin_step().passes
        batches = [source.take() for source in sources for _ in range(passes)]
        return sorted(sample for batch in batches for sample in batch.data or ())

    alone = draws(1)
    assert len({value for _, values in alone for value in values}) == 60
    assert draws(3, microBatchSize=1, loaderWorkers=2) == alone
    assert draws(1, seed=1) != alone


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(16, 3), nn.BatchNorm1d(3)

    def forward(self, x):
        return self.norm(self.linear(x.flatten(1)))


def compiled_and_plain(group):
    states = [
        state_of(lambda: recipe(model=Normed())(), syncBatchNorm=True, compile=flag)
        for flag in (True, False)
    ]
    for state in states:
        take_steps(state, 2, group)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    return graphs, *(state.model.state_dict() for state in states)


def test_a_compiled_model_trains_as_the_plain_one_and_keeps_its_names(unavailable):
    if not shutil.which("g++"):
        unavailable("torch.compile needs a C++ compiler")
    ((graphs, compiled, plain),) = on_ranks(1, compiled_and_plain)
    torch.testing.assert_close(compiled, plain)
    assert graphs >= 1


def test_state_keeps_its_layout_and_survives_numpy_numbers_on_its_way():
    def make():
        model = nn.Sequential(nn.Conv2d(1, 2, 2), nn.Conv2d(2, 3, 3), nn.Flatten())
        return recipe(model=model.to(memory_format=torch.channels_last))()

    state, newcomer = state_of(make), state_of(make)
    take_steps(state, 1)
    state.optimizer.param_groups[0]["lr"] = np.cos(1)
    skeleton, tensors = packing.pack(state.registry.export())
    newcomer.registry.load(
        packing.unpack(skeleton, lambda name, _: packing.cpu_copy(name, tensors[name]))
    )
    weight = newcomer.model[1].weight
    assert newcomer.optimizer.state[weight]["momentum_buffer"].stride() == weight.stride()
    assert newcomer.optimizer.param_groups[0]["lr"] == math.cos(1)
