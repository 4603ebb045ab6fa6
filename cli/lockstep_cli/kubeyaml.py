"""Reads YAML and JSON the way kubectl does, which in several places is not PyYAML's way."""

import codecs
import json
import re
from typing import Any

import yaml

from lockstep_cli.errors import UsageError

_MAX_VALUES = 200_000
_TRUE, _FALSE = (
    "y Y yes Yes YES true True TRUE on On ON",
    "n N no No NO false False FALSE off Off OFF",
)
_WORDS: dict[str, object] = {
    **dict.fromkeys(_TRUE.split(), True),
    **dict.fromkeys(_FALSE.split(), False),
    **dict.fromkeys(["", "~", "null", "Null", "NULL"], None),
}
_OCTAL = re.compile(r"[-+]?0[0-7]+")
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]*|0[xX][0-9a-fA-F]+|0[oO][0-7]+|0[bB][01]+)")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")


def scalar(text: str) -> object:
    if text in _WORDS:
        return _WORDS[text]
    digits = text if text.startswith("_") else text.replace("_", "")
    if _OCTAL.fullmatch(digits):
        return int(digits, 8)
    if _INTEGER.fullmatch(digits):
        return int(digits, 0)
    return float(digits) if _FLOAT.fullmatch(digits) else text


class _Loader(yaml.SafeLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and implicit[0] and value != "<<":
            return "!plain"
        return super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]


_Loader.add_constructor("!plain", lambda loader, node: scalar(node.value))


def _as_json(document: Any) -> Any:
    """Keys become strings and whole floats integers, as on the way through JSON."""
    budget = iter(range(_MAX_VALUES))

    def convert(value: Any) -> Any:
        if next(budget, None) is None:
            raise ValueError(f"it holds more than {_MAX_VALUES} values")
        if isinstance(value, dict):
            named = {k if isinstance(k, str) else json.dumps(k): v for k, v in value.items()}
            return {key: convert(item) for key, item in named.items()}
        if isinstance(value, list):
            return [convert(item) for item in value]
        whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**63
        return int(value) if whole else value

    return convert(document)


def parse(text: str, source: str) -> list[Any]:
    """The documents that are not empty."""
    try:
        try:
            documents = [json.loads(text)] if text.lstrip().startswith("{") else None
        except json.JSONDecodeError:
            documents = None
        documents = documents or list(yaml.load_all(text, _Loader))
        return [_as_json(document) for document in documents if document is not None]
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cure = "; indent with spaces, not tabs" if "\\t" in str(error.problem) else ""
        raise UsageError(f"{source}{line}: not valid YAML: {error.problem}{cure}") from None
    except RecursionError:
        raise UsageError(f"{source}: not valid YAML: it is nested too deeply") from None
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise UsageError(f"{source}: not valid YAML: {str(error).splitlines()[0]}") from None


def decode(data: bytes, source: str) -> str:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{source}, line {line}: not UTF-8 text; save it as UTF-8") from None
