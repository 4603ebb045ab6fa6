"""What every model shares: camelCase on the wire, and rules that hold in CEL and in Python."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic.alias_generators import to_camel


class Record(BaseModel):
    """Written by Lockstep. Unknown fields are ignored, since the writer may be a newer version."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
        ser_json_inf_nan="constants",
        defer_build=True,
    )

    def to_wire(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)

    def to_json(self) -> str:
        return self.model_dump_json(exclude_none=True)


@dataclass(frozen=True)
class Rule:
    """One constraint, for the API server (`cel`) and for `lockstep run` (`holds`).

    A rule about edits has no `holds`: a local run cannot be edited.
    """

    message: str
    cel: str
    holds: Callable[[Any], object] | None = None


class Input(Record):
    """Written by people. Nothing is coerced or ignored, just as the API server would have it."""

    model_config = ConfigDict(
        extra="forbid", strict=True, allow_inf_nan=False, validate_by_name=False
    )
    rules: ClassVar[tuple[Rule, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = {field.alias for field in cls.model_fields.values()}
        return {key: value for key, value in data.items() if value is not None or key not in known}

    @model_validator(mode="after")
    def _check_rules(self) -> Self:
        for rule in self.rules:
            if rule.holds and not rule.holds(self):
                raise ValueError(rule.message)
        return self


def _is_set(model: Input, wire_name: str) -> bool:
    fields = type(model).model_fields.items()
    return any(getattr(model, name) is not None for name, f in fields if f.alias == wire_name)


def exactly_one(first: str, second: str) -> Rule:
    return Rule(
        f"set exactly one of {first} and {second}",
        f"has(self.{first}) != has(self.{second})",
        lambda model: _is_set(model, first) != _is_set(model, second),
    )


def at_most_one(first: str, second: str) -> Rule:
    return Rule(
        f"set at most one of {first} and {second}",
        f"!has(self.{first}) || !has(self.{second})",
        lambda model: not (_is_set(model, first) and _is_set(model, second)),
    )


def only_for(field: str, *names: str) -> Rule:
    """`field` may be set only when the model's `name` is one of `names`."""
    return Rule(
        f"{field} applies only to {', '.join(names)}: remove it or change name",
        f"!has(self.{field}) || self.name in {list(names)}",
        lambda model: not _is_set(model, field) or model.name in names,
    )


def unchanged(field: str) -> str:
    """CEL for an optional field that an edit left alone."""
    return (
        f"has(self.{field}) == has(oldSelf.{field})"
        f" && (!has(self.{field}) || self.{field} == oldSelf.{field})"
    )
