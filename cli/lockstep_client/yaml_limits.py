"""Measures YAML before it is loaded, since a few aliases can expand to gigabytes."""

from dataclasses import dataclass, field

import yaml

from lockstep_api.text import head

MAX_BYTES = 3 * 1024 * 1024  # the API server's limit
MAX_VALUES = 200_000
_MAX_DEPTH = 200


class TooLarge(Exception):
    """Its text is the limit that was passed."""


@dataclass
class _Open:
    """A mapping or list whose end has not been read, and the totals at its start."""

    anchor: str | None
    is_mapping: bool
    values: int
    characters: int
    expects_key: bool = False
    lines_of_keys: dict[str, int] = field(default_factory=dict)


def scan(text: str) -> list[str]:
    """Raises if it is too large or deep with aliases written out. Returns the keys set twice."""
    values = characters = 0
    sizes: dict[str | None, tuple[int, int]] = {}
    stack, duplicates = [_Open(None, False, 0, 0)], []
    for event in yaml.parse(text, yaml.CSafeLoader):
        parent = stack[-1]
        if isinstance(event, yaml.CollectionEndEvent):
            sizes[stack.pop().anchor] = values - parent.values, characters - parent.characters
        if not isinstance(event, yaml.NodeEvent):
            continue
        is_key = parent.expects_key = parent.is_mapping and not parent.expects_key
        if isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1, len(event.value)
            values, characters = values + (not is_key), characters + len(event.value)
            if is_key and (duplicate := _note_key(event, parent.lines_of_keys)):
                duplicates.append(duplicate)
        elif isinstance(event, yaml.AliasEvent):
            if any(one.anchor == event.anchor for one in stack):
                raise RecursionError
            more_values, more_characters = sizes.get(event.anchor, (0, 0))
            values, characters = values + more_values, characters + more_characters
        else:
            is_mapping = isinstance(event, yaml.MappingStartEvent)
            stack.append(_Open(event.anchor, is_mapping, values, characters))
            values += 1
        if len(stack) > _MAX_DEPTH:
            raise RecursionError
        if values > MAX_VALUES:
            raise TooLarge(f"{MAX_VALUES} values")
        if characters > MAX_BYTES:
            raise TooLarge("3 MiB of text")
    return duplicates


def _note_key(key: yaml.ScalarEvent, lines: dict[str, int]) -> str | None:
    before, line = lines.get(key.value), key.start_mark.line + 1 if key.start_mark else 0
    lines[key.value] = line
    if before is None or key.value == "<<":
        return None
    name = head(key.value, 60)
    return f"line {line}: {name} is also set on line {before}, which is ignored: remove one"
