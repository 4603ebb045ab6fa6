"""Ordinary torch code that changes more than weights as it trains. Each function is a recipe."""

import copy

import torch
from torch import nn
from torch.ao import quantization
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import lockstep


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0), nn.Linear(8, 4))


def recipe(model=None, **fields):
    inputs = torch.randn(24, 4)
    fields.setdefault("train_data", TensorDataset(inputs, inputs.argmax(1)))
    return lockstep.Recipe(model=model or network(), **fields)


def at_step_2(change):
    return lambda context: context.step == 2 and change(context)


def freezes_a_layer():
    return recipe(on_step=at_step_2(lambda context: context.model[0].requires_grad_(False)))


def unfreezes_a_layer():
    (model := network())[0].requires_grad_(False)
    return recipe(model, on_step=at_step_2(lambda context: context.model.requires_grad_(True)))


def adds_a_parameter_group():
    def add(context):
        layer = context.model[0].requires_grad_(True)
        context.optimizer.add_param_group({"params": layer.parameters(), "lr": 0.03})

    (model := network())[0].requires_grad_(False)
    return recipe(
        model, optimizer=lambda m: torch.optim.Adam(m[3].parameters()), on_step=at_step_2(add)
    )


def cuts_the_momentum():
    def cut(context):
        for group in context.optimizer.param_groups:
            group["momentum"] = 0.1

    return recipe(on_step=at_step_2(cut))


def fixes_batch_norm():
    model = network().insert(1, nn.BatchNorm1d(8))
    return recipe(model, on_step=at_step_2(lambda context: context.model[1].eval()))


def changes_an_attribute():
    model = network().insert(1, nn.LeakyReLU())
    return recipe(model, on_step=at_step_2(lambda _: setattr(model[1], "negative_slope", 0.7)))


def anneals_a_variable():
    temperature = 2.0

    def on_step(_):
        nonlocal temperature
        temperature *= 0.8

    return recipe(on_step=on_step, loss=lambda m, b: cross_entropy(m(b[0]) / temperature, b[1]))


def steps_an_unlisted_scheduler():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2)
    return recipe(model, optimizer=lambda _: optimizer, on_step=lambda _: scheduler.step())


def follows_an_unlisted_teacher():
    teacher = copy.deepcopy(model := network()).requires_grad_(False)

    def loss(model, batch):
        logits = model(batch[0])
        return cross_entropy(logits, batch[1]) + (logits - teacher(batch[0])).square().mean()

    def on_step(_):
        for average, parameter in zip(teacher.parameters(), model.parameters(), strict=True):
            average.lerp_(parameter.detach(), 0.5)

    return recipe(model, loss=loss, on_step=on_step)


class Queue:
    def __init__(self):
        self.negatives, self.position = torch.zeros(16, 4), 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, saved):
        vars(self).update(saved)


def fills_a_queue_in_the_loss():
    queue = Queue()

    def loss(model, batch):
        logits = model(batch[0])
        penalty = (logits @ queue.negatives.clone().T).square().mean()
        queue.negatives[queue.position % 16] += logits[0].detach()
        queue.position += 1
        return cross_entropy(logits, batch[1]) + penalty

    return recipe(loss=loss, state={"queue": queue})


class Stateful(nn.Linear):
    def __init__(self, buffer):
        super().__init__(4, 4)
        self.register_buffer("seen", buffer)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        mean = x.mean(0, keepdim=True)
        self.seen = mean if self.seen is None else torch.cat([self.seen, mean])
        return super().forward(x - self.seen.mean(0)) * (1 + self.calls / 4)


def grows_a_buffer():
    return recipe(Stateful(torch.zeros(1, 4)))


def fills_a_buffer_that_was_none():
    return recipe(Stateful(None))


class Remembering(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.sizes, self.counts = [], {"calls": 0, "decay": torch.ones(())}

    def forward(self, x):
        self.sizes.append(x.shape[1])
        self.counts["calls"] += 1
        scale = self.counts["decay"].mul_(0.9).clone() * sum(self.sizes) / 8
        return super().forward(x) * scale * (1 + self.counts["calls"] / 4)


def changes_a_list_and_a_dict_in_forward():
    return recipe(Remembering())


def runs_torchscript():
    return recipe(torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))))


def trains_for_quantization():
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 4), quantization.DeQuantStub())
    model.qconfig = quantization.QConfig(
        quantization.default_fake_quant, quantization.default_per_channel_weight_fake_quant
    )
    return recipe(quantization.prepare_qat(model))


class Curriculum(TensorDataset):
    scale = 1

    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs * self.scale, label


def steers_its_data():
    inputs = torch.randn(24, 4)
    data = Curriculum(inputs, inputs.argmax(1))
    return recipe(train_data=data, on_step=lambda c: setattr(data, "scale", 1 + c.step // 2))


ALL = (
    *(freezes_a_layer, unfreezes_a_layer, adds_a_parameter_group, cuts_the_momentum),
    *(fixes_batch_norm, changes_an_attribute, anneals_a_variable, steps_an_unlisted_scheduler),
    *(follows_an_unlisted_teacher, fills_a_queue_in_the_loss, grows_a_buffer),
    *(fills_a_buffer_that_was_none, trains_for_quantization, steers_its_data),
    *(changes_a_list_and_a_dict_in_forward, runs_torchscript),
)
