"""The agents' sense of time."""

from collections.abc import Callable

Clock = Callable[[], float]
"""Monotonic seconds."""

HEARTBEAT_SECONDS = 0.5
