"""The writer's way to the files of the run's folder, which its agent writes."""

import json
from typing import Any

import torch
from torch import Tensor

from lockstep.protocol.rank_messages import Diverged, Flush, Log, WriteFile
from lockstep.protocol.shared_file import Appender, SharedFile
from lockstep.recovery.context import RoundContext
from lockstep.state import packing

Weights = dict[str, Any] | SharedFile
"""A state dict, or a file that holds one."""


class Outputs:
    """Trouble with storage never stops training, but for its very end."""

    def __init__(self, round: RoundContext) -> None:
        self._round = round
        self._link = round.link

    def log(self, entry: dict[str, Any]) -> None:
        self._link.send(Log(entry))

    def log_summary(self, step: int, summary: bytes) -> None:
        self._link.send(Log({"step": step}), _file_of(summary))

    def write_weights(self, name: str, weights: Weights) -> None:
        def on_host(_: str, tensor: Tensor) -> Tensor:
            return tensor.cpu().contiguous() if packing.is_dense(tensor) else tensor.cpu()

        if isinstance(weights, dict):
            with self._link.filling(packing.nbytes(weights), is_vital=True) as file:
                out = Appender(file, self._link.heartbeat.note_copy)
                torch.save(packing.map_tensors(weights, packing.once_if_tied(on_host)), out)  # type: ignore[arg-type]
                out.finish()
            weights = file
        self._link.send(WriteFile(name), weights)

    def write_json(self, name: str, value: dict[str, Any]) -> None:
        self._link.send(WriteFile(name), _file_of(json.dumps(value, indent=2).encode() + b"\n"))

    def flush(self) -> bool:
        """Waits, unless the store is known to be in trouble. Says whether all files are written."""
        return self._round.ask_storage(Flush()).error is None

    def discard_from(self, step: int) -> None:
        """Training diverged with that step, so no later job may resume from there."""
        self._link.send(Diverged(step))

    def wait_until_written(self) -> None:
        """For as long as it takes, the last checkpoint included."""
        self._round.insist(Flush(is_final=True))


def _file_of(data: bytes) -> SharedFile:
    out = Appender(SharedFile.in_memory())
    out.write(data)
    return out.file
