"""Watches a script's imports: to patch a library once it has loaded, and learn what to preload."""

import importlib.abc
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from lockstep.recovery.preload import is_installed

Action = Callable[[Any], object]


class _Loader(importlib.abc.Loader):
    """Runs actions after the real loader, which then takes its place again."""

    def __init__(self, spec: ModuleSpec, actions: list[Action]) -> None:
        self._spec = spec
        self._loader = spec.loader
        self._actions = actions

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert self._loader
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        for action in self._actions:
            action(module)


class ImportWatcher(importlib.abc.MetaPathFinder):
    """A finder that leaves the finding to the others."""

    def __init__(self) -> None:
        self._actions: dict[str, list[Action]] = {}
        self.restart()

    def restart(self) -> None:
        self._environment = dict(os.environ)
        self._changes: dict[str, dict[str, str]] = {}
        self._names: list[str] = []

    def after(self, name: str, action: Action) -> None:
        if name in sys.modules:
            action(sys.modules[name])
        else:
            self._actions.setdefault(name, []).append(action)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        self._names.append(name)
        if "." not in name:
            now = os.environ.items()
            self._changes[name] = {k: v for k, v in now if self._environment.get(k) != v}
        if name not in self._actions:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec, self._actions[name])
        return spec

    def loaded(self) -> tuple[list[str], dict[str, dict[str, str]]]:
        """The installed modules in order, and the variables that were set before each package."""
        modules = ((name, sys.modules.get(name)) for name in dict.fromkeys(self._names[:]))
        # Without `getattr`, which would make a lazy module load.
        specs = (
            (n, object.__getattribute__(m, "__dict__").get("__spec__"))
            for n, m in modules
            if m is not None
        )
        names = [name for name, spec in specs if is_installed(spec)]
        return names, {name: self._changes[name] for name in names if self._changes.get(name)}


watcher = ImportWatcher()
