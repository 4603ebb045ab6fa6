"""A step on GPUs gives the result of a plain loop, and an aborted one changes nothing."""

import copy
import math
import threading
import time
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from lockstep import Recipe
from lockstep.collectives.place import Place
from lockstep.errors import Interrupted
from lockstep.nn import ArcFace, ShardedMarginHead
from lockstep.optim import Lamb
from lockstep.recipes.embedding import Embedder
from tests.gpu.machine import RANKS, on_gpus
from tests.harness.local import same_bits
from tests.harness.ranks import snapshot, state_of, take_steps
from tests.recipes.on_gpu import network

SAMPLES, BATCH, STEPS = 33, 16, 6  # an epoch's last batch leaves all ranks but one empty
OPTIMIZERS = {
    "sgd": ({"lr": 0.05, "momentum": 0.9}, torch.optim.SGD),
    "adamw": ({"lr": 1e-4, "eps": 1e-3}, torch.optim.AdamW),
    "lamb": ({"lr": 1e-3, "eps": 1e-3}, Lamb),
}


def state_on(group, make_model=network, *, loss=None, **fields):
    def recipe():
        data = TensorDataset(torch.randn(SAMPLES, 1, 8, 8), torch.randint(10, (SAMPLES,)))
        return Recipe(model=make_model(), train_data=data, loss=loss)

    torch.backends.cudnn.allow_tf32 = False
    return state_of(recipe, group.device, **{"batchSize": BATCH} | fields)


def on_host(tensors):
    return {name: tensor.cpu() for name, tensor in tensors.items()}


def beside_a_plain_loop(group, name, fields):
    settings, optimizer_class = OPTIMIZERS[name]
    optimizer = {"name": name, **settings}
    state = state_on(group, optimizer=optimizer, clipGradNorm=0.5, syncBatchNorm=True, **fields)
    plain = state_on(group).model
    optimizer = optimizer_class(plain.parameters(), **settings)
    for step in range(1, STEPS + 1):
        rows = state.source.batch(*divmod(step - 1, state.plan.steps_per_epoch)).tolist()
        inputs, targets = (t.to(group.device) for t in state.recipe.train_data[rows])
        optimizer.zero_grad()
        cross_entropy(plain(inputs), targets).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        optimizer.step()
    expected = on_host(plain.state_dict())
    take_steps(state, STEPS, group)
    return on_host(state.model.state_dict()), expected


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_synchronised_batch_norm_and_clipping_give_the_weights_of_a_plain_loop(optimizer):
    (trained, expected), *others = on_gpus(beside_a_plain_loop, optimizer, {})
    torch.testing.assert_close(trained, expected, rtol=1e-4, atol=1e-5)
    assert all(same_bits(theirs, trained) for theirs, _ in others)


def updates_in(group, precision):
    types = []

    def update(**fields):
        state = state_on(group, clipGradNorm=0.1, batchSize=SAMPLES, **fields)
        layer = state.model[6]
        layer.register_forward_hook(lambda *call: types.append(call[2].dtype))
        before = layer.weight.detach().clone()
        take_steps(state, 2, group)
        return (layer.weight.detach() - before).cpu()

    return update(), update(precision=precision), types[-1]


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.half)])
def test_half_precision_makes_nearly_the_same_update_to_float32_weights(precision, dtype):
    exact, half, computed_in = on_gpus(updates_in, precision)[0]
    assert (computed_in, half.dtype) == (dtype, torch.float32)
    assert (half - exact).norm() < 0.05 * exact.norm()


def overflow_on_rank_1(group):
    def loss(model, batch):
        overflows = group.rank == 1 and state.counters.step == 2
        return cross_entropy(model(batch[0]), batch[1]) * (math.inf if overflows else 1e-2)

    def note(context):
        seen[context.step] = on_host(snapshot(state))

    def model_before(*_):
        seen.setdefault(-state.counters.step, on_host(snapshot(state)))

    adam, seen = {"name": "adam", "lr": 0.01}, {}
    state = state_on(group, loss=loss, precision="fp16", optimizer=adam, batchSize=SAMPLES)
    state.recipe.on_step = note
    state.model.register_forward_pre_hook(model_before)
    take_steps(state, 4, group)
    unchanged, goes_on = same_bits(seen[-3], seen[2]), not same_bits(seen[4], seen[2])
    return unchanged, goes_on, state.counters.skipped_steps, state.counters.loss_scale


def test_an_overflow_on_one_rank_skips_the_queued_update_on_all():
    assert on_gpus(overflow_on_rank_1) == [(True, True, 1, 32768)] * RANKS


def abandon(group, folder):
    """Rank 1 stays away. As with agents, all ranks hear of the abort before any unblocks."""

    def abort():
        time.sleep(0.5)
        group.signals.abort()
        Path(folder, str(group.rank)).touch()
        while len(list(Path(folder).iterdir())) < group.size:
            time.sleep(0.01)
        group.signals.unblock()

    thread = threading.Thread(target=abort)
    thread.start()
    if group.rank == 1:
        thread.join()


def aborted_step(group, folder, optimizer):
    def before_forward(*_):
        if state.counters.step == 2:
            before.update(on_host(snapshot(state)), counters=copy.deepcopy(state.counters))
            abandon(group, folder)

    before, optimizer = {}, {"name": optimizer, "lr": 0.01}
    state = state_on(group, optimizer=optimizer, batchSize=SAMPLES)
    state.model.register_forward_pre_hook(before_forward)
    with pytest.raises(Interrupted):
        take_steps(state, 3, group)
    group.drop()
    same_counters = before.pop("counters") == state.counters
    return (
        same_counters,
        same_bits(on_host(snapshot(state)), before),
        not state.registry.is_consistent,
    )


@pytest.mark.parametrize("optimizer", ["adamw", "lamb"])
def test_a_step_whose_collectives_are_aborted_changes_nothing(tmp_path, optimizer):
    assert on_gpus(aborted_step, tmp_path, optimizer) == [(True, True, False)] * RANKS


def with_head(group, **fields):
    def loss(model, batch):
        return model.head(model(batch[0]), batch[1])

    def model():
        body = nn.Sequential(nn.Flatten(), nn.Linear(64, 8))
        return Embedder(body, ShardedMarginHead(8, 11, ArcFace(scale=8)))

    state = state_on(group, model, loss=loss, **fields)
    state.registry.assign(Place(group.rank, group.size))
    return state


def aborted_head(group, folder):
    state = with_head(group)
    take_steps(state, 1, group)
    state.model.head.register_forward_pre_hook(lambda *_: abandon(group, folder))
    with pytest.raises(Interrupted):
        take_steps(state, 1, group)
    group.drop()
    return torch.ones(1, device=group.device).item()


def test_the_sharded_head_takes_no_size_or_label_from_an_aborted_collective(tmp_path):
    assert on_gpus(aborted_head, tmp_path) == [1] * RANKS


def trained_head(group):
    state = with_head(group, optimizer={"name": "lamb", "lr": 0.01})
    take_steps(state, STEPS, group)
    return on_host(state.strategy.exported_weights())


def test_a_sharded_head_trains_as_it_does_on_one_rank():
    (alone,) = on_gpus(trained_head, ranks=1)
    torch.testing.assert_close(on_gpus(trained_head)[0], alone, rtol=1e-4, atol=1e-5)
