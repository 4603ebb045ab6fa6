"""Checks a built-in recipe's parameters against its annotations."""

import functools
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import ConfigDict, Field, ValidationError, validate_call

from lockstep.errors import BadInput
from lockstep.recipe import Recipe
from lockstep_api import problems

Data = Annotated[str, Field(min_length=1)]
Width = Annotated[int, Field(ge=1, le=65536)]
Dropout = Annotated[float, Field(ge=0, lt=1)]
ImageSize = Annotated[int, Field(ge=4, le=4096)]


def checked(build: Callable[..., Recipe]) -> Callable[..., Recipe]:
    validated = validate_call(config=ConfigDict(strict=True, allow_inf_nan=False))(build)

    @functools.wraps(build)
    def call(**params: Any) -> Recipe:
        try:
            return validated(**params)
        except ValidationError as error:
            raise BadInput(problems.describe(error, None, "spec.train.params")) from None

    return call
