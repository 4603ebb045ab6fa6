"""Loads a plain state dict, such as a run's `model.pt`, into a model."""

import os
import re
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lockstep.errors import BadInput
from lockstep.nn.margin_head import ShardedMarginHead
from lockstep.state import dtensors, packing
from lockstep.storage.folder import Folder
from lockstep.training.tracking.buffers import fit_buffers

_COMPILED = re.compile(r"(?<![^.])_orig_mod\.")


def without_compile_prefix(weights: Mapping[str, Any]) -> dict[str, Any]:
    """With the names that a model has before `torch.compile` wraps it, or a part of it."""
    if not any(_COMPILED.search(str(name)) for name in weights):
        return weights if isinstance(weights, dict) else dict(weights)  # with its `_metadata`
    return {_COMPILED.sub("", name): value for name, value in weights.items()}


def read_weights(location: str, field: str) -> Mapping[str, torch.Tensor]:
    """The file is mapped, so a rank that takes some rows of it reads no others."""
    parent, slash, name = location.rpartition("/")
    folder = Folder(parent + slash or ".")
    try:
        with tempfile.NamedTemporaryFile() as download:
            if folder.is_remote:
                folder.download(name, Path(download.name))
            weights = _load(download.name if folder.is_remote else folder.url(name))
    except FileNotFoundError:
        relative = "://" not in location and not os.path.isabs(location)
        cure = f" in {os.getcwd()}; give an absolute path" if relative else ""
        raise BadInput(f"{field}: {location} does not exist{cure}") from None
    except (IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise BadInput(f"{field}: cannot read {location}: {error.strerror or error}") from None
    if not isinstance(weights, Mapping):
        raise BadInput(
            f"{field}: {location} is not a file from torch.save(model.state_dict(), ...)"
        )
    return weights


def _load(path: str) -> object:
    with open(path, "rb") as file:
        can_be_mapped = zipfile.is_zipfile(file)  # as files of torch 1.6 and newer are
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=can_be_mapped)
    except Exception:
        return None


def _own_rows(whole: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    if not packing.is_dtensor(like):
        return whole
    rows = dtensors.place_of(like).chunk_of(len(whole))
    return dtensors.with_rows(like, whole[rows.start : rows.stop], len(whole))


def load_weights(model: nn.Module, location: str, exclude: list[str], field: str) -> None:
    def wanted(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {k: v for k, v in tensors.items() if not str(k).startswith(tuple(exclude))}

    weights = wanted(without_compile_prefix(read_weights(location, field)))
    real_names = {_COMPILED.sub("", name): name for name in model.state_dict()}
    fit_buffers(model, {real_names.get(k, k): v for k, v in weights.items()}, unsized_only=True)
    own = wanted(without_compile_prefix(model.state_dict()))
    for prefix, module in model.named_modules(remove_duplicate=False):
        name = _COMPILED.sub("", f"{prefix}.weight".lstrip("."))
        if isinstance(module, ShardedMarginHead) and name in own:
            own[name] = torch.empty(module.classes, module.features, device="meta")
    misfits = [f"{name} is not in the file" for name in own if name not in weights]
    for name, tensor in weights.items():
        if name not in own:
            misfits.append(f"{name} is not in the model")
        elif isinstance(tensor, torch.Tensor) and tensor.shape != own[name].shape:
            misfits.append(f"{name} is {list(tensor.shape)}, not {list(own[name].shape)}")
    if misfits:
        more = f"; and {len(misfits) - 5} more" if len(misfits) > 5 else ""
        raise BadInput(
            f"{field}: {location} does not fit the model: {'; '.join(misfits[:5])}{more}."
            " To start some tensors afresh, list their prefixes in initFrom.exclude"
        )
    mine = {real_names.get(k, k): _own_rows(v, own[k]) for k, v in weights.items()}
    model.load_state_dict(mine, strict=False)
