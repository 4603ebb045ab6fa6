"""Numbers from reference implementations; `golden.json` says where each case came from."""

import pytest
import torch

from lockstep.nn.sync_batch_norm import SyncBatchNorm
from lockstep.optim import Lamb
from lockstep.optim.schedules import learning_rate_factor
from lockstep.training.ensemble import ensemble_metrics
from lockstep.training.objective import classification
from lockstep_api.train import Schedule
from tests.harness.golden import case, close, tensor
from tests.harness.ranks import on_ranks


@pytest.mark.parametrize(
    "name", ["lamb", "lamb_timm_default_clip", "lamb_always_adapt", "lamb_no_debias"]
)
def test_lamb(name):
    inputs, hyper, expected = case(name)
    parameters = {key: tensor(values).requires_grad_() for key, values in inputs["params"].items()}
    groups = [
        {"params": [p], "weight_decay": hyper["weight_decay"][key]} for key, p in parameters.items()
    ]
    optimizer = Lamb(
        groups, **{key: value for key, value in hyper.items() if key != "weight_decay"}
    )
    for gradients, after in zip(inputs["grads_by_step"], expected["params_by_step"], strict=True):
        for key, parameter in parameters.items():
            parameter.grad = tensor(gradients[key])
        optimizer.step()
        for key, parameter in parameters.items():
            close(parameter, after[key])


def factors(steps, steps_per_epoch=1, **fields):
    schedule = Schedule.model_validate(fields)
    return tensor(
        [
            learning_rate_factor(
                schedule, n, (n - 1) // steps_per_epoch, steps_per_epoch, len(steps)
            )
            for n in steps
        ]
    )


def test_warm_up_in_epochs_and_milestones_in_epochs():
    inputs, hyper, expected = case("schedule_warmup_multistep")
    steps = [step + 1 for step in inputs["steps_zero_based"]]
    warmup = {"warmupEpochs": hyper["warmup_epochs"], "startRatio": hyper["warmup_ratio"]}
    drops = {"name": "multistep", "milestoneEpochs": hyper["milestones"], "gamma": hyper["gamma"]}
    close(factors(steps, hyper["steps_per_epoch"], **warmup, **drops), expected["lr_factor"])


def test_warm_up_from_a_base_and_milestones_in_steps():
    inputs, hyper, expected = case("schedule_warmup_step")
    warmup = {
        "warmupSteps": hyper["warmup_steps"],
        "startRatio": hyper["base_lr"] / hyper["warmup_lr"],
    }
    drops = {
        "name": "multistep",
        "milestoneSteps": hyper["lr_steps"],
        "gamma": hyper["lr_mults"][0],
    }
    close(
        factors(inputs["steps_one_based"], **warmup, **drops) * hyper["warmup_lr"], expected["lr"]
    )


def test_linear_warm_up():
    inputs, hyper, expected = case("schedule_linear_warmup")
    found = factors(inputs["steps_one_based"], warmupSteps=hyper["warmup_steps"])
    close(found * hyper["peak_lr"], expected["lr"])


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"name": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"name": "linear", "warmupSteps": 1}, [1, 1, 2 / 3, 1 / 3]),
        ({"name": "linear", "totalSteps": 2, "finalRatio": 0.2}, [1, 0.6, 0.2, 0.2]),
        ({"name": "cosine", "warmupSteps": 2}, [0.5, 1, 1, 0.5]),
        ({"name": "cosine", "warmupSteps": 8}, [1 / 8, 2 / 8, 3 / 8, 4 / 8]),
    ],
)
def test_decays(fields, expected):
    close(factors([1, 2, 3, 4], **fields), expected)


def test_label_smoothing():
    inputs, hyper, expected = case("label_smoothing")
    logits = tensor(inputs["logits"]).requires_grad_()
    loss = classification(logits, torch.tensor(inputs["labels"]), hyper["smoothing"])["loss"]
    loss.backward()
    close(loss, expected["loss"])
    close(logits.grad, expected["grad_logits"])


@pytest.mark.parametrize("averaging", ["logits", "probabilities"])
def test_ensemble(averaging):
    inputs, _, expected = case("ensemble")
    found = ensemble_metrics(
        tensor(inputs["logits_by_model"]), torch.tensor(inputs["labels"]), averaging
    )
    close(found["loss"], expected[averaging]["loss"])
    close(found["accuracy"] * 100, expected[averaging]["top1_percent"])
    close(found["top5Accuracy"] * 100, expected[averaging]["top5_percent"])


def normalise_my_rows(group):
    inputs, hyper, _ = case("sync_batchnorm")
    norm = SyncBatchNorm(len(inputs["weight"]), **hyper).double()
    norm.weight.data, norm.bias.data = tensor(inputs["weight"]), tensor(inputs["bias"])
    x, upstream = (
        tensor(inputs[k]).split(inputs["rows_by_rank"])[group.rank]
        for k in ("input", "grad_output")
    )
    output = norm(x.requires_grad_())
    output.backward(upstream)
    return (
        output.detach(),
        x.grad,
        norm.weight.grad,
        norm.bias.grad,
        norm.running_mean,
        norm.running_var,
    )


def test_synchronised_batch_norm():
    expected = case("sync_batchnorm")[2]
    outputs, inputs, weights, biases, means, variances = zip(
        *on_ranks(2, normalise_my_rows), strict=True
    )
    close(torch.cat(outputs), expected["output"])
    close(torch.cat(inputs), expected["grad_input"])
    close(sum(weights), expected["grad_weight_sum_over_ranks"])
    close(sum(biases), expected["grad_bias_sum_over_ranks"])
    close(torch.stack(means), [expected["running_mean"]] * 2)
    close(torch.stack(variances), [expected["running_var"]] * 2)
