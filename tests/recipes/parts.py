"""A small tagger to which any combination of awkward parts can be added."""

import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import TensorDataset

import lockstep
from tests.recipes.faulty import Saboteur

WORDS, WIDTH, LENGTH = 7, 6, 5


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.first = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.layers, self.head = nn.Sequential(), nn.Linear(WIDTH, WORDS)

    def forward(self, tokens):
        hidden = self.layers(self.first(self.embedding(tokens).flatten(0, 1)).tanh()).tanh()
        return self.head(hidden).unflatten(0, tokens.shape).transpose(1, 2)


class Scale(nn.Module):
    def __init__(self, factor, *, persistent=True):
        super().__init__()
        self.register_buffer("factor", factor, persistent=persistent)
        self.temperature = 1.0

    def forward(self, x):
        if self.factor is None:
            self.factor = torch.linspace(0.5, 1, WIDTH)
        return x * self.factor.to_dense().float() / self.temperature


class InBf16(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, dtype=torch.bfloat16)

    def forward(self, x):
        return x + super().forward(x.bfloat16()).float()


# Each part changes the recipe, and may return what to do after each step.


def tied(recipe):
    recipe.model.head.weight = recipe.model.embedding.weight


def sparse_gradient(recipe):
    recipe.model.embedding.sparse = True


def sparse_buffer(recipe):
    recipe.model.layers.append(Scale(torch.tensor([1.0, 0, 2, 1, 0, 1]).to_sparse()))


def lazy(recipe):
    recipe.model.layers.append(nn.LazyLinear(WIDTH))


def lazy_after_a_dry_run(recipe):
    recipe.model.layers.append(layer := nn.LazyLinear(WIDTH))
    layer(torch.zeros(1, WIDTH))


def late_buffer(recipe):
    recipe.model.layers.append(Scale(None))


def frozen(recipe):
    recipe.model.head.bias.requires_grad_(False)


def frozen_later(recipe):
    return lambda step: step == 2 and recipe.model.embedding.requires_grad_(False)


def unfrozen_later(recipe):
    recipe.model.layers.append(layer := nn.Linear(WIDTH, WIDTH).requires_grad_(False))
    return lambda step: step == 3 and layer.requires_grad_(True)


def bf16_buffer(recipe):
    recipe.model.layers.append(Scale(torch.rand(WIDTH).bfloat16() + 0.5))


def bf16_weights(recipe):
    recipe.model.layers.append(InBf16())


def non_persistent(recipe):
    recipe.model.layers.append(layer := Scale(torch.ones(WIDTH), persistent=False))
    return lambda _: layer.factor.mul_(0.9)


def attribute(recipe):
    recipe.model.layers.append(layer := Scale(torch.ones(WIDTH)))
    return lambda _: setattr(layer, "temperature", layer.temperature * 0.9)


def padding_mask(recipe):
    for data in (recipe.train_data, recipe.validation_data):
        lengths = torch.randint(1, LENGTH + 1, (len(data), 1))
        lengths[1] = 0
        data.tensors[1][torch.arange(LENGTH) >= lengths] = -100


def pruning_mask(recipe):
    prune.l1_unstructured(first := recipe.model.first, "weight", amount=0.4)
    first.weight = first.weight.detach()  # so that the model can be copied
    return lambda step: first.weight_mask[step % WIDTH, :2].zero_()


def hooks(recipe):
    recipe.model.first.register_forward_hook(lambda _, inputs, output: output + inputs[0] / 2)
    recipe.model.first.bias.register_hook(lambda gradient: gradient * 3)


def hook_added_later(recipe):
    return lambda step: step == 2 and recipe.model.head.register_forward_hook(lambda *_: None)


def dropout(recipe):
    recipe.model.layers.append(nn.Dropout(0.3))


def batch_norm(recipe):
    recipe.model.layers.append(nn.BatchNorm1d(WIDTH))


def spectral_norm(recipe):
    recipe.model.layers.append(parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)))


def ema(recipe):
    average = AveragedModel(recipe.model, multi_avg_fn=get_ema_multi_avg_fn(0.7))
    recipe.state["ema"] = recipe.evaluation_model = average
    return lambda _: average.update_parameters(recipe.model)


# An average copies the model, so it comes last.
PARTS = {
    part.__name__: part
    for part in (
        *(tied, sparse_gradient, sparse_buffer, lazy, lazy_after_a_dry_run, late_buffer),
        *(frozen, frozen_later, unfrozen_later, bf16_buffer, bf16_weights, non_persistent),
        *(attribute, padding_mask, pruning_mask, hooks, hook_added_later),
        *(dropout, batch_norm, spectral_norm, ema),
    )
}
# The manual's exceptions: their result depends on how a batch is split.
DEPEND_ON_THE_SPLIT = {"bf16_weights", "dropout", "batch_norm", "spectral_norm"}
REFUSED = {"lazy": "has lazy parameters", "hook_added_later": "a hook of model.head"}


def data(count):
    tokens = torch.randint(WORDS, (count, LENGTH))
    return TensorDataset(tokens, (tokens + 1) % WORDS)


def build(parts):
    saboteur, model = Saboteur(), Tagger()
    recipe = lockstep.Recipe(
        model=model, train_data=data(23), validation_data=data(7), state={"saboteur": saboteur}
    )
    actions = [part(recipe) for name, part in PARTS.items() if name in parts]

    def strike(model, _, logits):
        if model.training:
            saboteur.reach("forward")
            logits.register_hook(lambda _: saboteur.reach("backward"))

    def on_step(context):
        for action in filter(None, actions):
            action(context.step)
        saboteur.commit(context)

    model.register_forward_hook(strike)
    recipe.on_step = on_step
    return recipe
