"""Reads YAML and JSON the way kubectl does, which in several places is not PyYAML's way."""

import codecs
import contextlib
import json
import re
import sys
from typing import Any

import yaml

from lockstep_api.text import head, printable
from lockstep_client.errors import UsageError
from lockstep_client.yaml_limits import TooLarge, scan

_MAX_DIGITS = 400  # more than the largest float has
_TOO_LONG = 10**_MAX_DIGITS
_MAX_WARNINGS = 10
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
    if len(text) > _MAX_DIGITS:
        return text  # as kubectl leaves a number that fits none of its types
    digits = text if text.startswith("_") else text.replace("_", "")
    if _OCTAL.fullmatch(digits):
        return int(digits, 8)
    if _INTEGER.fullmatch(digits):
        return int(digits, 0)
    return float(digits) if _FLOAT.fullmatch(digits) else text


class _Loader(yaml.CSafeLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and implicit[0] and value != "<<":
            return "!plain"
        return super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]


_Loader.add_constructor("!plain", lambda loader, node: scalar(node.value))


def _as_json(value: Any) -> Any:
    """Keys become strings and whole floats integers, as on the way through JSON."""
    if isinstance(value, dict):
        named = {k if isinstance(k, str) else json.dumps(k): v for k, v in value.items()}
        return {key: _as_json(item) for key, item in named.items()}
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    if isinstance(value, int) and abs(value) >= _TOO_LONG:
        raise TooLarge(f"{_MAX_DIGITS} digits in a number")
    whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**63
    return int(value) if whole else value


def _load(text: str) -> tuple[list[Any], list[str]]:
    """The documents, and the keys that are set twice."""
    if text.lstrip().startswith("{"):
        with contextlib.suppress(json.JSONDecodeError):
            document, duplicates = json.loads(text), []
            # `json` knows no lines. JSON is YAML too, but for surrogate pairs and very long keys.
            with contextlib.suppress(yaml.YAMLError):
                duplicates = scan(text.replace("\\u", "\\/"))
            return [document], duplicates
    duplicates = scan(text)
    return list(yaml.load_all(text, _Loader)), duplicates


def _cure(lines_so_far: list[str]) -> str:
    """For mistakes that an editor does not show."""
    if "\t" in "".join(lines_so_far[-1:]):
        return "; indent with spaces, not tabs"
    for number, line in enumerate(lines_so_far, 1):
        if "\N{NO-BREAK SPACE}" in line.partition("#")[0]:
            return f"; line {number} has a no-break space: type a plain one"
    return ""


def parse(text: str, source: str) -> list[Any]:
    """The documents that are not empty."""
    try:
        documents, duplicates = _load(text)
        documents = [_as_json(document) for document in documents if document is not None]
    except TooLarge as error:
        raise UsageError(
            f"{source}: it may hold {error} at most, with aliases written out:"
            " put large data in an image or a mount"
        ) from None
    except yaml.MarkedYAMLError as error:
        number = error.problem_mark.line if error.problem_mark else 0
        problem, cure = head(str(error.problem), 200), _cure(text.splitlines()[: number + 1])
        raise UsageError(f"{source}, line {number + 1}: not valid YAML: {problem}{cure}") from None
    except RecursionError:
        raise UsageError(f"{source}: not valid YAML: it is nested too deeply") from None
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError) as error:
        problem = head(str(error).partition("\n")[0], 200)
        raise UsageError(f"{source}: not valid YAML: {problem}") from None
    for duplicate in duplicates[:_MAX_WARNINGS]:
        print(printable(f"warning: {source}, {duplicate}"), file=sys.stderr)
    return documents


def decode(data: bytes, source: str) -> str:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{source}, line {line}: not UTF-8 text; save it as UTF-8") from None
