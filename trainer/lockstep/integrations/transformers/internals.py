"""All that Lockstep knows of transformers beyond its public names.

The Trainer has no hook with which to begin in the middle of an epoch, but for a checkpoint folder
on every rank. So this sets the variables of its loop that such a folder would set. They have had
the same names since 4.57, and `unknown_loop` notices if one is gone.
"""

import contextlib
import inspect
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import transformers

from lockstep.errors import BadInput
from lockstep.integrations.hooks import replaced
from lockstep.tracking import frames
from lockstep.tracking.namespaces import Namespace

_EPOCH = "epochs_trained"
_BATCHES = "steps_trained_in_current_epoch"
_CHECKPOINT = "resume_from_checkpoint"
_LOADER = "train_dataloader"
_OF_LAST_STEP = "grad_norm", "learning_rate"
_ARGUMENTS_OF_LOG = "model", "trial", "epoch", "ignore_keys_for_eval", "start_time"
_VARIABLES = _EPOCH, _BATCHES, _CHECKPOINT, _LOADER, "steps_in_epoch", *_ARGUMENTS_OF_LOG
_METHODS = (
    "_maybe_log_save_evaluate",
    "_load_rng_state",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
)
_UNTRACKED = "_eval_dataloaders", "get_resumed_dataloader", *_METHODS
_OF_JOB = "max_steps", "num_train_epochs", "is_world_process_zero", "is_local_process_zero"


def _module() -> Any:
    return sys.modules[transformers.Trainer.__module__]


def unknown_loop() -> str | None:
    """Says so if this version's Trainer lacks a name that this module uses."""
    base = transformers.Trainer
    loop = inspect.unwrap(getattr(base, "_inner_training_loop", unknown_loop)).__code__
    missing = [name for name in _VARIABLES if name not in (*loop.co_varnames, *loop.co_cellvars)]
    missing += [name for name in _METHODS if not hasattr(base, name)]
    missing += [name for name in ["skip_first_batches"] if not hasattr(_module(), name)]
    if not missing:
        return None
    return (
        f"the Trainer of transformers {transformers.__version__} has no {missing[0]}: install a"
        " newer Lockstep, or a transformers that its manual lists"
    )


def unknown_sharding(trainer: Any) -> str | None:
    """Says so if the Trainer shards in a way that has no adapter."""
    kind = trainer.accelerator.distributed_type.value
    if kind in ("XLA", "MEGATRON_LM"):
        return f"{kind} shards the model: use the Trainer's own checkpoints"
    return None


def is_tracked(attribute: str, _: Any) -> bool:
    return attribute not in _UNTRACKED


def _variables(*names: str) -> Namespace:
    """Of the running loop. In newer versions an epoch has a function of its own, with copies."""
    frame: Any = sys._getframe(1)
    while frame and _EPOCH not in (*frame.f_code.co_varnames, *frame.f_code.co_cellvars):
        frame = frame.f_back
    if frame is None:
        raise BadInput(
            "the Trainer's subclass has a training loop of its own: call lockstep.resume"
        )
    return frames.namespace_of(frame, names)


def _read(name: str) -> Any:
    return _variables(name).read().get(name)


def _write(name: str, value: Any) -> None:
    _variables().write(name, value)


def first_position() -> tuple[int, int]:
    """The epoch that the loop will begin with, and the batches of it that it will skip."""
    return _read(_EPOCH), _read(_BATCHES)


def begin_at(epoch: int, batches: int) -> None:
    """Before the first epoch. With batches to skip, the loop will call `skipping`'s function."""
    _write(_EPOCH, epoch)
    _write(_CHECKPOINT, "lockstep" if batches else None)
    count_as_skipped(batches)


def count_as_skipped(batches: int) -> None:
    _write(_BATCHES, batches)


def wrap_loader(wrap: Callable[[Any], Any]) -> None:
    """For the loop alone. Callbacks keep the loader itself."""
    _write(_LOADER, wrap(_read(_LOADER)))


def epoch() -> int:
    return int(_read("epoch"))


def batches_in_epoch() -> int:
    return int(_read("steps_in_epoch"))


@contextlib.contextmanager
def skipping(trainer: Any, skip: Callable[[Any, int], Any]) -> Iterator[None]:
    """Meanwhile the loop calls `skip` with its loader, in place of `skip_batches`."""
    target = trainer if hasattr(trainer, "get_resumed_dataloader") else _module()
    name = "get_resumed_dataloader" if target is trainer else "skip_first_batches"
    with replaced(target, name, skip):
        yield


def skip_batches(trainer: Any, loader: Any, batches: int) -> Any:
    """As the Trainer does after it has loaded a checkpoint."""
    skip = getattr(trainer, "get_resumed_dataloader", _module().skip_first_batches)
    return skip(loader, batches)


def keeping_generators(trainer: Any) -> contextlib.AbstractContextManager[None]:
    """Meanwhile the Trainer does not load their states from a checkpoint."""
    return replaced(trainer, "_load_rng_state", lambda *_, **__: None)


@contextlib.contextmanager
def loading_only(trainer: Any, load_settings: Callable[[], None]) -> Iterator[None]:
    """Meanwhile the Trainer calls that, and loads no weights and no moments from a checkpoint,
    until it has begun to train."""
    with contextlib.ExitStack() as until_start:

        def load_and_stop(*_: Any, **__: Any) -> None:
            load_settings()
            until_start.close()

        for target, name, stand_in in (
            (trainer, "_load_from_checkpoint", lambda *_, **__: None),
            (_module(), "deepspeed_load_checkpoint", lambda *_, **__: None),
            (trainer, "_load_optimizer_and_scheduler", load_and_stop),
        ):
            until_start.enter_context(replaced(target, name, stand_in))
        yield


def read_loss(trainer: Any) -> dict[str, Any]:
    """The sum since the last log line. Newer versions keep it in an attribute, which is tracked."""
    return {} if hasattr(trainer, "_tr_loss") else {"loss": [_read("tr_loss").item()]}


def write_loss(_: str, value: list[float]) -> None:
    _read("tr_loss").fill_(value[0])


def of_last_step() -> dict[str, Any]:
    """What its log line will have."""
    return _variables(*_OF_LAST_STEP).read()


def log_save_evaluate(trainer: Any, last_step: Mapping[str, Any]) -> None:
    """Whichever of them is due, as right after that step."""
    for name in _OF_LAST_STEP:
        _write(name, last_step.get(name))
    trainer._maybe_log_save_evaluate(
        trainer._tr_loss if hasattr(trainer, "_tr_loss") else _read("tr_loss"),
        last_step.get("grad_norm"),
        *map(_read, _ARGUMENTS_OF_LOG),
        learning_rate=last_step.get("learning_rate"),
    )


class TrainerState:
    """Its attributes are tracked like any others. Only checkpoints of format 2 have them here."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if not saved:
            return
        trainer, counters = self._trainer, saved["state"]
        of_job = {name: getattr(trainer.state, name) for name in _OF_JOB}
        history = json.loads(counters["log_history"])
        vars(trainer.state).update(counters, log_history=history, **of_job)
        vars(trainer.control).update(saved["due"])
        # It may have more steps now.
        trainer.control.should_training_stop &= counters["global_step"] < counters["max_steps"]
        vars(trainer).update(saved["lossCounters"])
        trainer._tr_loss.copy_(saved["loss"])
        kind = transformers.trainer_callback.ExportableState
        exportable = (one for one in trainer.callback_handler.callbacks if isinstance(one, kind))
        for callback, attributes in zip(exportable, saved["callbacks"], strict=False):
            vars(callback).update(attributes)
