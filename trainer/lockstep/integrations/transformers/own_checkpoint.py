"""The Trainer's own checkpoint, if a training began from one.

Lockstep keeps what training has changed since then, so a restart has to begin from the same. The
Trainer may have deleted it by then. The state therefore has a copy of its small files.
"""

import contextlib
import io
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_utils import get_last_checkpoint

from lockstep.integrations.transformers import internals
from lockstep.script.items import Tree

_SMALL_FILES = TRAINER_STATE_NAME, SCHEDULER_NAME, "scaler.pt"


def describe(trainer: Any, asked_for: Any) -> Tree:
    """Once the Trainer has loaded it. `asked_for` is what `train` was given."""
    if not asked_for:
        return {}
    folder = Path(get_last_checkpoint(trainer.args.output_dir) if asked_for is True else asked_for)
    paths = (folder / name for name in _SMALL_FILES)
    files = {path.name: path.read_bytes() for path in paths if path.is_file()}
    torch.save(trainer.optimizer.state_dict() | {"state": {}}, groups := io.BytesIO())
    return {"folder": str(folder), "files": files | {OPTIMIZER_NAME: groups.getvalue()}}


@contextlib.contextmanager
def again(trainer: Any, described: Tree) -> Iterator[str | None]:
    """What a restart gives to `train`, whatever the script has found to resume from by now."""
    if not described:
        yield None
        return
    state, files = Path(described["folder"], TRAINER_STATE_NAME), described["files"]
    if state.is_file() and state.read_bytes() == files[TRAINER_STATE_NAME]:
        yield described["folder"]
        return
    with tempfile.TemporaryDirectory() as folder, internals.keeping_weights(trainer):
        for name in files.keys() & {*_SMALL_FILES, OPTIMIZER_NAME}:
            Path(folder, name).write_bytes(files[name])
        yield folder
