"""Which parameters are trained, and in which optimizer groups. A recipe may change both."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from lockstep.errors import BadInput
from lockstep.optim.optimizers import add_parameter
from lockstep_api.train import Train


class Trainable:
    """An item of the state. It is empty for as long as all is as it was built."""

    def __init__(
        self, modules: Mapping[str, nn.Module], optimizer: torch.optim.Optimizer, train: Train
    ) -> None:
        self._optimizer, self._train = optimizer, train
        self._names: dict[nn.Parameter, str] = {}
        for path, module in modules.items():
            for name, parameter in module.named_parameters(prefix=path):
                self._names.setdefault(parameter, name)
        self._of_model = list(modules["model"].parameters())
        self.reduced = [parameter for parameter in self._of_model if parameter.requires_grad]
        """The model's parameters that have ever needed gradients. Freezing keeps the buckets."""
        self._flags = self._read_flags()
        self._built = self._describe()

    @property
    def by_name(self) -> dict[str, nn.Parameter]:
        return {name: parameter for parameter, name in self._names.items()}

    def _read_flags(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._names]

    def _unfrozen(self) -> list[nn.Parameter]:
        if self._read_flags() == self._flags:
            return []
        known = set(self.reduced)
        return [p for p in self._of_model if p.requires_grad and p not in known]

    def remember(self) -> None:
        self._flags = self._read_flags()

    def roll_back(self) -> None:
        for parameter, flag in zip(self._names, self._flags, strict=True):
            if parameter.requires_grad != flag:
                parameter.requires_grad_(flag)

    def check_passes(self) -> None:
        if unfrozen := self._unfrozen():
            raise BadInput(
                f"a forward pass unfroze {self._names[unfrozen[0]]}, whose gradient the other ranks"
                " do not expect: unfreeze it in Recipe.on_step"
            )

    @contextlib.contextmanager
    def following(self, hook: str) -> Iterator[None]:
        before, sizes = self._forms(), self._group_sizes()
        yield
        if (after := self._forms()) != before:
            index = next(i for i, form in enumerate(after) if form != before[i])
            name = [*self._names.values(), "the optimizer"][index]
            raise BadInput(
                f"{hook} changed the shape, type or hooks of {name}, which a replaced"
                " process would not know: do that in the recipe's function"
            )
        if unfrozen := self._unfrozen():
            self._add(unfrozen, hook)
        if self._group_sizes() != sizes:
            held = (p for group in self._optimizer.param_groups for p in group["params"])
            if not set(held) <= set(self._of_model):
                raise BadInput(f"{hook} gave the optimizer a parameter that is not in the model")

    def _forms(self) -> list[object]:
        optimizer = self._optimizer
        hooks = [
            len(getattr(optimizer, f"_optimizer_step_{when}_hooks", ())) for when in ("pre", "post")
        ]
        return [*((p.shape, p.dtype, len(p._backward_hooks or ())) for p in self._names), hooks]

    def _group_sizes(self) -> list[int]:
        return [len(group["params"]) for group in self._optimizer.param_groups]

    def _add(self, unfrozen: list[nn.Parameter], hook: str) -> None:
        if self._train.strategy.name == "bmuf":
            raise BadInput(
                f"{hook} unfroze {self._names[unfrozen[0]]}, which bmuf cannot merge:"
                " keep it trainable from the start, with a learning rate of 0 until its time"
            )
        wanted = {*self.reduced, *unfrozen}
        self.reduced[:] = [parameter for parameter in self._of_model if parameter in wanted]
        self._fill_built_in_optimizer()

    def _fill_built_in_optimizer(self) -> None:
        held = {p for group in self._optimizer.param_groups for p in group["params"]}
        for parameter in self.reduced if self._train.optimizer else ():
            if parameter not in held:
                add_parameter(self._optimizer, self._names[parameter], parameter)

    def _describe(self) -> dict[str, Any]:
        names, groups = self._names, self._optimizer.param_groups
        return {
            "frozen": [n for n, flag in zip(names.values(), self._flags, strict=True) if not flag],
            "reduced": [names[parameter] for parameter in self.reduced],
            "groups": [[names[parameter] for parameter in group["params"]] for group in groups],
        }

    def state_dict(self) -> dict[str, Any]:
        return {} if (now := self._describe()) == self._built else now

    def load(self, saved: dict[str, Any], *, with_groups: bool) -> None:
        """The groups of another kind of optimizer are of no use."""
        saved, by_name, optimizer = saved or self._built, self.by_name, self._optimizer
        groups = saved["groups"] if with_groups else self._built["groups"]
        if unknown := {*saved["reduced"], *(n for names in groups for n in names)} - by_name.keys():
            raise BadInput(
                f"the checkpoint trains {min(unknown)}, which the model lacks:"
                " restore the recipe's code, or use a new folder"
            )
        frozen = set(saved["frozen"])
        self._flags = [name not in frozen for name in by_name]
        self.roll_back()
        self.reduced[:] = [by_name[name] for name in saved["reduced"]]
        del optimizer.param_groups[len(groups) :]
        optimizer.param_groups += [
            dict(optimizer.defaults) for _ in groups[len(optimizer.param_groups) :]
        ]
        for group, names in zip(optimizer.param_groups, groups, strict=True):
            group["params"] = [by_name[name] for name in names]
        self._fill_built_in_optimizer()
