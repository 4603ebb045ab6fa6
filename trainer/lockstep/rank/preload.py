"""What every recipe's fork server imports."""

import encodings.idna  # noqa: F401

import torch._dynamo
import torch.distributed.fsdp
import torch.utils.serialization  # noqa: F401

import lockstep.rank.main
import lockstep.recipes.classifier  # noqa: F401
from lockstep.protocol.messages import Metrics
from lockstep_api.job import Assignment
from lockstep_api.status import Progress
from lockstep_api.train import Train

for model in (Assignment, Train, Metrics, Progress):
    model.model_rebuild()
