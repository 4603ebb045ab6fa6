"""A recipe's own random number generators. They are seeded wherever the global ones are."""

import ast
import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from lockstep.recipe import Recipe
from lockstep.training import seeds
from lockstep.training.tracking import reach
from lockstep.training.tracking.namespaces import Namespace

KINDS: dict[str, Any] = {
    "torch.Generator": torch.Generator,
    "numpy.Generator": np.random.Generator,
    "numpy.RandomState": np.random.RandomState,
    "random.Random": random.Random,
}
_GLOBAL = {*map(id, (torch.default_generator, random._inst, np.random.mtrand._rand))}


def is_generator(value: Any) -> bool:
    return type(value) in KINDS.values()


def make(kind: str) -> Any:
    return np.random.default_rng() if KINDS[kind] is np.random.Generator else KINDS[kind]()


def state_of(generator: Any) -> Any:
    """As something that loads with `weights_only=True`."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    return repr(_with_lists(_numpy_state(generator)))


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(state.cpu())
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        _set_numpy_state(generator, ast.literal_eval(state))


def _numpy_state(generator: Any) -> Any:
    is_legacy = isinstance(generator, np.random.RandomState)
    return generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state


def _set_numpy_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def _with_lists(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _with_lists(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def _reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, np.random.RandomState):
        generator.seed(seed % 2**32)


class Generators:
    """Those that a walk found. It follows a variable to which a new generator is assigned."""

    def __init__(self, found: reach.Reach) -> None:
        held = [
            (namespace, key, value)
            for namespace in found.namespaces
            for key, value in namespace.read().items()
            if is_generator(value)
        ]
        taken = _GLOBAL | {id(value) for *_, value in held}
        self._getters = [_getter(n, key) for n, key, value in held if id(value) not in _GLOBAL]
        self._others = [v for v in found.objects.values() if is_generator(v) and id(v) not in taken]

    def __bool__(self) -> bool:
        return bool(self._getters or self._others)

    def seed(self, *parts: int) -> None:
        for index, generator in enumerate([*(get() for get in self._getters), *self._others]):
            _reseed(generator, seeds.derive(*parts, index))


def _getter(namespace: Namespace, key: Any) -> Callable[[], Any]:
    return lambda: namespace.read().get(key)


class RecipeGenerators:
    """Those of the data sets and of the forward passes. One that only `on_step` uses is saved."""

    def __init__(
        self,
        recipe: Recipe,
        optimizer: torch.optim.Optimizer,
        modules: Mapping[str, torch.nn.Module],
        is_own: reach.Predicate,
    ) -> None:
        data = {"train": recipe.train_data, "test": recipe.validation_data, "": recipe.collate}
        self.of_data = Generators(reach.walk_data(data, is_own))
        roots = reach.settings_of(reach.submodules(modules))
        roots |= {f"optimizer.{k}": v for k, v in vars(optimizer).items() if is_generator(v)}
        self.of_passes = Generators(reach.walk_own({"loss": recipe.loss, **roots}, is_own))

    def align(self, seed: int, step: int) -> None:
        """Between steps they are alike on all ranks, since they may be part of the state."""
        self.of_data.seed(seed, seeds.ITEM, step)
        self.of_passes.seed(seed, seeds.UPDATE, step)
