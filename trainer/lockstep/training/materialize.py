"""Gives values to a model that was built on the meta device, the same under any strategy."""

import zlib
from collections.abc import Callable

import torch
from torch import Tensor, nn

from lockstep.errors import BadInput
from lockstep.recipe import Recipe
from lockstep.state import fingerprint, packing


def modules_of(recipe: Recipe) -> list[nn.Module]:
    things = recipe.model, recipe.evaluation_model, *recipe.state.values()
    return list(dict.fromkeys(thing for thing in things if isinstance(thing, nn.Module)))


class Materializer:
    """Initialises one module at a time, with a seed that depends on the module's name alone."""

    def __init__(self, model: nn.Module, seed: int, device: torch.device) -> None:
        self._model, self._seed, self._device = model, seed, device
        self._unfilled = {id(t) for t in (*model.parameters(), *model.buffers()) if t.is_meta}
        self.keeps_values = True
        """False if the weights are about to be overwritten, so that only buffers need values."""

    def fill_all(self, after_each: Callable[[nn.Module], None] = lambda _: None) -> None:
        """Children first. `after_each` may shard a module before the next takes any memory."""
        self._visit(self._model, "", None, after_each, set())

    def _visit(
        self,
        module: nn.Module,
        name: str,
        initialise: Callable[[nn.Module], object] | None,
        after_each: Callable[[nn.Module], None],
        seen: set[nn.Module],
    ) -> None:
        seen.add(module)
        initialise = getattr(module, "_init_weights", initialise)  # as Hugging Face names it
        children = module.named_children()
        had_meta = bool(self._unfilled) and any(
            id(p) in self._unfilled for p in module.parameters()
        )
        for child_name, child in children:
            if child not in seen:
                self._visit(child, f"{name}.{child_name}".lstrip("."), initialise, after_each, seen)
        own = dict(module.named_parameters(recurse=False)) | dict(
            module.named_buffers(recurse=False)
        )
        fresh = {key: tensor for key, tensor in own.items() if id(tensor) in self._unfilled}
        needs_values = self.keeps_values or any(key in module._buffers for key in fresh)
        for tensor in fresh.values():
            self._allocate(tensor, needs_values=needs_values)
        # A Hugging Face model may also scale the weights of a module's children.
        if needs_values and (fresh or (had_meta and initialise and not own)):
            self._initialise(module, name, initialise, fresh)
        after_each(module)

    def _allocate(self, tensor: Tensor, *, needs_values: bool) -> None:
        """In place, so that tied weights stay tied."""
        self._unfilled.discard(id(tensor))
        real = torch.empty(tensor.shape, dtype=tensor.dtype, device=self._device)
        if needs_values:
            real.fill_(torch.nan if real.is_floating_point() else 0)
        if isinstance(tensor, nn.Parameter):
            real = nn.Parameter(real, tensor.requires_grad)
        torch.utils.swap_tensors(tensor, real)

    def _initialise(
        self,
        module: nn.Module,
        name: str,
        initialise: Callable[[nn.Module], object] | None,
        fresh: dict[str, Tensor],
    ) -> None:
        torch.manual_seed(zlib.crc32(f"{self._seed} {name}".encode()))
        reset = getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None))
        shards = [weight for weight in module.parameters() if packing.is_dtensor(weight)]
        before = fingerprint.of_tensors(shards)
        with torch.no_grad():
            if reset and fresh:
                reset()
            if initialise:
                initialise(module)
        if fingerprint.of_tensors(shards) != before:
            raise BadInput(
                f"{type(module).__name__} initialises the weights of its blocks, which are sharded"
                " by then: let each module set only its own, or name that class in"
                " spec.train.strategy.wrap in place of the blocks"
            )
        for key in fresh:
            if not (reset or initialise) or getattr(module, key).isnan().any():
                raise BadInput(
                    f"{f'{name}.{key}'.lstrip('.')} is on the meta device, and nothing gives it"
                    f" values: set it in a reset_parameters method of {type(module).__name__}, or"
                    " build that module outside torch.device('meta')"
                )
