"""Passes the committed state to this rank's next process, with no abort and no collective."""

import time
from collections.abc import Callable
from io import BufferedRandom
from typing import Any

from torch import Tensor

from lockstep.notices import warn
from lockstep.protocol.heartbeat import Heartbeat
from lockstep.protocol.messages import StateVersion
from lockstep.recovery.checkpointer import Checkpointer
from lockstep.state import snapshot
from lockstep.state.frozen import Frozen
from lockstep.state.registry import Registry


class Handover:
    """Both ends of a hand-over. The shared memory belongs to the agent, and outlives a process."""

    def __init__(
        self,
        registry: Registry,
        frozen: Frozen,
        checkpointer: Checkpointer,
        memory: BufferedRandom,
        heartbeat: Heartbeat,
        version: Callable[[], StateVersion | None],
    ) -> None:
        self._registry, self._checkpointer, self._memory = registry, checkpointer, memory
        self._frozen, self._heartbeat, self._version = frozen, heartbeat, version

    def save(self, is_planned: bool) -> StateVersion | None:
        """On a thread of its own, whatever the training thread is doing. It commits no more."""

        def write(state: dict[str, Any]) -> None:
            self._checkpointer.await_writes(self._beat, is_planned=is_planned)
            if version := self._version():
                extra = {"version": tuple(version), "writer": self._checkpointer.for_successor()}
                same = self._frozen.unchanged(state, self._frozen.rebuildable, self._on_host)
                snapshot.write(
                    self._memory, self._frozen.leave_out(state, same) | extra, self._beat
                )

        if self._registry.read_committed(write, freeze=True):
            return self._version()
        # Then that checkpoint is all there is.
        self._checkpointer.await_writes(self._beat, is_planned=is_planned)
        return None

    def _beat(self) -> None:
        self._heartbeat.copied_at = time.monotonic()

    def _on_host(self, tensor: Tensor) -> Tensor:
        """A GPU that is stuck may run no further kernel."""
        self._beat()
        return tensor.cpu()

    def load(self) -> StateVersion | None:
        """None if the recipe has not built the frozen weights that were left out."""

        def refuse(name: str, _: int) -> Tensor:
            raise KeyError(name)

        saved = snapshot.read(self._memory, self._registry.receiving_in_place())
        try:
            saved = self._frozen.put_back(saved, self._frozen.as_built, refuse)
        except KeyError as error:
            warn(f"the frozen {error.args[0]} now has other values: ignoring the handed-over state")
            return None
        self._registry.load(saved)
        self._checkpointer.inherit(saved["writer"])
        version = StateVersion(*saved["version"])
        self._heartbeat.step = version.step
        return version
