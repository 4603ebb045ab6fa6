"""Lightning's own checkpoint, if a training began from one.

Lockstep keeps what training has changed since then, so a restart has to begin from the same.
Lightning may have replaced it by then. The state therefore has all of it but weights and moments.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from lockstep.integrations.hooks import replaced
from lockstep.integrations.lightning import internals
from lockstep.script.items import Tree
from lockstep.script.trainings import Turn
from lockstep.state import frozen

# Resuming reads none of these.
_SETTINGS = (
    "hyper_parameters",
    "datamodule_hyper_parameters",
    "hparams_type",
    "datamodule_hparams_type",
)


def _without_tensors(checkpoint: Tree) -> Tree:
    kept = {key: one for key, one in checkpoint.items() if key not in (*_SETTINGS, "state_dict")}
    if "optimizer_states" in kept:
        kept["optimizer_states"] = [one | {"state": {}} for one in kept["optimizer_states"]]
    return copy.deepcopy(kept)


@contextlib.contextmanager
def loading(trainer: Any, turn: Turn) -> Iterator[None]:
    """Meanwhile a new training notes its checkpoint, and a restarted one gets the same, whatever
    the script has found to resume from by now."""
    strategy, is_restart = trainer.strategy, turn.peek() is not None
    load = strategy.load_checkpoint

    def load_and_note(path: Any, *arguments: Any, **options: Any) -> Tree:
        module = trainer.lightning_module
        frozen.note_as_built(module)
        if is_restart:
            noted: Tree = copy.deepcopy(turn.resumed_from["checkpoint"])
            return noted | {"state_dict": module.state_dict()}
        checkpoint: Tree = load(path, *arguments, **options)
        turn.resumed_from = {"path": str(path), "checkpoint": _without_tensors(checkpoint)}
        return checkpoint

    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced(strategy, "load_checkpoint", load_and_note))
        if is_restart:
            stack.enter_context(internals.resuming_from(trainer, turn.resumed_from.get("path")))
        yield
