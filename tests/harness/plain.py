"""What a recipe gives in one plain PyTorch process: the reference for exactness."""

import itertools
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import default_collate

from tests.harness.jobs import SGD


def whole_batch(recipe, data, indices):
    return (recipe.collate or default_collate)([data[index] for index in indices])


def mean_loss(recipe, model, batch):
    result = recipe.loss(model, batch) if recipe.loss else cross_entropy(model(batch[0]), batch[1])
    return result["loss"] if isinstance(result, dict) else result


def plain_loop(build, steps, batch_size, lr=SGD["lr"]):
    """The trained recipe, and the loss of each step. With `tests.harness.jobs.train`'s defaults."""
    torch.manual_seed(0)
    recipe, losses = build(), []
    model, data = recipe.model.train(), recipe.train_data
    optimizer = (
        recipe.optimizer(model)
        if recipe.optimizer
        else torch.optim.SGD(model.parameters(), lr=lr, momentum=SGD["momentum"])
    )
    orders = (np.random.default_rng([0, e]).permutation(len(data)) for e in itertools.count())
    batches = (part for order in orders for part in torch.tensor(order).split(batch_size))
    for step, indices in zip(range(1, steps + 1), batches, strict=False):
        optimizer.zero_grad()
        loss = mean_loss(recipe, model, whole_batch(recipe, data, indices.tolist()))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if recipe.on_step:
            recipe.on_step(SimpleNamespace(step=step, model=model, optimizer=optimizer))
    return recipe, losses


def exported(recipe):
    return (recipe.evaluation_model or recipe.model).state_dict()


@torch.no_grad()
def validation_loss(recipe):
    data, model = recipe.validation_data, (recipe.evaluation_model or recipe.model).eval()
    return mean_loss(recipe, model, whole_batch(recipe, data, range(len(data)))).item()


def assert_close(weights, expected, atol=1e-5):
    torch.testing.assert_close(dict(weights), dict(expected), rtol=0, atol=atol)
