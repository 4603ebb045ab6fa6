"""What makes a step faster must leave its result alone."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from lockstep import Recipe
from lockstep.collectives.exchange import Exchange
from lockstep.optim.optimizers import build_optimizer
from lockstep.training import clock
from lockstep.training.batches import open_batches
from lockstep.training.objective import accuracies
from lockstep.training.step import Stepper
from lockstep_api.train import Optimizer
from tests.harness.ranks import group_of, on_ranks, state_of, take_steps


def exchanged(group):
    def values(rank):
        return torch.randn(1000, generator=torch.Generator().manual_seed(rank)) * 10.0**rank

    flat = values(group.rank)
    exchange = Exchange(flat, group)
    exchange.send()
    exchange.finish()
    return flat.equal(sum(map(values, range(group.size))))


@pytest.mark.parametrize("ranks", [2, 4])
def test_an_exchange_gives_every_rank_the_sum_in_the_order_of_ranks(ranks):
    assert all(on_ranks(ranks, exchanged))


class Samples:
    def __init__(self, limit):
        self.fetched, self.limit = 0, limit

    def __len__(self):
        return 100

    def __getitem__(self, index):
        if self.fetched == self.limit:
            raise ValueError("unreadable")
        self.fetched += 1
        return torch.ones(2), 0


def test_a_batch_that_is_fetched_early_fails_its_own_step_only():
    state = state_of(lambda: Recipe(model=nn.Linear(2, 2), train_data=Samples(3)), batchSize=1)
    with pytest.raises(ValueError, match="unreadable"):
        take_steps(state, 5)
    assert state.counters.step == 3


def test_on_step_comes_before_the_next_batch():
    data, seen = Samples(100), []
    recipe = Recipe(
        model=nn.Linear(2, 2), train_data=data, on_step=lambda _: seen.append(data.fetched)
    )
    take_steps(state_of(lambda: recipe, batchSize=1), 3)
    assert seen == [1, 2, 3]


def test_the_time_of_an_early_fetch_counts_as_data(monkeypatch):
    data = Samples(100)
    monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=lambda: data.fetched))
    state = state_of(lambda: Recipe(model=nn.Linear(2, 2), train_data=data), batchSize=1)
    stepper, batches = Stepper(state, group_of()), open_batches(state, group_of())
    for _ in range(3):
        stepper.step(batches)
    assert {phase for phase, seconds in stepper.clock.recent.items() if seconds} == {"data"}


def test_adam_is_right_on_a_parameter_with_gaps():
    def trained(lay_out):
        model = nn.Linear(3, 4, bias=False)
        model.weight = nn.Parameter(lay_out(torch.arange(24.0).view(4, 6)[:, :3]))
        optimizer = build_optimizer(Optimizer(name="adamw", lr=0.1), model)
        model(torch.ones(3)).sum().backward()
        optimizer.step()
        return model.weight

    torch.testing.assert_close(trained(lambda weight: weight), trained(torch.Tensor.contiguous))


def hooked():
    flatten = nn.Flatten()
    flatten.register_forward_hook(lambda _, inputs, output: inputs[0].view(len(output), -1))
    return flatten


class Viewing(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1)


@pytest.mark.parametrize(
    ("flatten", "converted"), [(nn.Flatten, True), (Viewing, False), (hooked, False)]
)
def test_channels_last_is_kept_from_code_that_it_could_break(flatten, converted):
    model = nn.Sequential(nn.Conv2d(3, 2, 3), flatten())
    data = TensorDataset(torch.randn(8, 3, 4, 4), torch.zeros(8, dtype=torch.long))
    take_steps(state_of(lambda: Recipe(model=model, train_data=data)), 2)
    assert model[0].weight.is_contiguous() != converted


@pytest.mark.parametrize("shape", [(50, 3), (50, 20), (4, 8, 5, 5)])
def test_accuracies_leave_out_ignored_targets(shape):
    scores, targets = torch.randn(shape), torch.randint(shape[1], (shape[0], *shape[2:]))
    better = (scores > scores.gather(1, targets.unsqueeze(1))).sum(1)[1:]
    targets[0] = -100
    found = {name: value.item() for name, value in accuracies(scores, targets).items()}
    expected = {
        "accuracy": (better < 1).numpy().mean(),
        "top5Accuracy": (better < 5).numpy().mean(),
    }
    assert found == pytest.approx(expected)
    assert accuracies(scores[:1], targets[:1])["accuracy"].isnan()
