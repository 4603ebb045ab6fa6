"""A DeepSpeed engine, at any stage of ZeRO.

Its own `state_dict` methods use collectives, and round the weights through their masters. So this
keeps each tensor that a rank holds as it is.
"""

import collections
import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.errors import BadInput
from lockstep.script.items import Item, LocalShards, Model, Optimizer, Tree, copied
from lockstep.state import packing
from lockstep.tracking import reach, values

_WRAPPERS = (
    "DeepSpeedZeroOptimizer",
    "DeepSpeedZeroOptimizer_Stage3",
    "BF16_Optimizer",
    "FP16_Optimizer",
    "FP16_UnfusedOptimizer",
)
_OF_ENGINE = "global_steps", "global_samples", "micro_steps", "skipped_steps", "_step_applied"
_OF_WRAPPER = "overflow", "_global_grad_norm"
_SCALERS = "loss_scaler", "loss_scale_config"
# Below this, a power of a beta is lost when it is taken from 1 in float32.
_NEGLIGIBLE = 2**-26


def _is_engine(thing: Any) -> bool:
    return reach.is_a(thing, "DeepSpeedEngine")


def _trains(engine: Any) -> bool:
    return isinstance(getattr(engine, "basic_optimizer", None), torch.optim.Optimizer) and (
        type(engine.basic_optimizer).__name__ != "DummyOptim"
    )


def adapt(target: Any, given: Sequence[Any]) -> list[Item] | None:
    if _is_engine(target):
        model = _model_of(target)
        return [model, *([_EngineOptimizer(target, model)] if _trains(target) else [])]
    for engine in filter(_is_engine, given):
        if any(target is one for one in (engine.module, engine.optimizer, engine.basic_optimizer)):
            return []
    weights = target.parameters() if isinstance(target, nn.Module) else ()
    is_partitioned = any(hasattr(one, "ds_id") or hasattr(one, "_hp_mapping") for one in weights)
    if is_partitioned or type(target).__name__ in _WRAPPERS:
        raise BadInput(
            f"lockstep.resume was given a {type(target).__name__} that DeepSpeed has partitioned:"
            " pass the engine that deepspeed.initialize returns"
        )
    return None


def _refuse_unknown(engine: Any) -> None:
    wrapper = engine.optimizer
    is_known = not _trains(engine) or wrapper is engine.basic_optimizer
    obstacles = {
        type(wrapper).__name__: not (is_known or type(wrapper).__name__ in _WRAPPERS),
        "offloading to NVMe": any(
            getattr(one, "nvme_swapper", None) for one in engine.module.parameters()
        )
        or getattr(wrapper, "swap_optimizer", False),
        "an offload ratio below 1": getattr(wrapper, "partial_offload", 1) < 1
        and getattr(wrapper, "offload_optimizer", False),
        "ZenFlow": getattr(engine, "zenflow", False),
    }
    if found := next((name for name, is_there in obstacles.items() if is_there), None):
        raise BadInput(f"Lockstep cannot keep DeepSpeed's state with {found}: turn that off")


def _model_of(engine: Any) -> Model:
    _refuse_unknown(engine)
    if not engine.zero_optimization_partition_weights():
        model = Model(engine.module)
    else:
        named = engine.module.named_parameters()
        partitions = {name: getattr(one, "ds_tensor", one) for name, one in named}
        model = LocalShards(engine.module, partitions, lambda: _gather_again(engine))
    model.is_kept_alike = not (model.is_opaque or engine.has_moe_layers or engine.mpu)
    return model


def _gather_again(engine: Any) -> None:
    """ZeRO-3 keeps small weights whole from one step to the next."""
    engine.optimizer.empty_partition_cache()
    getattr(engine.optimizer, "checkpoint_event_epilogue", bool)()


def _memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _numbers(holder: Any, names: Sequence[str] | None = None) -> Tree:
    held = vars(holder).items() if holder is not None else ()
    chosen = {name: value for name, value in held if names is None or name in names}
    return {n: v for n, v in chosen.items() if isinstance(v, Tensor | int | float | None)}


class _EngineOptimizer(Optimizer):
    """The master weights and their moments, with the engine's counters, scaler and scheduler."""

    is_opaque = True
    announces_steps = True

    def __init__(self, engine: Any, model: Model) -> None:
        super().__init__(engine.basic_optimizer)
        self._engine = engine
        self._model = model
        self._first_update = self._updates()
        """After which DeepSpeed's Adam for CPUs began to count in the run's first process."""

    @property
    def parameters(self) -> list[Tensor]:
        trained = zip(self._model.parameters, self._model.weights.values(), strict=True)
        return [weight for parameter, weight in trained if parameter.requires_grad]

    @property
    def own_weights(self) -> list[Tensor]:
        """ZeRO-3 lends each to the optimizer only for its update."""
        lent = getattr(self._engine.optimizer, "fp32_partitioned_groups_flat", None)
        return list(lent or super().parameters)

    def announce_steps(self, before_step: Callable[[Any], None], wait: Callable[[], None]) -> None:
        def before(holder: Any, name: str, action: Callable[[], None]) -> None:
            method = getattr(holder, name)

            @functools.wraps(method)
            def call(*arguments: Any, **options: Any) -> Any:
                action()
                return method(*arguments, **options)

            vars(holder)[name] = call

        def keep_committed() -> None:
            wait()
            self.back_up()

        before(self._engine.optimizer, "step", lambda: before_step(self.target))
        before(self._engine, "load_checkpoint", keep_committed)

    def _holders(self) -> dict[str, tuple[Any, Sequence[str] | None]]:
        wrapper = self._engine.optimizer
        scalers = {name: (getattr(wrapper, name, None), None) for name in _SCALERS}
        return {"engine": (self._engine, _OF_ENGINE), "wrapper": (wrapper, _OF_WRAPPER), **scalers}

    def _stateful(self) -> dict[str, Any]:
        engine = self._engine
        found = {
            "scheduler": engine.lr_scheduler,
            "autocast": getattr(engine.optimizer, "torch_autocast_gradscaler", None)
            or getattr(engine, "torch_autocast_z0_gradscaler", None),
        }
        return {name: one for name, one in found.items() if one is not None}

    def remember(self) -> None:
        super().remember()
        numbers = {name: _numbers(*held) for name, held in self._holders().items()}
        objects = {name: Item.state_of(one) for name, one in self._stateful().items()}
        self._small = copied(numbers) | objects

    def back_up(self) -> None:
        self._backup = self._backup or packing.map_tensors(self.state_dict(), packing.cpu_copy)

    def state_dict(self) -> Tree:
        if self._backup:
            return self._backup
        tree = self.replicated()
        return tree | {
            "onDevice": [name for name, one in packing.tensors_of(tree).items() if not one.is_cpu],
            "param_groups": self._remembered,
            "small": self._small,
            "firstUpdate": self._first_update,
        }

    def replicated(self) -> Tree:
        """In float32, a master may be the very memory of the model's weights."""
        masters, in_model = self.own_weights, set(map(_memory_of, self._model.weights.values()))
        return {
            "masters": [None if _memory_of(one) in in_model else one for one in masters],
            "moments": [dict(self.target.state.get(one, {})) for one in masters],
        }

    def load_state_dict(self, saved: Any) -> None:
        on_device, device = set(saved["onDevice"]), self._engine.device
        moments = packing.map_tensors(
            saved["moments"], lambda n, t: t.to(device) if n in on_device else t, "moments"
        )
        lists = self.own_weights, self.replicated()["masters"], saved["masters"], moments
        for master, own, weights, state in zip(*lists, strict=True):
            if weights is not None and master.shape == weights.shape:
                master.detach().copy_(weights)
            elif weights is not None or own is not None:
                raise ValueError("DeepSpeed has partitioned the weights otherwise")
            present = self.target.state[master]
            present.update({k: values.overwrite(present.get(k), v) for k, v in state.items()})
        for group, settings in zip(self.target.param_groups, saved["param_groups"], strict=True):
            group.update(settings)
        for name, (holder, _) in self._holders().items():
            if holder is not None:
                vars(holder).update(saved["small"][name])
        for name, one in self._stateful().items():
            one.load_state_dict(saved["small"][name])
        self.target._opt_called = True
        self._first_update = saved["firstUpdate"]
        self._count_updates_again()

    def _updates(self) -> int:
        states = (self.target.state.get(one, {}) for one in self.own_weights)
        return max((int(state.get("step", 0)) for state in states), default=0)

    def _count_updates_again(self) -> None:
        """DeepSpeed's Adam for CPUs keeps the powers of its betas in C++, as running products. A
        new process would raise the betas to those powers instead, which rounds otherwise."""
        adam, updates = self.target, self._updates()
        on_host = all(one.is_cpu for one in self.own_weights)
        if not (on_host and type(adam).__name__ in ("DeepSpeedCPUAdam", "FusedAdam")):
            return
        if max(max(group["betas"]) for group in adam.param_groups) ** updates < _NEGLIGIBLE:
            return
        dummy = types.SimpleNamespace()
        groups = [
            group | {"params": [torch.zeros(1, device="cpu")], "step": 0}
            for group in adam.param_groups
        ]
        vars(dummy).update(vars(adam), param_groups=groups, state=collections.defaultdict(dict))
        for group in groups:
            group["params"][0].grad = torch.zeros(1, device="cpu")
        step = inspect.unwrap(type(adam).step)  # without the optimizers' hooks
        for update in range(self._first_update, updates):
            if not dummy.state:
                step(dummy)
            for state in dummy.state.values():
                state["step"] = update
            step(dummy)
