"""Recipes whose `on_step` keeps its values wherever Python allows. Each function is a recipe."""

import collections
import copy
import enum
import types

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from tests.recipes.changing import at_step_2, network, recipe


def scaled(scale, on_step):
    """Its result depends on what `scale` returns."""
    return recipe(on_step=on_step, loss=lambda m, b: cross_entropy(m(b[0]) * scale(), b[1]))


def sets_a_class_attribute():
    class Settings:
        scale = 1

    return scaled(lambda: Settings.scale, at_step_2(lambda _: setattr(Settings, "scale", 3)))


def sets_a_slot():
    class Settings:
        __slots__ = ("scale",)

    (settings := Settings()).scale = 1
    return scaled(lambda: settings.scale, at_step_2(lambda _: setattr(settings, "scale", 3)))


def sets_a_function_attribute():
    def scale():
        return scale.value

    scale.value = 1
    return scaled(scale, at_step_2(lambda _: setattr(scale, "value", 3)))


def sets_a_global_of_another_module():
    (settings := types.ModuleType("settings")).SCALE = 1

    def on_step(_):
        settings.SCALE += 1

    return scaled(lambda: settings.SCALE, on_step)


def counts_in_a_helper_method():
    count = 1

    class Callback:
        def advance(self):
            nonlocal count
            count += 1

    callback = Callback()
    return scaled(lambda: count, lambda _: callback.advance())


def sets_a_librarys_config():
    class ModelConfig:
        __module__ = "torch"

    (model := network()).config = ModelConfig()
    model.config.scale = 1
    return recipe(
        model,
        loss=lambda m, b: cross_entropy(m(b[0]) * m.config.scale, b[1]),
        on_step=at_step_2(lambda c: setattr(c.model.config, "scale", 3)),
    )


class Phase(enum.IntEnum):
    EARLY, LATE = 1, 3


def enters_another_phase():
    now = types.SimpleNamespace(phase=Phase.EARLY)
    return scaled(lambda: now.phase.value, at_step_2(lambda _: setattr(now, "phase", Phase.LATE)))


def fills_dicts_of_other_kinds():
    kept = {}

    def on_step(context):
        kept.setdefault("seen", collections.defaultdict(list))[0, 1].append(context.step)
        kept["best"] = copy.deepcopy(context.model.state_dict())
        kept.update({(context.step, i): i for i in range(200)})

    def scale():
        return len(kept) / 500 + len(kept["seen"][0, 1]) + kept["best"]["0.bias"][0] if kept else 1

    return scaled(scale, on_step)


def averages_into_a_list():
    model = network()
    slow = [parameter.detach().clone() for parameter in model.parameters()]
    pairs = list(zip(slow, model.parameters(), strict=True))

    @torch.no_grad()
    def look_ahead(_):
        for average, parameter in pairs:
            parameter.copy_(average.lerp_(parameter, 0.5))

    def loss(model, batch):
        return cross_entropy(model(batch[0]) * (1 + slow[1].sum()), batch[1])

    return recipe(model, loss=loss, on_step=look_ahead)


def replaces_items_that_were_one_tensor():
    scales = [torch.ones(())] * 2

    def on_step(context):
        scales[0] = torch.tensor(float(context.step))

    return scaled(lambda: scales[0] - scales[1] / 2, on_step)


def draws_from_its_own_generator():
    draws, scale = np.random.RandomState(0), [1]
    return scaled(lambda: scale[0], lambda _: scale.insert(0, draws.uniform(1, 3)))


class Pipeline:
    """As a library's `Compose`."""

    __module__ = "torch"

    def __init__(self, *transforms):
        self.transforms, self.gain = list(transforms), 1

    def __call__(self, inputs):
        for transform in self.transforms:
            inputs = transform(inputs)
        return inputs * self.gain


class Transformed(TensorDataset):
    def __init__(self):
        super().__init__(inputs := torch.randn(24, 4), inputs.argmax(1))
        self.transform = Pipeline(torch.tanh)
        self.gains, self.offsets = [1] * 5000, np.zeros(100_000, np.float32)

    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return self.transform(inputs) * self.gains[7] + float(self.offsets[7]), label


def steered(change):
    data = Transformed()
    return recipe(train_data=data, on_step=at_step_2(lambda _: change(data)))


def swaps_a_transform():
    late = Pipeline(torch.sin, torch.neg)
    return steered(lambda data: setattr(data, "transform", late))


def adds_a_transform():
    late = nn.Softplus()
    return steered(lambda data: data.transform.transforms.append(late))


def sets_a_librarys_transform():
    return steered(lambda data: setattr(data.transform, "gain", 3))


def sets_one_item_of_a_long_list():
    return steered(lambda data: data.gains.__setitem__(7, 3))


def sets_one_element_of_a_large_array():
    return steered(lambda data: data.offsets.put(7, 1))


STEERING = (
    *(swaps_a_transform, adds_a_transform, sets_a_librarys_transform),
    *(sets_one_item_of_a_long_list, sets_one_element_of_a_large_array),
)
ALL = (
    *(sets_a_class_attribute, sets_a_slot, sets_a_function_attribute),
    *(sets_a_global_of_another_module, counts_in_a_helper_method, sets_a_librarys_config),
    *(enters_another_phase, fills_dicts_of_other_kinds, averages_into_a_list),
    *(replaces_items_that_were_one_tensor, draws_from_its_own_generator, *STEERING),
)
