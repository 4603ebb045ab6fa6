"""Makes text from a user or a worker safe to store and to show."""

import re
from typing import Annotated

from pydantic import AfterValidator

MAX_MESSAGE_BYTES = 2000

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Without anything that a terminal would obey."""
    return _CONTROL.sub("?", _COLOUR.sub("", text).replace("\r\n", "\n"))


def tail(text: str, limit: int = MAX_MESSAGE_BYTES) -> str:
    """At most `limit` bytes from the end, which is where a traceback says what happened."""
    data = printable(text).strip().encode()
    if len(data) <= limit:
        return data.decode()
    return "..." + data[len(data) - limit + 3 :].decode(errors="ignore")


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def listed(names: list[str], most: int = 8) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def head(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}... ({len(text)} characters)"


Message = Annotated[str, AfterValidator(tail)]
Reason = Annotated[str, AfterValidator(lambda text: printable(text)[:64])]
