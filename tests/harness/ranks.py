"""Runs a function on each rank of a process group, with no agent, to test a part of the loop."""

import base64
import io
import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor

import torch

from lockstep.collectives.group import Group
from lockstep.collectives.signals import RoundSignals
from lockstep.protocol.heartbeat import Heartbeat
from lockstep.protocol.rank_messages import Start
from lockstep.state import packing
from lockstep.training import build
from lockstep.training.batches import open_batches
from lockstep.training.step import Stepper
from lockstep_api.train import Train
from tests.harness.jobs import train

CPU = torch.device("cpu")
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["lockstep.rank.preload", "pytest"])


def group_of(rank=0, size=1, device=CPU):
    start = Start(number=1, generation=1, rank=rank, size=size, host="127.0.0.1")
    return Group(RoundSignals(start), device, Heartbeat())


def _relay(puts, signals):
    """Stands in for the agents."""
    while put := puts.get():
        signals.put(put.key, base64.b64decode(put.value))


def _on_rank(inboxes, rank, open_device, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.path.exists("/proc") else "lo0"
    torch.set_num_threads(1)
    group = group_of(rank, len(inboxes), open_device(rank) if open_device else CPU)
    relay = threading.Thread(target=_relay, args=(inboxes[rank], group.signals))
    relay.start()
    group.form(lambda put: [inbox.put(put) for inbox in inboxes])
    try:
        result = function(group, *arguments)  # which may form further groups
    finally:
        inboxes[rank].put(None)
        relay.join()
    if not group.signals.aborted:
        group.barrier()
    return packing.to_bytes(result)


def on_ranks(size, function, *arguments, open_device=None):
    with _CONTEXT.Manager() as manager, ProcessPoolExecutor(size, _CONTEXT) as pool:
        inboxes = [manager.Queue() for _ in range(size)]
        calls = [
            pool.submit(_on_rank, inboxes, rank, open_device, function, arguments)
            for rank in range(size)
        ]
        return [torch.load(io.BytesIO(call.result()), weights_only=False) for call in calls]


def state_of(make_recipe, device=CPU, group=None, **fields):
    settings = Train.model_validate(train(recipe="given", **fields))
    original, build.load_recipe = build.load_recipe, lambda name, params: make_recipe()
    try:
        return build.build(settings, device).in_group(group)
    finally:
        build.load_recipe = original


def take_steps(state, count, group=None):
    group = group or group_of()
    stepper, batches = Stepper(state, group), open_batches(state, group)
    try:
        return [stepper.step(batches) for _ in range(count)]
    finally:
        stepper.close()
        batches.close()


def snapshot(state):
    return {
        name: tensor.clone() for name, tensor in packing.tensors_of(state.registry.export()).items()
    }


def replaced(state, newcomer):
    """The state of a new process, once `state` was sent to it."""
    skeleton, tensors = packing.pack(state.registry.export())
    newcomer.registry.load(packing.unpack(skeleton, lambda name, _: tensors[name].clone()))
    return newcomer
