"""Decides which of a script's objects belong to its training, and which to its process.

A restarted script makes the second kind again: groups, files, clocks, progress bars and trackers.
"""

import argparse
import functools
import re
import sys
import time
import types
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

from lockstep.tracking import generators, namespaces, reach
from lockstep.tracking.reach import Part

LIMITS = reach.Limits(depth=24, objects=50_000)
LONG = 256
"""A list with more items is taken for data or for a history."""
ACTIVATION_BYTES = 2**20
"""A larger tensor of autograd's is taken for a result of the last forward pass."""

_OF_PROCESS = re.compile(
    r"(lockstep|tqdm|rich|loguru|structlog|wandb|mlflow|tensorboardX?|comet_ml|neptune|clearml|aim"
    r"|trackio|swanlab|optuna|ray|matplotlib|hydra|omegaconf|psutil|pynvml|fsspec|boto3|botocore"
    r"|requests|httpx|urllib3|huggingface_hub|tokenizers|tiktoken|sentencepiece|deepspeed|vllm"
    r"|torch\.(distributed|cuda|profiler|autograd|_\w+|amp\.autocast_mode|utils\.(hooks|tensorboard))"
    r"|accelerate(?!\.(data_loader|optimizer|scheduler)\b)"
    r"|transformers\.(integrations|\S*(tokenization|processing)_\w+)"
    r"|(lightning\.\w+|pytorch_lightning|lightning_fabric)\.(accelerators|fabric|loggers|loops"
    r"|plugins|profilers|strategies|trainer|utilities"
    r"|callbacks\.(progress|timer|throughput_monitor|lr_monitor)))(\.|$)"
)
_CLASSES_OF_PROCESS = ("ProgressCallback", "TrainerMemoryTracker", "_BaseDataLoaderIter")
_HANDLES = ("_thread", "threading", "socket", "ssl", "queue", "multiprocessing", "concurrent")
_DATA_LIBRARIES = ("datasets", "pyarrow", "h5py", "lmdb", "PIL")
# Of these objects of a process, a few attributes do belong to training.
_SOME_ATTRIBUTES = {
    "Accelerator": ("step", "gradient_state", "scaler", "_schedulers"),
    "CallbackHandler": ("callbacks",),
    **dict.fromkeys(("DictConfig", "ListConfig"), ("_content",)),  # of OmegaConf
    **dict.fromkeys(("AnyNode", "BooleanNode", "FloatNode", "IntegerNode"), ("_val",)),
    "GradientState": ("sync_gradients",),
    "ExperimentWriter": ("metrics", "metrics_keys"),  # of Lightning's CSVLogger
    "DistributedDataParallel": ("require_forward_param_sync", "require_backward_grad_sync"),
    **dict.fromkeys(("DeepSpeedEngine", "FullyShardedDataParallel"), ("training",)),
}
_PLAIN = (dict, list, tuple, set, frozenset, types.SimpleNamespace, argparse.Namespace)
# With what a LightningModule notes of the hook that is running, and of its metrics' addresses.
_IN_EVERY_MODULE = {*vars(nn.Module()), "_current_fx_name", "_metric_attributes"} - {"training"}
# The last is what ZeroRedundancyOptimizer has gathered for the script to save.
_OF_OPTIMIZERS_PROCESS = ("step", "_opt_called", "_all_state_dicts")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_NAME_OF_CLOCK = re.compile(
    r"(?i)^_*(t\d?|t_\w+|tic|toc|start|started|end|last|now|began|begin|deadline)$"
    r"|time|clock|_(start|end|t|t0|at)$"
)
_NAME_OF_CREDENTIAL = re.compile(r"(?i)secret|password|api_?key|(access|auth|hub|hf)_token")
_NAME_OF_SETUP = re.compile(r"(?i)init|set_?up|started|open|created|ready|connected|first")
_DAY = 86400
_STARTED = time.monotonic()


def is_data(value: Any) -> bool:
    """What it holds is read again after a restart, and the batches are then checked."""
    return is_of_data_library(value) or issubclass(type(value), DataLoader | Dataset | Sampler)


def is_of_data_library(value: Any) -> bool:
    return reach.module_of(value).partition(".")[0] in _DATA_LIBRARIES


def is_clock(name: object, value: Any) -> bool:
    """Whether it is a reading of a clock, which says nothing on another machine or day."""
    if type(value) is not float or not _NAME_OF_CLOCK.search(str(name)):
        return False
    is_wall_time = abs(value - time.time()) < 30 * _DAY
    return is_wall_time or _STARTED <= value <= time.monotonic()


def is_note_of_setup(name: object, value: Any) -> bool:
    """Whether it may be a flag which says that this process has made a file or the like."""
    return type(value) is bool and bool(_NAME_OF_SETUP.search(str(name)))


def is_credential(name: object, value: Any) -> bool:
    """Such a string is kept out of checkpoints."""
    return type(value) is str and bool(_NAME_OF_CREDENTIAL.search(str(name)))


def _is_flattened(value: Any) -> bool:
    """Whether it is one of the older FSDP's flat parameters, or a view of one."""
    tensors = (value, value._base) if issubclass(type(value), Tensor) else ()
    return any(hasattr(one, "_local_shard") for one in tensors)


@functools.cache
def _is_class_of_process(kind: type) -> bool:
    if any(base.__name__ in _CLASSES_OF_PROCESS for base in kind.__mro__):
        return True
    if issubclass(kind, (*_PLAIN, Tensor, nn.Module, Dataset, Sampler)):
        return False
    if kind.__name__ in ("LRSchedulerConfig", "GradScaler"):
        return False
    module = str(kind.__module__)
    return module.partition(".")[0] in sys.stdlib_module_names or bool(_OF_PROCESS.match(module))


class Ownership:
    """The rules for one script."""

    def __init__(self, package: str) -> None:
        """`package` counts as the user's even if it is installed."""
        self.is_own_module: Callable[[str], bool] = reach.own_modules(package)

    def is_own(self, thing: Any) -> bool:
        return self.is_own_module(reach.module_of(thing))

    def is_of_process(self, thing: Any) -> bool:
        """For an object that is no container, tensor, generator or code."""
        kind: type = type(thing)
        if _is_class_of_process(kind):
            return True
        if self.is_own(thing) or not kind.__dictoffset__ or reach.is_stateful(thing):
            return False
        # A client of some service.
        held = () if is_data(thing) else vars(thing).values()
        return any(reach.module_of(one).partition(".")[0] in _HANDLES for one in held)

    def walk(self, roots: dict[str, Any], closed: Collection[object] = ()) -> reach.Reach:
        """It does not look into the objects whose ids, or whose dicts' ids, are `closed`."""

        def special(path: str, thing: Any) -> list[Part] | None:
            if id(thing) in closed:
                return []
            has_dict = type(thing).__dictoffset__ and not reach.is_code(thing)
            if has_dict and id(vars(thing)) in closed:
                return [(f"{path}.__class__", type(thing))]
            return self._special(path, thing)

        return reach.walk(roots, self._enters, LIMITS, special)

    def _enters(self, thing: Any) -> bool:
        if reach.is_code(thing):
            return self.is_own(thing)
        library = reach.module_of(thing).partition(".")[0]
        is_array = library in ("numpy", "pandas") or generators.is_generator(thing)
        return not (is_array or is_of_data_library(thing) or self.is_of_process(thing))

    def _special(self, path: str, thing: Any) -> list[Part] | None:
        kind = type(thing)
        if (names := _SOME_ATTRIBUTES.get(kind.__name__)) and not self.is_own(thing):
            some = namespaces.of_some(path, vars(thing), lambda key, _: key in names)
            is_wrapper = issubclass(kind, nn.Module)
            return [some, (f"{path}.module", thing.module)] if is_wrapper else [some]
        if issubclass(kind, nn.Module):
            return self._of_module(path, thing)
        if kind is types.ModuleType and self.is_own(thing) and "__file__" in vars(thing):
            return [namespaces.of_some(path, vars(thing), lambda key, _: key[:2] != "__")]
        if kind in (list, tuple) and len(thing) <= LONG:
            return [(f"{path}[{index}]", item) for index, item in enumerate(thing)]
        if kind is types.FunctionType and hasattr(thing, "__wrapped__") and not self.is_own(thing):
            return [(f"{path}.wrapped", thing.__wrapped__)]
        if issubclass(kind, torch.optim.Optimizer):
            return [namespaces.of_some(path, vars(thing), self._is_optimizers_setting)]
        return None

    def _is_optimizers_setting(self, key: str, value: Any) -> bool:
        return not (key.endswith("_hooks") or key in _OF_OPTIMIZERS_PROCESS)

    def _of_module(self, path: str, module: nn.Module) -> list[Part]:
        attributes = vars(module)

        def is_attribute(key: str, value: Any) -> bool:
            # A library's hooks are not restored, so neither is its note that they are there.
            is_note = type(value) is bool and "hook" in key and not self.is_own(module)
            is_weight = f"{key}_v" in module._parameters or f"{key}_orig" in module._parameters
            return not (key in _IN_EVERY_MODULE or is_note or is_weight or _is_flattened(value))

        def is_own_hook(_: int, hook: Any) -> bool:
            return self.is_own(hook)

        parts: list[Part] = [namespaces.of_some(path, attributes, is_attribute)]
        for name in ("_modules", "_buffers"):
            if isinstance(attributes.get(name), dict) and attributes[name]:
                parts.append(namespaces.of_dict(f"{path}.{name}", attributes[name]))
        for name in _HOOKS:
            if isinstance(hooks := attributes.get(name), dict):
                parts.append(namespaces.of_some(f"{path}.{name}", hooks, is_own_hook))
        for name, one in module._parameters.items():
            parts.append((f"{path}.{name}", getattr(one, "ds_tensor", one)))  # ZeRO-3's partition
        return [*parts, (f"{path}.__class__", type(module))]
