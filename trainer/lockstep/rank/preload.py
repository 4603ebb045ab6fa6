"""What the fork server imports, so that a new rank is ready in milliseconds. No user code runs."""

# ruff: noqa: E402
import gc
import signal

# This server shares the agent's process group, and its end would look like the death of each rank.
for number in (signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, signal.SIG_IGN)

gc.disable()  # collections would take a sixth of the time of these imports

import encodings.idna  # noqa: F401
import typing

import torch._dynamo
import torch.distributed.fsdp
import torch.utils.serialization  # noqa: F401

import lockstep.rank.main
import lockstep.recipes.classifier  # noqa: F401
from lockstep.protocol import messages
from lockstep_api.base import Record
from lockstep_api.job import Assignment
from lockstep_api.train import Train

messages.decode(messages.encode(messages.Join()))
models: list[type[Record]] = [Assignment, Train, *typing.get_args(messages.AnyMessage)]
for model in models:
    model.model_rebuild()

# Collections would touch every page of the parent's heap, and so copy it into each rank.
gc.freeze()
gc.enable()
