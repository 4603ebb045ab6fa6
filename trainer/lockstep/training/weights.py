"""Loads a plain state dict, such as a run's `model.pt`, into a model."""

import io
import os
from collections.abc import Mapping

import torch
from torch import nn

from lockstep.errors import BadInput
from lockstep.nn.margin_head import ShardedMarginHead
from lockstep.storage.folder import Folder


def _read(location: str, field: str) -> Mapping[str, torch.Tensor]:
    parent, slash, name = location.rpartition("/")
    try:
        data = Folder(parent + slash or ".").read(name)
    except (IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise BadInput(f"{field}: cannot read {location}: {error.strerror or error}") from None
    if data is None:
        relative = "://" not in location and not os.path.isabs(location)
        cure = f" in {os.getcwd()}; give an absolute path" if relative else ""
        raise BadInput(f"{field}: {location} does not exist{cure}")
    try:
        weights = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception:
        weights = None
    if not isinstance(weights, Mapping):
        raise BadInput(
            f"{field}: {location} is not a file from torch.save(model.state_dict(), ...)"
        )
    return weights


def load_weights(model: nn.Module, location: str, exclude: list[str], field: str) -> None:
    def wanted(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {k: v for k, v in tensors.items() if not str(k).startswith(tuple(exclude))}

    weights, own = wanted(_read(location, field)), wanted(model.state_dict())
    for prefix, module in model.named_modules(remove_duplicate=False):
        name = f"{prefix}.weight".lstrip(".")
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
    model.load_state_dict(weights, strict=False)
