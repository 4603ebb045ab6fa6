"""Finds a recipe's function by name and calls it with `spec.train.params`."""

import difflib
import importlib
import inspect
from collections.abc import Callable
from typing import Any

from lockstep.errors import BadInput
from lockstep.recipe import Recipe

BUILT_IN = {
    name: f"lockstep.recipes.{name}:build"
    for name in ("classifier", "embedding", "relation", "binary", "language_model")
}


def _find(name: str) -> Callable[..., object]:
    module_name, _, function_name = BUILT_IN.get(name, name).partition(":")
    if not function_name:
        raise BadInput(
            f"spec.train.recipe: {name} is not built in; use {', '.join(BUILT_IN)},"
            " or module:function for your own"
        )
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        file = f"{module_name.replace('.', '/')}.py"
        cure = f"put {file} in spec.files, name its folder with --files, or install it in the image"
        if module_name.endswith(".py"):
            cure = "leave out the .py"
        raise BadInput(f"spec.train.recipe: there is no module {module_name}; {cure}") from None
    function: Callable[..., object] | None = getattr(module, function_name, None)
    if not callable(function):
        raise BadInput(f"spec.train.recipe: {module.__file__} has no function {function_name}")
    return function


def _check_arguments(function: Callable[..., object], params: dict[str, Any], name: str) -> None:
    signature = inspect.signature(function)
    accepted = list(signature.parameters)
    if all(p.kind != p.VAR_KEYWORD for p in signature.parameters.values()):
        for key in sorted(params.keys() - set(accepted)):
            close = difflib.get_close_matches(key, accepted, n=1)
            cure = (
                f"did you mean {close[0]}?"
                if close
                else f"it takes {', '.join(accepted) or 'none'}"
            )
            raise BadInput(f"spec.train.params.{key}: {name} has no such argument; {cure}")
    try:
        signature.bind(**params)
    except TypeError as error:
        raise BadInput(f"spec.train.params: {name} is {error}") from None


def load_recipe(name: str, params: dict[str, Any]) -> Recipe:
    function = _find(name)
    _check_arguments(function, params, name)
    recipe = function(**params)
    if not isinstance(recipe, Recipe):
        raise BadInput(f"{name} returned {type(recipe).__name__}: it must return a lockstep.Recipe")
    return recipe
