"""Any number of workers gives the weights of a plain PyTorch loop."""

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from tests.harness.jobs import train
from tests.recipes import awkward

EPOCHS, BATCH, WARMUP = 8, 25, 4
SETTINGS = {
    "recipe": "tests.recipes.awkward:build",
    "epochs": EPOCHS,
    "batchSize": BATCH,
    "seed": 3,
    "labelSmoothing": 0.1,
    "clipGradNorm": 1.0,
    "schedule": {"warmupSteps": WARMUP},
    "optimizer": {
        "name": "sgd",
        "lr": 0.05,
        "momentum": 0.9,
        "weightDecay": 0.01,
        "biasLrMultiplier": 2,
        "biasDecayMultiplier": 0,
    },
}


def plain_loop(norm):
    torch.manual_seed(3)
    model, (inputs, targets) = awkward.Network(norm), awkward.data(101, 1).tensors
    named = list(model.named_parameters())
    groups = [
        {"params": [p for name, p in named if "bias" not in name], "weight_decay": 0.01},
        {"params": [p for name, p in named if "bias" in name], "lr": 0.1},
    ]
    optimizer = torch.optim.SGD(groups, lr=0.05, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: min(1, (done + 1) / WARMUP)
    )
    for epoch in range(EPOCHS):
        for batch in torch.tensor(np.random.default_rng([3, epoch]).permutation(101)).split(BATCH):
            loss = cross_entropy(model(inputs[batch]), targets[batch], label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
    return model.eval(), loss.item()


def check(run, norm):
    model, last_loss = plain_loop(norm)
    torch.testing.assert_close(run.weights(), model.state_dict(), rtol=0, atol=1e-5)
    inputs, targets = awkward.data(37, 2).tensors
    *_, last_step, scores = run.history()
    assert last_step["loss"] == pytest.approx(last_loss, abs=1e-5)
    assert scores["validationSamples"] == 37
    assert scores["validationLoss"] == pytest.approx(
        cross_entropy(model(inputs), targets).item(), abs=1e-5
    )
    assert scores["validationAccuracy"] == pytest.approx(
        (model(inputs).argmax(1) == targets).sum() / 37
    )


@pytest.mark.parametrize(
    "workers",
    [1, pytest.param(2, marks=pytest.mark.soak), 3, pytest.param(4, marks=pytest.mark.soak)],
)
def test_with_uneven_shards_micro_batches_and_unused_parameters(start, workers):
    strategy = {"reduction": "blocking" if workers == 2 else "overlapped"}
    settings = train(microBatchSize=4, strategy=strategy, loaderWorkers=workers % 2, **SETTINGS)
    check(start({"workers": workers, "train": settings}).finish(), norm=False)


@pytest.mark.parametrize(
    "ranks",
    [1, pytest.param(2, marks=pytest.mark.soak), 3, pytest.param(4, marks=pytest.mark.soak)],
)
def test_with_synchronised_batch_norm(start, ranks):
    settings = train(params={"norm": True}, syncBatchNorm=True, **SETTINGS)
    check(start({"processesPerWorker": ranks, "train": settings}).finish(), norm=True)
