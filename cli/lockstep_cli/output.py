"""Prints an object in the format that `-o` names."""

import json
from typing import Any

import yaml

from lockstep_api import GROUP
from lockstep_client import kubeyaml


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _text(dumper: yaml.SafeDumper, text: str) -> yaml.Node:
    """kubectl would take `1e-3` or `y` for a number or a truth value."""
    style = "|" if "\n" in text else None if kubeyaml.scalar(text) == text else '"'
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _text)


def print_object(item: dict[str, Any], format: str) -> None:
    for one in item.get("items", [item]):
        one["metadata"].pop("managedFields", None)
    if format == "name":
        print(f"trainingjob.{GROUP}/{item['metadata']['name']}")
    elif format == "json":
        print(json.dumps(item, indent=2))
    else:
        print(yaml.dump(item, Dumper=_Dumper, sort_keys=False, width=100), end="")
