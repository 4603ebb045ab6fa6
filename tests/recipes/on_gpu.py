"""A recipe for the GPU tests: several buckets, and faults inside NCCL."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import default_collate

import lockstep
from lockstep.collectives import route
from lockstep.nn import ArcFace, ShardedMarginHead
from lockstep.recipes.data.arrays import digits
from lockstep.recipes.embedding import Embedder
from lockstep.training.strategies import reducer
from tests.gpu import machine
from tests.recipes import faulty

FULL_WIDTH = 2600  # a layer then fills a bucket, and travels in two pieces


def network(*, dropout=0.0, full_size=False):
    """On the stand-in the layers, the buckets and the pieces are all a hundredth of their size."""
    width = FULL_WIDTH
    if not (machine.GPUS or full_size):
        width, reducer.BUCKET_BYTES, route.PIECE_BYTES = width // 10, 2**18, 160 * 1024
    layers = [nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten()]
    for inputs in (4 * 6 * 6, width, width, width):
        layers += [nn.Linear(inputs, width), nn.Tanh()]
    return nn.Sequential(*layers, nn.Dropout(dropout), nn.Linear(width, 10))


@dataclass(frozen=True, slots=True)
class Digits:
    images: torch.Tensor
    extra: dict


class Statistics:
    """Keeps what it is given, as simple state does: a tensor on the GPU and one on the host."""

    def __init__(self):
        self.tensors = {"norms": torch.zeros(20_000), "steps": torch.zeros(20_000)}

    def update(self, weight):
        kept = self.tensors
        if not kept["steps"][0]:
            kept["norms"] = kept["norms"].to(weight.device)
        kept["norms"] += weight.detach().flatten()[:20_000]
        kept["steps"] += torch.ones(20_000)

    def state_dict(self):
        return self.tensors

    def load_state_dict(self, state):
        self.tensors = dict(state)


class Saboteur(faulty.Saboteur):
    """Also strikes while the group forms, and logs aborts."""

    def __init__(self):
        super().__init__()
        self._abort_blocks = False
        self._after(dist, "init_process_group", self._forming)
        self._after(dist, "destroy_process_group", lambda: self.reach("leaving"))

    @staticmethod
    def _after(owner, name, then):
        call = getattr(owner, name)
        setattr(owner, name, lambda *a, **options: (call(*a, **options), then())[0])

    def _forming(self):
        self._log("formed")
        kind = type(dist.group.WORLD)
        if kind.abort.__name__ == "abort":
            abort = kind.abort
            kind.abort = lambda group: (self._aborting(), abort(group))
        self.reach("forming")

    def _aborting(self):
        self._log("aborted")
        if self._abort_blocks:
            threading.Event().wait()

    def _strike(self, fault):
        if seconds := fault.get("unnoticed"):
            _hold_up_agent(seconds)
        if fault["how"] == "block abort":
            self._abort_blocks = True
        elif fault["how"] == "break context":
            _break_context()
        else:
            super()._strike(fault)


def _hold_up_agent(seconds):
    """The other ranks then hear of a fault late, as they would if its node were lost."""
    agent = os.getsid(0)
    subprocess.Popen(f"sleep {seconds}; kill -CONT {agent}", shell=True, start_new_session=True)
    os.kill(agent, signal.SIGSTOP)
    time.sleep(0.5)  # until the others are in their collectives


def _break_context():
    """With a device-side assert, whose error nobody sees."""
    with contextlib.suppress(RuntimeError):
        torch.zeros(1, device="cuda")[torch.full((1,), 5, device="cuda")].item()


def build(sharded=False):
    saboteur, data, statistics = Saboteur(), digits(), Statistics()
    model = body = network(dropout=0.2)
    if sharded:
        model = Embedder(body, ShardedMarginHead(10, 11, ArcFace(), sample_rate=0.8))
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    # By then the first bucket has left, and the second has not.
    body[8].weight.register_hook(lambda _: saboteur.reach("backward"))

    def collate(samples):
        images, labels = default_collate(samples)
        return Digits(images, {"labels": labels})

    def loss(model, batch):
        logits, labels = model(batch.images), batch.extra["labels"]
        saboteur.reach("forward" if model.training else "validation")
        if sharded:
            return model.head(logits, labels)
        return nn.functional.cross_entropy(logits, labels)

    def on_step(context):
        assert dist.get_backend().startswith("nccl")
        ema.update_parameters(model)
        statistics.update(body[6].weight)
        # So that the weights depend on every part of the state.
        body[-1].bias.data += 1e-4 * statistics.tensors["norms"][:10]
        saboteur.commit(context)

    return lockstep.Recipe(
        model=model,
        train_data=data.train,
        validation_data=data.validation,
        collate=collate,
        loss=loss,
        on_step=on_step,
        state={"ema": ema, "statistics": statistics, "saboteur": saboteur},
        evaluation_model=ema.module,
    )
