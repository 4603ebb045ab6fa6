"""Random number generators of torch, Python and NumPy: their states, and how to seed them."""

import array
import ast
import random
import sys
from collections.abc import Callable
from typing import Any

import torch

from lockstep.state import packing
from lockstep.tracking import reach
from lockstep.tracking.namespaces import Namespace

KINDS = ("torch.Generator", "numpy.Generator", "numpy.RandomState", "random.Random")
_MASK = 2**64 - 1


def derive(*parts: int) -> int:
    """SplitMix64 over the parts. torch's CPU generator reads only 32 bits, so all must be mixed."""
    value = 0
    for part in parts:
        value = (value + part + 0x9E3779B97F4A7C15) & _MASK
        value = ((value ^ value >> 30) * 0xBF58476D1CE4E5B9) & _MASK
        value = ((value ^ value >> 27) * 0x94D049BB133111EB) & _MASK
        value ^= value >> 31
    return value


def kind_of(value: Any) -> str | None:
    """One of `KINDS`. It does not import NumPy, which a script's image may lack."""
    kind = type(value)
    if kind is torch.Generator:
        return "torch.Generator"
    if kind is random.Random:
        return "random.Random"
    is_numpy = kind.__name__ in ("Generator", "RandomState") and kind.__module__[:6] == "numpy."
    return f"numpy.{kind.__name__}" if is_numpy else None


def is_generator(value: Any) -> bool:
    return kind_of(value) is not None


model_gpus: list[int] = []
"""Those that a script's models are on. DDP does not make its own the current device."""


def global_generators() -> dict[str, Any]:
    """Those that this process has so far, by the names of their libraries."""
    found = {"torch": torch.default_generator, "random": random._inst}
    if numpy_random := sys.modules.get("numpy.random"):
        found["numpy"] = numpy_random.mtrand._rand
    if torch.cuda.is_initialized() and torch.cuda.default_generators:
        for number, index in enumerate(dict.fromkeys([*model_gpus, torch.cuda.current_device()])):
            found[f"cuda {number}" if number else "cuda"] = torch.cuda.default_generators[index]
    return found


def make(kind: str) -> Any:
    if kind.startswith("numpy."):
        numpy_random = sys.modules["numpy"].random
        is_legacy = kind == "numpy.RandomState"
        return numpy_random.RandomState(0) if is_legacy else numpy_random.default_rng(0)
    return torch.Generator() if kind == "torch.Generator" else random.Random(0)


def state_of(generator: Any) -> Any:
    """As plain data that `==` compares, and that loads with `weights_only=True`."""
    if isinstance(generator, torch.Generator):
        return packing.raw_bytes(generator.get_state())
    if isinstance(generator, random.Random):
        return generator.getstate()
    is_legacy = kind_of(generator) == "numpy.RandomState"
    state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    return _map_arrays(state, lambda one: (one.dtype.char, one.tobytes()))


def set_state(generator: Any, state: Any) -> None:
    """Checkpoints of formats 1 and 2 have torch's as a tensor, and NumPy's as its `repr`."""
    if isinstance(generator, torch.Generator):
        is_tensor = isinstance(state, torch.Tensor)
        generator.set_state(state.cpu() if is_tensor else packing.tensor_of(state))
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        state = ast.literal_eval(state) if isinstance(state, str) else state
        state = _map_arrays(state, lambda one: list(array.array(*one)))
        if kind_of(generator) == "numpy.RandomState":
            generator.set_state(state)
        else:
            generator.bit_generator.state = state


def _map_arrays(state: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(state, dict):
        return {key: _map_arrays(value, convert) for key, value in state.items()}
    return state if isinstance(state, int | float | str | list) else convert(state)


def reseed(generator: Any, seed: int) -> None:
    kind = kind_of(generator)
    if kind == "torch.Generator":
        generator.manual_seed(seed)
    elif kind == "random.Random":
        generator.seed(seed)
    elif kind == "numpy.Generator":
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif kind == "numpy.RandomState":
        generator.seed(seed % 2**32)


class Generators:
    """Those that a walk found, but for the global ones.

    It follows a variable to which a new generator is assigned.
    """

    def __init__(self, found: reach.Reach) -> None:
        held = [
            (namespace, key, value)
            for namespace in found.namespaces
            for key, value in namespace.read().items()
            if is_generator(value)
        ]
        of_process = set(map(id, global_generators().values()))
        taken = of_process | {id(value) for *_, value in held}
        self._getters = [_getter(n, key) for n, key, value in held if id(value) not in of_process]
        self._others = [v for v in found.objects.values() if is_generator(v) and id(v) not in taken]

    def __bool__(self) -> bool:
        return bool(self._getters or self._others)

    def seed(self, *parts: int) -> None:
        for index, generator in enumerate([*(get() for get in self._getters), *self._others]):
            reseed(generator, derive(*parts, index))


def _getter(namespace: Namespace, key: Any) -> Callable[[], Any]:
    return lambda: namespace.read().get(key)
