"""Small trained layers around a large frozen base with tied weights."""

import os
import signal
import time
from pathlib import Path

import torch
from torch import nn

import lockstep
from lockstep.recipes.data.arrays import digits

BASE_BYTES = 512 * 512 * 4


def _await_checkpoint(step):
    """It is written in the background, and a kill would take it along."""
    manifest = f"checkpoints/step-{step:09}*/manifest.json"
    while step and not list(Path(os.environ["LOCKSTEP_RUN_DIR"]).glob(manifest)):
        time.sleep(0.01)


def build(folder, teacher=False):
    """The file `seed` in that folder decides the base. A rank dies at each `kill-STEP-RANK`."""
    folder, data = Path(folder), digits()
    layers = nn.Linear(64, 512), *(nn.Linear(512, 512, False) for _ in range(3)), nn.Linear(512, 10)
    model = nn.Sequential(nn.Flatten(), *layers)
    layers[2].weight = layers[1].weight
    generator = torch.Generator().manual_seed(int((folder / "seed").read_text() or os.getpid()))
    for layer in layers[1:4]:
        nn.init.normal_(layer.requires_grad_(False).weight, std=0.04, generator=generator)
    model.register_buffer("step", torch.tensor(1))

    def die(*_):
        if (mark := folder / f"kill-{int(model.step)}-{os.environ.get('RANK')}").exists():
            if text := mark.read_text():
                (folder / "seed").write_text(text)
                _await_checkpoint(int(model.step) // 4 * 4)
            mark.unlink()
            os.kill(os.getpid(), signal.SIGKILL)

    def on_step(context):
        model.step += 1
        if teacher and context.step > 4:
            layers[3].weight.data.mul_(0.99)  # which no version counter shows

    model.register_forward_pre_hook(die)
    return lockstep.Recipe(model=model, train_data=data.train, on_step=on_step)


def small():
    """The smallest frozen weight that checkpoints leave out, tied. tests/stored has a run of it."""
    layers, data = [nn.Linear(64, 256, False).requires_grad_(False) for _ in range(2)], digits()
    layers[1].weight = layers[0].weight
    model = nn.Sequential(nn.Flatten(), layers[0], nn.Linear(256, 10))
    model[0].add_module("tied", layers[1])
    return lockstep.Recipe(model=model, train_data=data.train, validation_data=data.validation)
