"""A recipe's own random number generators are as repeatable as the global ones."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from lockstep.notices import send_to
from lockstep.recovery.replicas import ReplicaCheck
from tests.harness import plain
from tests.harness.local import same_bits
from tests.harness.ranks import on_ranks, replaced, state_of, take_steps
from tests.recipes.changing import network, recipe

STEPS = 6


class Noise(nn.Module):
    """None of its generators has a seed."""

    def __init__(self):
        super().__init__()
        self.generator, self.legacy = np.random.default_rng(), [np.random.RandomState()]
        self.uniform, self.of_torch = random.Random().uniform, torch.Generator()
        self.of_torch.seed()

    def forward(self, x):
        shift = self.generator.random() + self.legacy[0].rand() + self.uniform(0, 1)
        return x + shift + torch.rand((), generator=self.of_torch)


class Augmented(TensorDataset):
    def __init__(self):
        super().__init__(inputs := torch.randn(24, 4), inputs.argmax(1))
        self.noise = Noise()

    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return self.noise(inputs), label


def noisy_data():
    def reseed(context):
        if context.step == 2:
            data.noise.generator = np.random.default_rng()

    data = Augmented()
    return recipe(train_data=data, on_step=reseed)


def noisy_model():
    return recipe(network().insert(1, Noise()))


def noisy_loss():
    draws = np.random.default_rng()
    return recipe(loss=lambda model, batch: (model(batch[0]) - draws.random()).square().mean())


def weights_of(build, group=None, **fields):
    take_steps(state := state_of(build, batchSize=6, **fields), STEPS, group)
    return state.model.state_dict()


@pytest.mark.parametrize("fields", [{"microBatchSize": 2}, {"loaderWorkers": 2}], ids=str)
def test_a_samples_noise_does_not_depend_on_who_reads_it(notices, fields):
    plain.assert_close(weights_of(noisy_data, **fields), weights_of(noisy_data))
    assert not notices


def test_each_sample_and_epoch_has_other_noise():
    seen = []

    def loss(model, batch):
        seen.extend(batch[0][:, 0].tolist())
        return model(batch[0]).mean()

    (data := Augmented()).tensors[0].zero_()
    weights_of(lambda: recipe(train_data=data, loss=loss))
    assert len(set(seen)) == STEPS * 6


def with_rank_1_replaced(group):
    send_to((results := []).append)
    for build in (noisy_data, noisy_model, noisy_loss):
        take_steps(state := state_of(build, batchSize=6), 3, group)
        state = replaced(state, state_of(build, batchSize=6)) if group.rank else state
        take_steps(state, STEPS - 3, group)
        ReplicaCheck(state.registry, state.counters, group, print, 1).run()
        results.append(same_bits(state.model.state_dict(), weights_of(build, group)))
    return results


def test_a_replacement_changes_no_bit_and_the_replicas_agree():
    assert on_ranks(2, with_rank_1_replaced) == [[True] * 3] * 2
