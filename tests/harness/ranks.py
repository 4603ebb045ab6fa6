"""Runs a function on each rank of a real gloo group, with no agent, to test a part of the loop."""

import io
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.distributed as dist

from lockstep import packing, recipes
from lockstep.group.group import Group
from lockstep.group.signals import RoundSignals
from lockstep.protocol import Round, Start
from lockstep.pulse import Pulse
from lockstep.training import build
from lockstep.training.batches import training_batches
from lockstep.training.step import Stepper
from lockstep_api.train import Train
from tests.harness.jobs import train

CPU = torch.device("cpu")
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["lockstep.rank.preload", "pytest"])


def group_of(rank=0, size=1):
    round = Round(number=1, generation=1, size=size, source=0, receivers=[], writer=0, host="")
    return Group(RoundSignals(Start(round=round, rank=rank)), CPU, Pulse())


def _on_rank(store, rank, size, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.path.exists("/proc") else "lo0"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(store, size), rank=rank, world_size=size)
    result = function(group_of(rank, size), *arguments)
    dist.barrier()
    return packing.to_bytes(result)


def on_ranks(size, function, *arguments):
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(size, _CONTEXT) as pool:
        calls = [
            pool.submit(_on_rank, f"{folder}/s", r, size, function, arguments) for r in range(size)
        ]
        return [torch.load(io.BytesIO(call.result()), weights_only=False) for call in calls]


def state_of(make_recipe, **fields):
    settings = Train.model_validate(train(recipe="given", **fields))
    original, build.load_recipe = recipes.load_recipe, lambda name, params: make_recipe()
    try:
        return build.build_state(settings, CPU)
    finally:
        build.load_recipe = original


def take_steps(state, count, group=None):
    group = group or group_of()
    stepper, batches = Stepper(state, group), training_batches(state, group.rank, group.size)
    try:
        return [stepper.step(batches) for _ in range(count)]
    finally:
        stepper.close()
        batches.close()


def snapshot(state):
    return {name: tensor.clone() for name, tensor in packing.pack(state.export())[1].items()}
