"""A recipe that cannot be trained is refused in words that say what to change."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lockstep import BadInput, Recipe
from lockstep.training.loading import load_recipe
from tests.harness.ranks import group_of, state_of, take_steps
from tests.recipes import awkward

DATA = awkward.data(8, 0)
WIDTH = DATA.tensors[0][0].numel()
HALF_FROZEN = awkward.Network(norm=False)
HALF_FROZEN.never.requires_grad_(False)


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("clasifier", {}, "not built in; use classifier"),
        ("absent:build", {}, "put absent.py in spec.files"),
        ("tests.recipes.awkward:make", {}, "has no function make"),
        ("tests.recipes.awkward:data", {}, "missing a required argument: 'count'"),
        ("tests.recipes.awkward:Network", {"norm": True}, "must return a lockstep.Recipe"),
        ("classifier", {"modle": "cnn"}, "params.modle: .* did you mean model"),
        ("classifier", {"model": "vgg"}, "params.model: should be 'mlp', 'cnn'"),
        ("classifier", {"dropout": 2}, "params.dropout: should be less than 1"),
        ("classifier", {"data": "/absent"}, "/absent does not exist"),
    ],
)
def test_a_bad_name_or_parameter(name, params, message):
    with pytest.raises(BadInput, match=message):
        load_recipe(name, params)


class Unsafe(nn.Module):
    def state_dict(self):
        return {"data": DATA}


@pytest.mark.parametrize(
    ("fields", "settings", "message"),
    [
        ({"train_data": DataLoader(DATA)}, {}, "train_data must be a Dataset"),
        ({"validation_data": []}, {}, "validation_data is empty"),
        ({"train_data": TensorDataset(DATA.tensors[0])}, {}, r"\(input, target\) pairs"),
        (
            {"train_data": TensorDataset(DATA.tensors[0], DATA.tensors[1] * 0 + 7)},
            {},
            "label 7 is out of range",
        ),
        (
            {"model": HALF_FROZEN, "on_step": lambda c: c.model.requires_grad_()},
            {"strategy": {"name": "bmuf"}},
            "unfroze",
        ),
        ({"optimizer": lambda model: []}, {"optimizer": None}, "one optimizer, not list"),
        (
            {"train_data": [(torch.zeros(2 + (i == 5)), 0) for i in range(8)]},
            {},
            r"in step 1, with sample 5 of Recipe.train_data: it has the shape \(\[3\], int\)",
        ),
        ({"count": 3}, {}, "count must be a function"),
        ({"model": nn.LazyLinear(3)}, {}, "lazy parameters"),
        ({"state": {"a": 1}}, {}, r"state\['a'\] needs state_dict"),
        ({"state": {"a": Unsafe()}}, {}, "may hold only tensors"),
        (
            {"loss": lambda model, batch: model(batch[0])},
            {},
            r"mean, for 'loss', not shape \[8, 3\]",
        ),
        ({"loss": lambda model, batch: {"focal": 1}}, {}, "a tensor under 'loss'"),
        ({"loss": print}, {"labelSmoothing": 0.1}, "labelSmoothing is for the default loss"),
        ({"model": nn.Sequential(nn.Flatten(), nn.Linear(WIDTH, 1))}, {}, r"gives shape \[8, 1\]"),
        ({"model": nn.Sequential(nn.Flatten(), nn.GRU(WIDTH, 3))}, {}, "model, not tuple"),
        ({"train_data": DATA.tensors}, {}, "put them in a TensorDataset"),
        ({"loss": nn.MSELoss()}, {}, "function of the model and the batch"),
        ({"loss": nn.functional.mse_loss}, {}, "function of the model and the batch"),
        ({"optimizer": torch.optim.Adam}, {"optimizer": None}, "function of the model"),
        ({"optimizer": print}, {}, "remove spec.train.optimizer"),
        ({}, {"optimizer": None}, "spec.train.optimizer is required"),
        ({}, {"sampleEveryEpochs": 2}, "no sample function"),
        ({}, {"dropLast": True}, "lower batchSize"),
    ],
)
def test_a_bad_part(fields, settings, message):
    parts = {"model": awkward.Network(norm=False), "train_data": DATA} | fields
    with pytest.raises(BadInput, match=message):
        take_steps(state_of(lambda: Recipe(**parts), **settings), 1)


def test_initial_weights_must_fit_but_for_what_is_excluded(tmp_path):
    def load(**source):
        init = {"path": str(tmp_path / "a.pt"), **source}
        state = state_of(
            lambda: Recipe(model=awkward.Network(False), train_data=DATA), initFrom=init
        )
        state.initialise(group_of())
        return state.model.state_dict()

    with pytest.raises(BadInput, match=r"a\.pt does not exist"):
        load()
    with pytest.raises(BadInput, match="give an absolute path"):
        load(path="a.pt")
    torch.save(awkward.Network(False), tmp_path / "a.pt")
    with pytest.raises(BadInput, match="not a file from"):
        load()
    saved = {name: value + 1 for name, value in awkward.Network(False).state_dict().items()}
    torch.save(saved | {"rare.bias": torch.zeros(9)}, tmp_path / "a.pt")
    with pytest.raises(BadInput, match=r"rare.bias is \[9\], not \[3\].*initFrom.exclude"):
        load()
    loaded = load(exclude=["rare."])
    assert loaded["body.0.weight"].equal(saved["body.0.weight"])
    assert not loaded["rare.weight"].equal(saved["rare.weight"])
