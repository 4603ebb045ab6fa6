"""Puts pydantic's validation errors into words that name the field and the cure."""

import difflib
import typing
from collections.abc import Iterator

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from lockstep_api.text import head, printable


def _models_in(annotation: object) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _models_in(argument)


def _field_names(model: type[BaseModel], path: tuple[int | str, ...]) -> list[str]:
    for key in path:
        for field in model.model_fields.values():
            if field.alias == key:
                model = next(_models_in(field.annotation), model)
    return [field.alias or name for name, field in model.model_fields.items()]


def _explain(problem: ErrorDetails, model: type[BaseModel] | None) -> str:
    if problem["type"] == "extra_forbidden" and model:
        names = _field_names(model, problem["loc"][:-1])
        if close := difflib.get_close_matches(str(problem["loc"][-1])[:253], names, n=1):
            return f"unknown field; did you mean {close[0]}?"
        return f"unknown field; the fields here are {', '.join(names)}"
    if problem["type"] == "missing":
        return "required"
    if problem["type"] == "value_error":
        return problem["msg"].removeprefix("Value error, ")
    expected = problem["msg"].removeprefix("Input ").partition(" after validation")[0]
    if problem["type"] == "model_type":
        expected = "should be a mapping"
    quote = "; put it in quotes" if problem["type"] == "string_type" else ""
    return f"{expected}, not {problem['input']!r:.60}{quote}"


def describe(error: ValidationError, model: type[BaseModel] | None, root: str) -> str:
    lines = []
    for problem in error.errors()[:10]:
        keys = problem["loc"]
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{head(key, 253)}" for key in keys)
        lines.append(f"{root}{path}: {_explain(problem, model)}")
    return printable("\n".join(lines))
