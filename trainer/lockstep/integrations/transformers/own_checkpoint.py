"""The Trainer's own checkpoint, if a training began from one.

Lockstep keeps what training has changed since then, so a restart has to begin from the same. The
Trainer may have deleted it by then. The state therefore has a copy of its small parts.
"""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import get_last_checkpoint

from lockstep.integrations.transformers import internals
from lockstep.script.items import Item, Tree, copied

_SMALL_FILES = TRAINER_STATE_NAME, "scaler.pt"


def describe(trainer: Any, asked_for: Any) -> Tree:
    """Once the Trainer has loaded it. `asked_for` is what `train` was given."""
    if not asked_for:
        return {}
    folder = Path(get_last_checkpoint(trainer.args.output_dir) if asked_for is True else asked_for)
    paths = (folder / name for name in _SMALL_FILES)
    files = {path.name: path.read_bytes() for path in paths if path.is_file()}
    groups = [dict(group, params=None) for group in trainer.optimizer.param_groups]
    scheduler = Item.state_of(trainer.lr_scheduler)
    return {"folder": str(folder), "files": files, "groups": copied(groups), "scheduler": scheduler}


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

    def load_settings() -> None:
        for group, saved in zip(trainer.optimizer.param_groups, described["groups"], strict=True):
            group.update(saved, params=group["params"])
        trainer.lr_scheduler.load_state_dict(copied(described["scheduler"]))

    with tempfile.TemporaryDirectory() as folder, internals.loading_only(trainer, load_settings):
        for name in files.keys() & set(_SMALL_FILES):
            Path(folder, name).write_bytes(files[name])
        yield folder
