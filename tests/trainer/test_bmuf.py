import time

import torch
from torch import nn
from torch.utils.data import TensorDataset

import lockstep
from lockstep.training.batches import open_batches
from lockstep.training.step import Stepper
from tests.harness.golden import CASES, case, close, tensor
from tests.harness.local import same_bits
from tests.harness.ranks import on_ranks, state_of, take_steps

GOLDEN = [name for name in CASES if name.startswith("bmuf")]


def golden_run(group, name):
    inputs, hyper, _ = case(name)
    x, y = tensor(inputs["X_by_rank"][group.rank]), tensor(inputs["y_by_rank"][group.rank])
    model, seen = nn.ParameterList([tensor(inputs["theta"])]), []
    recipe = lockstep.Recipe(
        model=model,
        train_data=TensorDataset(torch.zeros(2)),
        loss=lambda model, batch: (x @ model[0] - y).square().mean() / 2,
        on_step=lambda context: seen.append(model[0].tolist()),
    )
    optimizer = {
        "name": hyper["optimizer"],
        "lr": hyper["lr"],
        "momentum": hyper["momentum"] or None,
    }
    strategy = {
        "name": "bmuf",
        "syncEverySteps": hyper["sync_every"],
        "blockMomentum": hyper["block_momentum"],
        "blockLr": hyper["block_lr"],
        "warmupSteps": hyper["warmup_steps"],
        "nesterov": hyper["nesterov"],
        "nesterovRule": "textbook" if "textbook" in name else None,
        "averageMoments": hyper["average_sync"],
    }
    state = state_of(lambda: recipe, steps=8, batchSize=2, optimizer=optimizer, strategy=strategy)
    take_steps(state, 8, group)
    return seen


def golden_runs(group):
    return [golden_run(group, name) for name in GOLDEN]


def test_golden_trajectories():
    assert len(GOLDEN) == 7
    for name, by_rank in zip(GOLDEN, zip(*on_ranks(2, golden_runs), strict=True), strict=True):
        close(tensor(by_rank).transpose(0, 1), case(name)[2]["params"])


def regression(norm=False):
    inputs = torch.randn(23, 4).double()
    layers = nn.Linear(4, 6), nn.BatchNorm1d(6) if norm else nn.Tanh(), nn.Linear(6, 1)
    return lockstep.Recipe(
        model=nn.Sequential(*layers).double(),
        train_data=TensorDataset(inputs, inputs.sum(1, keepdim=True)),
        loss=lambda model, batch: (model(batch[0]) - batch[1]).square().mean(),
    )


def beside_ddp(group):
    results = []
    for strategy in ({"name": "bmuf", "syncEverySteps": 1, "blockMomentum": 0}, {"name": "ddp"}):
        optimizer = {"name": "sgd", "lr": 0.05}
        state = state_of(regression, batchSize=7, optimizer=optimizer, strategy=strategy)
        take_steps(state, 20, group)
        results.append((state.model.state_dict(), state.counters.metrics))
    return results


def test_blocks_of_one_step_are_ddp_even_with_uneven_and_empty_shards():
    for bmuf, ddp in on_ranks(3, beside_ddp):
        torch.testing.assert_close(bmuf[0], ddp[0], rtol=1e-12, atol=1e-12)
        torch.testing.assert_close(bmuf[1], ddp[1], rtol=1e-6, atol=0)


def copy_of(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def to_a_partial_block(group):
    strategy = {"name": "bmuf", "syncEverySteps": 4}
    state = state_of(lambda: regression(norm=True), steps=7, batchSize=12, strategy=strategy)
    take_steps(state, 6, group)
    apart = copy_of(state.model)
    with state.strategy.one_model():
        evaluated = copy_of(state.model)
    assert same_bits(copy_of(state.model), apart)
    take_steps(state, 1, group)
    return apart, evaluated, state.model.state_dict()


def test_ranks_agree_for_an_evaluation_and_at_the_end():
    first, second = on_ranks(2, to_a_partial_block)
    assert [same_bits(*pair) for pair in zip(first, second, strict=True)] == [False, True, True]
    close(first[1]["0.weight"], (first[0]["0.weight"] + second[0]["0.weight"]) / 2)


def paused_apart(group):
    state = state_of(regression, steps=100, batchSize=6, strategy={"name": "bmuf"})
    stepper, batches = Stepper(state, group), open_batches(state, group)
    while True:
        if state.counters.step == (3, 11, 7)[group.rank]:
            time.sleep(0.1 * group.rank)
            group.signals.pause()
        if stepper.step(batches).agreed.pause:
            return state.counters.step


def test_a_pause_within_a_block_ends_all_ranks_at_the_step_of_the_furthest():
    assert on_ranks(3, paused_apart) == [12, 12, 12]
