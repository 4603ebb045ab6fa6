"""Frozen weights, which need not be saved again or sent to a process that has built the same.

Only checksums decide what is left out. So a frozen parameter that does change, such as a moving
average, is saved and sent like any other.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from lockstep.protocol.checkpoint_files import FROZEN
from lockstep.state import fingerprint, packing

Tree = dict[str, Any]
Checksums = dict[str, int]

LEFT_OUT = "leftOut"
"""The key of a state under which it lists the checksums of the tensors that it lacks."""
_MIN_BYTES = 64 * 1024

_as_built = WeakTensorKeyDictionary()


def checksum(tensor: Tensor) -> int:
    return fingerprint.of_value(
        (fingerprint.of_tensors([tensor]), tuple(tensor.shape), tensor.dtype)
    )


def _frozen_in(module: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    for name, one in module.named_parameters(remove_duplicate=False):
        if one.requires_grad or nn.parameter.is_lazy(one) or one.is_meta:
            continue
        if packing.is_dense(one) and not packing.is_dtensor(one) and one.nbytes >= _MIN_BYTES:
            yield name, one


def note_as_built(module: nn.Module) -> None:
    """Call it before a broadcast or a checkpoint replaces weights that this process has built."""
    for _, parameter in _frozen_in(module):
        if parameter not in _as_built:
            _as_built[parameter] = checksum(parameter)


def path_of(name: str, total: int) -> str:
    """In the run's folder. The file is a `torch.save` of the tensor with that checksum."""
    return f"{FROZEN}/{hashlib.sha256(name.encode()).hexdigest()[:16]}-{total:08x}.pt"


class Frozen:
    """The large parameters that were built without `requires_grad`. As an item of the state, it
    holds their checksums at the start of the run."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        first_names: dict[nn.Parameter, str] = {}
        self._first_name: dict[str, str] = {}
        for path, module in modules.items():
            for name, one in _frozen_in(module):
                full = f"{path}/{name}"
                self._first_name[full] = first_names.setdefault(one, full)
        self._parameters = {name: parameter for parameter, name in first_names.items()}
        self.at_start = self.current()
        self.as_built: Checksums = {
            name: _as_built.get(parameter, self.at_start[name])
            for name, parameter in self._parameters.items()
        }
        self.untouched: set[int] = set()
        """The ids of the parameters that a loaded state had left out, as no step changes them."""
        self.rebuildable: Checksums = {}
        """Those of `as_built` that another process is known to have built alike."""

    def __bool__(self) -> bool:
        return bool(self._parameters)

    def current(self) -> Checksums:
        return {name: checksum(parameter) for name, parameter in self._parameters.items()}

    def in_state(self, tree: Tree) -> dict[str, Tensor]:
        tensors = packing.tensors_of(tree) if self else {}
        return {name: tensors[name] for name in self._parameters if name in tensors}

    def unchanged(
        self, tree: Tree, since: Checksums, move: Callable[[Tensor], Tensor] = lambda t: t
    ) -> Checksums:
        tensors = self.in_state(tree).items()
        return {n: since[n] for n, t in tensors if n in since and checksum(move(t)) == since[n]}

    def leave_out(self, tree: Tree, known: Checksums) -> Tree:
        if not known:
            return tree
        listed: Tree = {}

        def visit(name: str, tensor: Tensor) -> Tensor:
            if (first := self._first_name.get(name)) not in known:
                return tensor
            listed[name] = first, known[first]
            return torch.empty(0, device="cpu")

        return dict(packing.map_tensors(tree, visit)) | {LEFT_OUT: listed}

    def put_back(self, tree: Tree, fetch: Callable[[str, int], Tensor]) -> Tree:
        """From this process's parameters if they are the same, or else from `fetch`."""
        if not (listed := tree.pop(LEFT_OUT, None)):
            return tree
        own = self.current()
        self.untouched = {id(self._parameters.get(first)) for first, _ in listed.values()}
        found = {
            first: self._parameters[first].detach()
            if own.get(first) == total
            else fetch(first, total)
            for first, total in set(listed.values())
        }
        return dict(
            packing.map_tensors(tree, lambda n, t: found[listed[n][0]] if n in listed else t)
        )

    def state_dict(self) -> Tree:
        return self.at_start

    def load_state_dict(self, saved: Tree) -> None:
        self.at_start = saved or self.current()
