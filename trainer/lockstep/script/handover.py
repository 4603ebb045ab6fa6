"""Writes the committed state to shared memory when the agent asks, on a thread of its own."""

import threading
import traceback
from typing import Any

import torch

from lockstep.script import link
from lockstep.script.shards import Shards
from lockstep.script.updates import Updates
from lockstep.state.registry import Registry


class Handover:
    """Serves `freeze`, after which nothing more is committed, and `write`. `handOver` is both for
    a sharded state."""

    def __init__(
        self, agent: link.Link, registry: Registry, updates: Updates, shards: Shards | None
    ) -> None:
        self._shards = shards
        self._agent, self._registry, self._updates = agent, registry, updates
        agent.before_exit = updates.give_up
        threading.Thread(target=self._serve, name="lockstep-handover", daemon=True).start()

    def _serve(self) -> None:
        while command := self._agent.commands.get():
            try:
                answer = self._answer(command)
            except Exception:
                answer = {}
                link.warn(f"cannot copy the training state: {traceback.format_exc(0).strip()}")
            self._agent.send_status()
            self._agent.send("answer", **answer)

    def _answer(self, command: link.Message) -> link.Message:
        if self._shards:
            path, is_planned = command["path"], command["isPlanned"]
            return {"written": self._shards.hand_over(path, is_planned=is_planned)}
        return {"version": self._obey(command.get("path"), freeze=command["kind"] == "freeze")}

    def _obey(self, path: str | None, *, freeze: bool) -> tuple[int, bool] | None:
        versions: list[tuple[int, bool]] = []
        if freeze:  # the script saves nothing more, and a checkpoint has a checksum of its own
            torch.serialization.set_crc32_options(False)

        def read(state: dict[str, Any]) -> None:
            self._updates.warn_if_changed()
            if path:
                torch.save(state, path)
            versions.append((state["position"]["step"], state["position"]["left_epoch"]))

        is_read = self._registry.read_committed(read, freeze=freeze)
        return versions[-1] if is_read else None
