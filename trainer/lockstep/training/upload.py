"""Moves a batch to the GPU. Its containers keep their types."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor


def pin(data: Any) -> Any:
    return _map(data, "pin_memory", lambda leaf: leaf.pin_memory() if _on_host(leaf) else leaf)


def _on_host(leaf: Any) -> bool:
    return not isinstance(leaf, Tensor) or (leaf.is_cpu and leaf.layout == torch.strided)


class Uploader:
    """Copies on a stream of its own, so that the next batch arrives while the GPU computes."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def __call__(self, data: Any) -> Any:
        moved = _map(data, "to", self._move)
        torch.cuda.current_stream().wait_stream(self._stream)
        return moved

    def _move(self, leaf: Any) -> Any:
        if not (isinstance(leaf, Tensor) and _on_host(leaf)):
            return leaf.to(self._device)
        with torch.cuda.stream(self._stream):
            moved = leaf.pin_memory().to(self._device, non_blocking=True)
        moved.record_stream(torch.cuda.current_stream())
        return moved


def _map(data: Any, method: str, change: Callable[[Any], Any]) -> Any:
    """Changes each object that has `method`, as tensors do, and copies the containers."""
    done: dict[int, tuple[Any, Any]] = {}

    def visit(item: Any) -> Any:
        if id(item) not in done:
            is_leaf = hasattr(type(item), method)
            done[id(item)] = item, change(item) if is_leaf else _rebuilt(item, visit)
        return done[id(item)][1]

    return visit(data)


def _rebuilt(data: Any, visit: Callable[[Any], Any]) -> Any:
    if isinstance(data, list | tuple):
        items = [visit(item) for item in data]
        return type(data)(*items) if hasattr(data, "_fields") else type(data)(items)
    is_dataclass = dataclasses.is_dataclass(type(data))
    if not (is_dataclass or isinstance(data, MutableMapping | SimpleNamespace)):
        return {k: visit(v) for k, v in data.items()} if isinstance(data, Mapping) else data
    # Not through the constructor, whose arguments are unknown, and which may compute fields anew.
    clone = copy.copy(data)
    names = [field.name for field in dataclasses.fields(data)] if is_dataclass else []
    for name in {*names, *getattr(data, "__dict__", ())}:
        if hasattr(data, name):
            object.__setattr__(clone, name, visit(getattr(data, name)))
    if isinstance(data, MutableMapping):
        for key, value in data.items():
            clone[key] = visit(value)
    return clone
