"""The settings of `spec.train` that decide which kernels torch uses."""

import contextlib
import os
import re
from collections.abc import Iterator

import torch

from lockstep.errors import BadInput
from lockstep_api.train import Train

_NONDETERMINISTIC = re.compile(r"(\S+) does not have a deterministic implementation")


def configure(train: Train) -> None:
    """Before the recipe is built. What the spec leaves unset stays as torch has it."""
    if train.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        # It would fill each new tensor with NaN, which only helps code that reads before it writes.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if train.allow_tf32 is not None:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = train.allow_tf32
    if train.cudnn_benchmark:
        torch.backends.cudnn.benchmark = True


@contextlib.contextmanager
def naming_nondeterminism(train: Train) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not (train.deterministic and (match := _NONDETERMINISTIC.search(str(error)))):
            raise
        raise BadInput(
            f"spec.train.deterministic is set, and torch has no deterministic {match[1]}:"
            " replace that operation in the model, or remove the setting"
        ) from None
