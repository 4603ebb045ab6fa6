"""Data that fit in memory: the bundled digits, IDX files and NPZ files."""

import gzip
import math
import re
import struct
import zipfile
import zlib
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lockstep.errors import BadInput
from lockstep.notices import notice
from lockstep.recipes.data import split_names
from lockstep.recipes.data.splits import Labelled, Splits
from lockstep_api.text import listed

MAX_CLASSES = 10_000_000
_IDX_FILE = re.compile(r"(train|t10k|test)-(images|labels)[-.]idx\d-ubyte(\.gz)?$", re.IGNORECASE)
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_NPZ_ROLES = {
    **dict.fromkeys(["x", "images", "image", "inputs", "features", "data"], "inputs"),
    **dict.fromkeys(["y", "labels", "label", "targets", "target"], "labels"),
}


class ArrayImages(Labelled):
    """Bytes stay bytes in memory, and become values from 0 to 1 a batch at a time."""

    def __init__(self, inputs: NDArray[Any], labels: NDArray[Any], source: str) -> None:
        self.labels = _checked_labels(labels, len(inputs) if inputs.ndim else 0, source)
        if inputs.dtype.kind not in "uifb" or not 2 <= inputs.ndim <= 4:
            found = f"{inputs.dtype} of shape {list(inputs.shape)}"
            raise BadInput(f"{source}: inputs must be numbers in 2 to 4 dimensions, not {found}")
        if inputs.ndim == 3:
            inputs = inputs[:, None]
        elif inputs.ndim == 4 and inputs.shape[3] <= 4 < inputs.shape[1]:
            inputs = inputs.transpose(0, 3, 1, 2)
        self.inputs = inputs

    def batch(self, indices: NDArray[np.int64]) -> list[torch.Tensor]:
        inputs = torch.from_numpy(np.ascontiguousarray(self.inputs[indices], dtype=np.float32))
        if self.inputs.dtype == np.uint8:
            inputs /= 255
        return [inputs, torch.from_numpy(self.labels[indices])]

    _lockstep_batch = batch  # the loop then indexes it a batch at a time

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        inputs, labels = self.batch(np.array([index]))
        return inputs[0], labels[0]


def _checked_labels(labels: NDArray[Any], count: int, source: str) -> NDArray[np.int64]:
    if labels.dtype.kind not in "uifb" or labels.size != count or not count:
        found = f"{labels.dtype} of shape {list(labels.shape)}"
        raise BadInput(f"{source}: {count} inputs need as many whole-number labels, not {found}")
    labels = labels.reshape(-1).astype(np.float64)
    valid = (labels >= 0) & (labels < MAX_CLASSES) & (labels == labels.round())
    if not valid.all():
        index = int(valid.argmin())
        raise BadInput(
            f"{source}: label {labels[index]:g} of sample {index} is out of range;"
            f" labels are whole numbers from 0 to below {MAX_CLASSES}"
        )
    return labels.astype(np.int64)


def _splits(train: ArrayImages, validation: ArrayImages | None, source: str) -> Splits:
    classes, shape = int(train.labels.max()) + 1, train.inputs.shape[1:]
    if validation and validation.inputs.shape[1:] != shape:
        other = list(validation.inputs.shape[1:])
        raise BadInput(f"{source}: validation inputs are {other}, but training's are {list(shape)}")
    if validation and validation.labels.max() >= classes:
        index = int(validation.labels.argmax())
        raise BadInput(
            f"{source}: label {validation.labels[index]} of validation sample {index} is out of"
            f" range; the training labels are 0 to {classes - 1}"
        )
    return Splits(train, validation, shape, classes)


def digits() -> Splits:
    text = gzip.decompress((resources.files(__package__) / "digits.csv.gz").read_bytes())
    table = np.loadtxt(text.splitlines(), delimiter=",", dtype=np.float32)
    pixels, held_out = table[:, :64].reshape(-1, 8, 8) / 16, np.arange(len(table)) % 5 == 0
    parts = [ArrayImages(pixels[rows], table[rows, 64], "digits") for rows in (~held_out, held_out)]
    return _splits(parts[0], parts[1], "digits")


def _read_idx(path: Path) -> NDArray[Any]:
    try:
        data = path.read_bytes()
        if data[:2] == b"\x1f\x8b":
            data = gzip.decompress(data)
        shape = struct.unpack_from(f">{data[3]}I", data, 4)
        values = np.frombuffer(data, _IDX_TYPES[data[2]], math.prod(shape), 4 + 4 * len(shape))
    except (gzip.BadGzipFile, EOFError, zlib.error, struct.error, LookupError, ValueError):
        raise BadInput(f"{path} is not a whole IDX file: fetch it again") from None
    return values.reshape(shape)


def idx_folder(folder: Path) -> Splits | None:
    """None if the folder has no files that are named as MNIST's are."""
    files = {
        (match[1].lower() == "train", match[2].lower()): path
        for path in sorted(folder.iterdir())
        if path.is_file() and not path.name.startswith(".")
        if (match := _IDX_FILE.search(path.name))
    }

    def part(training: bool) -> ArrayImages:
        for kind, rank in (("images", 3), ("labels", 1)):
            if (training, kind) not in files:
                name = f"{'train' if training else 't10k'}-{kind}-idx{rank}-ubyte"
                raise BadInput(f"{folder / name} (or .gz) is missing")
        images, labels = files[training, "images"], files[training, "labels"]
        return ArrayImages(_read_idx(images), _read_idx(labels), str(labels))

    if not files:
        return None
    has_validation = any(not training for training, _ in files)
    return _splits(part(True), part(False) if has_validation else None, str(folder))


def npz(path: Path) -> Splits:
    try:
        with np.load(path) as archive:
            arrays = {name.lower(): archive[name] for name in archive.files}
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error):
        raise BadInput(
            f"{path} is not an .npz file of plain arrays, as numpy.savez writes"
        ) from None

    pairs = _pairs(list(arrays))
    train = split_names.for_training(pairs) or ([""] if "" in pairs else [])
    if not train:
        raise BadInput(f"{path} holds {', '.join(arrays)}: name the arrays x_train and y_train")
    used = [pairs[split] for split in (train[0], *split_names.for_validation(pairs)[:1])]
    parts = [ArrayImages(arrays[x], arrays[y], f"{path} ({y})") for x, y in used]
    found = [
        f"{len(part)} samples in {x} and {y}" for part, (x, y) in zip(parts, used, strict=True)
    ]
    ignored = [name for name in arrays if all(name not in pair for pair in used)]
    notice(
        f"found {found[0]} of {path}; {found[1] if found[1:] else 'none'} for validation"
        + (f"; ignored {listed(ignored)}" if ignored else "")
    )
    return _splits(parts[0], parts[1] if parts[1:] else None, str(path))


def _pairs(names: list[str]) -> dict[str, tuple[str, str]]:
    """The names of inputs and labels, by what is left of them: `x_valid` is filed under `valid`."""
    found: dict[str, dict[str, str]] = {}
    for word, role in _NPZ_ROLES.items():
        for name in names:
            if match := re.fullmatch(rf"{word}[-_. ]?(.*)|(.*?)[-_. ]?{word}", name):
                found.setdefault(match[1] or match[2] or "", {}).setdefault(role, name)
    return {split: (r["inputs"], r["labels"]) for split, r in found.items() if len(r) == 2}
