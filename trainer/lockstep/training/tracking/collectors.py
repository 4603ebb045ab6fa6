"""What `loss` may collect during an evaluation, for `score` to read."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from lockstep.notices import warn
from lockstep.recipe import Recipe
from lockstep.tracking import generators, namespaces, reach, stamps
from lockstep.tracking.variables import Variables


class Collectors:
    """Each rank has its own, and only rank 0's are read. So that rank must see all the data."""

    def __init__(
        self,
        recipe: Recipe,
        modules: Mapping[str, nn.Module],
        is_own: reach.Predicate,
        reader: str = "score",
    ) -> None:
        self.are_certain = False
        """Both hold an empty list or dict, or a torchmetrics object. Else only a change tells."""
        self._metrics: list[Any] = []
        self._namespaces: list[namespaces.Namespace] = []
        if function := getattr(recipe, reader):
            self._find(recipe, function, modules, is_own)
        has_hook = recipe.on_evaluate and reader == "score"
        self._for_hook = Collectors(recipe, {}, is_own, "on_evaluate") if has_hook else None

    def _find(
        self,
        recipe: Recipe,
        reader: object,
        modules: Mapping[str, nn.Module],
        is_own: reach.Predicate,
    ) -> None:
        of_loss = reach.walk_own({"loss": recipe.loss}, is_own)
        of_score = reach.walk_own({"score": reader}, is_own)
        ids = set(map(id, of_loss.objects.values()))
        shared = {path: v for path, v in of_score.objects.items() if id(v) in ids}
        roots = [v for v in (recipe.model, *shared.values()) if issubclass(type(v), nn.Module)]
        self._metrics = [m for root in roots for m in root.modules() if reach.is_metric(m)]
        identities = {one.identity for one in of_loss.namespaces}
        self._namespaces = [one for one in of_score.namespaces if one.identity in identities]
        self._namespaces.append(namespaces.of_dict("shared", shared))
        has_empty = any(issubclass(type(v), list | dict) and not v for v in shared.values())
        self.are_certain = bool(self._metrics) or has_empty
        for path, layer in reach.submodules(modules).items():
            if is_own(layer):
                self._namespaces.append(namespaces.of_dict(path, vars(layer)))
                self._namespaces.append(namespaces.of_dict(f"{path}._buffers", layer._buffers))

    @contextlib.contextmanager
    def watching(self, *, is_read: bool) -> Iterator[Callable[[], bool]]:
        """Around an evaluation. Gives a function that says whether anything was collected.

        That is undone if `score` does not get to read and reset it.
        """
        before, is_kept = Variables(reach.Reach(self._namespaces, {}), _is_other_state), False
        try:
            yield lambda: any(before.changes())
            is_kept = is_read
        finally:
            if not is_kept:
                before.restore({}, before.changes())
                for metric in self._metrics:
                    metric.reset()

    @contextlib.contextmanager
    def warning_of_on_evaluate(self, ranks: int) -> Iterator[None]:
        """Around the same. That hook runs on every rank, and would read one rank's share."""
        if not (
            ranks > 1 and self._for_hook and self._for_hook.are_certain and not self.are_certain
        ):
            yield
            return
        with self._for_hook.watching(is_read=True) as has_collected:
            yield
            if has_collected():
                warn(
                    "Recipe.loss collects results that on_evaluate can read, but each rank has only"
                    " its share of them: compute whole-set metrics in Recipe.score"
                )


def _is_other_state(value: Any) -> bool:
    return stamps.is_trained(value) or generators.is_generator(value)
