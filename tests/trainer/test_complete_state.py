"""All that a recipe changes is restored and rolled back, or refused at the step that changes it."""

from unittest import mock

import pytest
import torch
from torch import nn

from lockstep import BadInput
from lockstep.errors import Interrupted
from lockstep.recovery.replicas import ReplicaCheck
from lockstep.state import packing
from lockstep.training.strategies.reducer import Reducer
from tests.harness import plain
from tests.harness.jobs import SGD
from tests.harness.local import same_bits
from tests.harness.ranks import on_ranks, state_of, take_steps
from tests.recipes import changing
from tests.recipes.changing import at_step_2, recipe

STEPS, BATCH = 7, 6

pytestmark = pytest.mark.filterwarnings("ignore:.*(quantiz|reduce_range|quant_min)")
every_recipe = pytest.mark.parametrize("build", changing.ALL, ids=lambda build: build.__name__)


def fresh(build, **fields):
    return state_of(build, batchSize=BATCH, optimizer=None if build().optimizer else SGD, **fields)


def replaced(state, build):
    """The state of a new process, to which `state` was sent."""
    skeleton, tensors = packing.pack(state.registry.export())
    newcomer = fresh(build)
    newcomer.registry.load(packing.unpack(skeleton, lambda name, _: tensors[name].clone()))
    return newcomer


def assert_as_plain(state, build):
    expected = plain.exported(plain.plain_loop(build, STEPS, BATCH)[0])
    plain.assert_close(state.model.state_dict(), expected)


@every_recipe
def test_a_new_process_at_every_step_gives_the_weights_of_a_plain_loop(build):
    state = fresh(build)
    for _ in range(STEPS):
        take_steps(state, 1)
        state = replaced(state, build)
    assert_as_plain(state, build)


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
    assert not state.registry.can_restore_others()


def with_rank_1_replaced(group):
    results = []
    for build in changing.ALL:
        uninterrupted, state = fresh(build), fresh(build)
        take_steps(uninterrupted, STEPS, group)
        take_steps(state, 3, group)
        state = replaced(state, build) if group.rank else state
        take_steps(state, STEPS - 3, group)
        ReplicaCheck(state.registry, state.counters, group, 1).run()
        results.append(same_bits(state.model.state_dict(), uninterrupted.model.state_dict()))
    return results


def test_on_two_ranks_the_replicas_stay_alike_and_a_replacement_changes_no_bit():
    assert on_ranks(2, with_rank_1_replaced) == [[True] * len(changing.ALL)] * 2


def test_loader_processes_see_how_on_step_steers_the_data():
    state = fresh(changing.steers_its_data, loaderWorkers=2)
    take_steps(state, STEPS)
    assert_as_plain(state, changing.steers_its_data)


def makes_a_scheduler_late():
    made = {"scheduler": None}

    def make(context):
        made["scheduler"] = torch.optim.lr_scheduler.StepLR(context.optimizer, 1)

    return recipe(on_step=at_step_2(make))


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
