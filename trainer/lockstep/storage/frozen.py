"""`frozen/`: the weights that all of a run's checkpoints share, each written once."""

import hashlib
import io

import torch
from torch import Tensor

from lockstep.state import packing
from lockstep.state.frozen import checksum
from lockstep.storage.catalog import Damaged
from lockstep.storage.folder import Folder

DIRECTORY = "frozen"


def file_name(name: str, total: int) -> str:
    """It says what the file holds, so any writer may write it, and none needs a fence."""
    return f"{hashlib.sha256(name.encode()).hexdigest()[:16]}-{total:08x}.pt"


def write(folder: Folder, file: str, tensor: Tensor) -> None:
    folder.write(f"{DIRECTORY}/{file}", packing.to_bytes(tensor))


def read(folder: Folder, name: str, total: int) -> Tensor:
    path = f"{DIRECTORY}/{file_name(name, total)}"
    data = folder.read(path) or b""
    try:
        tensor: Tensor = torch.load(io.BytesIO(data), weights_only=True)
        if checksum(tensor) == total:
            return tensor
    except Exception:
        pass
    raise Damaged(f"the frozen {name} now has other values, and {path} is missing or damaged")
