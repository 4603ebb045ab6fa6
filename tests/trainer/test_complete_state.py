"""All that a recipe changes is restored and rolled back, or refused at the step that changes it."""

import copy
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from lockstep import BadInput
from lockstep.errors import Interrupted
from lockstep.recovery.replicas import ReplicaCheck
from lockstep.training.strategies.reducer import Reducer
from tests.harness import plain
from tests.harness.jobs import SGD
from tests.harness.local import same_bits
from tests.harness.ranks import on_ranks, replaced, state_of, take_steps
from tests.recipes import changing, variables
from tests.recipes.changing import at_step_2, recipe

STEPS, BATCH = 7, 6
ALL = changing.ALL + variables.ALL

pytestmark = pytest.mark.filterwarnings("ignore:.*(quantiz|reduce_range|quant_min|jit.script)")
every_recipe = pytest.mark.parametrize("build", ALL, ids=lambda build: build.__name__)


def fresh(build, **fields):
    return state_of(build, batchSize=BATCH, optimizer=None if build().optimizer else SGD, **fields)


def assert_as_plain(state, build):
    expected = plain.exported(plain.plain_loop(build, STEPS, BATCH)[0])
    plain.assert_close(state.model.state_dict(), expected)


@every_recipe
def test_a_new_process_at_every_step_gives_the_weights_of_a_plain_loop(build, notices):
    state = fresh(build)
    for _ in range(STEPS):
        take_steps(state, 1)
        state = replaced(state, fresh(build))
    assert_as_plain(state, build)
    assert not notices


@every_recipe
def test_a_step_that_is_broken_off_after_its_passes_leaves_nothing_behind(build):
    state = fresh(build)
    take_steps(state, 1)
    for _ in range(STEPS - 1):
        broken = mock.patch.object(Reducer, "finish", side_effect=Interrupted)
        with broken, pytest.raises(Interrupted):
            take_steps(state, 1)
        assert state.registry.is_consistent
        take_steps(state, 1)
    assert_as_plain(state, build)


def test_a_first_change_that_cannot_be_rolled_back_makes_the_state_unusable():
    state = fresh(changing.fills_a_queue_in_the_loss)
    with mock.patch.object(Reducer, "finish", side_effect=Interrupted), pytest.raises(Interrupted):
        take_steps(state, 1)
    assert not state.registry.is_consistent


def with_rank_1_replaced(group):
    results = []
    for build in ALL:
        uninterrupted, state = fresh(build), fresh(build)
        take_steps(uninterrupted, STEPS, group)
        take_steps(state, 3, group)
        state = replaced(state, fresh(build)) if group.rank else state
        take_steps(state, STEPS - 3, group)
        ReplicaCheck(state.registry, state.counters, group, print, 1).run()
        results.append(same_bits(state.model.state_dict(), uninterrupted.model.state_dict()))
    return results


def test_on_two_ranks_the_replicas_stay_alike_and_a_replacement_changes_no_bit():
    assert on_ranks(2, with_rank_1_replaced) == [[True] * len(ALL)] * 2


@pytest.mark.parametrize("build", [changing.steers_its_data, *variables.STEERING])
def test_loader_processes_see_how_on_step_steers_the_data(build):
    take_steps(state := fresh(build, loaderWorkers=2), STEPS)
    assert_as_plain(state, build)


def makes_a_scheduler_late():
    made = {"scheduler": None}

    def make(context):
        made["scheduler"] = torch.optim.lr_scheduler.StepLR(context.optimizer, 1)

    return recipe(on_step=at_step_2(make))


def steered_by(change):
    return lambda: variables.steered(change)


def changed_by(change):
    return lambda: recipe(on_step=at_step_2(lambda context: change(context.model)))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (changed_by(lambda m: m.append(nn.Linear(4, 4))), "added, removed or replaced model.4"),
        (changed_by(lambda m: m.add_module("1", nn.ReLU())), "replaced model.1"),
        (changed_by(lambda m: m[0].register_forward_hook(print)), "a hook of model.0"),
        (changed_by(lambda m: m[0].weight.register_hook(abs)), "hooks of model.0.weight"),
        (changed_by(lambda m: m.double()), "shape, type or hooks of model.0.weight"),
        (
            steered_by(lambda d: setattr(d, "transform", lambda x: x)),
            "new function.*data.transform",
        ),
        (steered_by(lambda d: d.transform.transforms.append(lambda x: x)), "in .*transforms, "),
        (makes_a_scheduler_late, "made on_step.*scheduler, which a replaced process"),
    ],
)
def test_what_cannot_be_restored_is_refused_at_the_step_that_does_it(build, message):
    take_steps(state := fresh(build), 1)
    with pytest.raises(BadInput, match=message):
        take_steps(state, 1)


@pytest.mark.parametrize(
    ("key", "rates", "warnings"),
    [("lr", [0.025, 0.05, 0.075, 0.1], 1), ("lr_multiplier", [0.025, 0.05, 0.0375, 0.05], 0)],
)
def test_under_a_schedule_on_step_cuts_the_rate_with_a_multiplier(notices, key, rates, warnings):
    def build():
        return recipe(on_step=at_step_2(lambda c: c.optimizer.param_groups[0].update({key: 0.5})))

    state, used = fresh(build, schedule={"warmupSteps": 4}), []
    for _ in rates:
        take_steps(state, 1)
        used.append(state.counters.learning_rate)
    assert used == pytest.approx(rates)
    assert ['set the parameter group\'s "lr_multiplier"' in one for one in notices] == [
        True
    ] * warnings


def changed_in_the_loss(value, change):
    def build():
        def loss(model, batch):
            kept["it"] = change(kept["it"])
            return model(batch[0]).square().mean()

        kept = {"it": copy.deepcopy(value)}
        return recipe(loss=loss)

    return build


def grows_its_data():
    samples = [(torch.zeros(4), 0)] * 24
    return recipe(train_data=samples, on_step=lambda _: samples.append(samples[0]))


def keeps_what_cannot_be_saved():
    queue = changing.Queue()
    queue.lock = threading.Lock()
    return recipe(on_step=lambda _: queue.negatives.add_(1))


@pytest.mark.parametrize(
    ("build", "warning"),
    [
        (changed_in_the_loss(0, lambda n: n + 1), "loss.kept.it changes during training, and a"),
        (changed_in_the_loss(None, lambda _: torch.ones(1)), "loss.kept.it changes"),
        (changed_in_the_loss(torch.ones(1), torch.Tensor.exp_), "loss.kept.it changes"),
        (changed_in_the_loss([], lambda items: items.__iadd__([1])), "loss.kept.it changes"),
        (changed_in_the_loss(iter(range(9)), lambda same: same), "loss.kept.it is an iterator"),
        (changed_in_the_loss(False, lambda _: True), None),
        (steered_by(lambda data: setattr(data, "path", Path("new"))), "data changes"),
        (grows_its_data, "every epoch uses the first 24 indices"),
        (keeps_what_cannot_be_saved, "on_step.queue has a state dict that cannot be saved"),
    ],
)
def test_what_may_be_lost_gets_one_warning(notices, build, warning):
    take_steps(fresh(build), 4)
    assert [warning in notice for notice in notices] == [True] * bool(warning)
