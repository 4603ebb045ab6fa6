"""Tells the user something once, from anywhere in a training process."""

import sys
from collections.abc import Callable


def _print(text: str) -> None:
    print(text, file=sys.stderr)


_send: Callable[[str], None] = _print
_said: set[str] = set()


def send_to(send: Callable[[str], None]) -> None:
    """In a job they go to the agent, so that the log has each once however many ranks say it."""
    global _send
    _send = send


def notice(text: str) -> None:
    if text not in _said:
        _said.add(text)
        _send(text)


def warn(text: str) -> None:
    """On a cluster this is an Event too."""
    notice(f"warning: {text}")
