"""Fetches batches in this process or in loader processes, and moves them to the device."""

import os
import signal
import sys
import threading
from collections.abc import Generator, Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader

from lockstep.errors import BadInput
from lockstep.notices import warn
from lockstep.training import upload
from lockstep.training.fetching import Batch, Fetcher, Request


def _as_is(batch: Any) -> Any:
    return batch


def obey_only_the_rank(_: int = 0) -> None:
    """A SIGTERM for the whole pod must not break the step that the rank wants to finish."""

    def wait() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=wait, daemon=True).start()


def load(
    fetcher: Fetcher, requests: Iterable[Request], workers: int, device: torch.device
) -> Generator[Batch, None, None]:
    batches: Iterable[Batch] = map(fetcher.__getitem__, requests)
    if workers:
        batches = DataLoader(
            fetcher,
            sampler=requests,
            batch_size=None,
            collate_fn=_as_is,
            num_workers=workers,
            pin_memory=device.type == "cuda",
            worker_init_fn=obey_only_the_rank,
        )
    yield from map(Delivery(device), batches)


class Delivery:
    """Raises what a fetched batch complains of, or moves it to the device."""

    def __init__(self, device: torch.device) -> None:
        self._to_gpu = upload.Uploader(device) if device.type == "cuda" else None

    def __call__(self, batch: Batch) -> Batch:
        if batch.problem:
            raise BadInput(batch.problem)
        if batch.warning:
            warn(batch.warning)
        return batch._replace(data=self._to_gpu(batch.data)) if self._to_gpu else batch
