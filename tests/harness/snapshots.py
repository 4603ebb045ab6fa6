"""Snapshots and checkpoints with no agent, for tests of their format."""

import json

import numpy as np
import torch

from lockstep.protocol.archive import Archive, ArchiveWriter
from lockstep.protocol.checkpoint_files import CHUNKS
from lockstep.protocol.shared_file import SharedFile
from lockstep.state import formats, packing, snapshot
from lockstep.state.staging import Staging
from lockstep.storage import checkpoints
from lockstep.storage.folder import Folder


def new_file(nbytes):
    (file := SharedFile.in_memory()).resize(nbytes)
    return file


def file_of(state, rows=None):
    devices = (one.device for one in packing.tensors_of(state).values() if one.is_cuda)
    staging = Staging(next(devices, torch.device("cpu")))
    archive = ArchiveWriter(SharedFile.in_memory())
    with archive.entry(CHUNKS):
        snapshot.write(archive, state, rows or {}, staging)
    archive.finish()
    return archive.file


def opened(file):
    return formats.open_state(Archive.of(file))


def read_checkpoint(path):
    """Without its parts and its frozen weights."""
    file = checkpoints.download(Folder(str(path.parent)), path.name, new_file)
    return opened(file).read()


def assembled(checkpoint):
    """Every tensor, whole, by nothing but what the manual says of the format."""
    tensors = {}
    for path in sorted(checkpoint.glob("**/chunks.bin")):
        data = path.read_bytes()
        length = int.from_bytes(data[:8], "little")
        header = json.loads(data[8 : 8 + length])
        start = 8 + length + header["skeletonBytes"]
        for chunk in (one for one in header["chunks"] if 0 not in one["size"]):
            count, offset = int(np.prod(chunk["size"])), start + chunk["begins"]
            block = np.frombuffer(data, chunk["dtype"], count, offset).reshape(chunk["size"])
            whole = tensors.setdefault(chunk["name"], np.zeros(chunk["shape"], chunk["dtype"]))
            ranges = zip(chunk["offset"], chunk["size"], strict=True)
            whole[tuple(slice(first, first + size) for first, size in ranges)] = block
    return tensors
