"""Reads matrix puzzles in the PGM format: eight context panels, then eight candidates."""

import os
import re
import zipfile
import zlib
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.utils.data import Dataset

from lockstep.data.puzzle_maker import SIDE, make_puzzle
from lockstep.errors import BadInput

CONTEXT = CANDIDATES = 8
GENERATED = {"train": 100_000, "val": 1000}
_FILE = re.compile(r"PGM_.+_(train|val|test)_\d+\.npz")

Sample = tuple[torch.Tensor, int]


def _shrunk(panels: NDArray[np.uint8], size: int) -> torch.Tensor:
    column = Image.fromarray(panels.reshape(-1, SIDE))
    pixels = np.array(column.resize((size, len(panels) * size), Image.Resampling.BOX))
    return torch.from_numpy(pixels).view(-1, size, size)


class PuzzleFiles(Dataset[Sample]):
    """Puzzles in PGM's .npz files."""

    def __init__(self, folder: Path, names: list[str], size: int) -> None:
        self._folder, self._size = folder, size
        self._names = np.array([os.fsencode(name) for name in sorted(names)])

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: int) -> Sample:
        path = self._folder / os.fsdecode(bytes(self._names[index]))
        try:
            with np.load(path) as file:
                # The stored shape is 160 x 160 x 16, but the values are in the order of panels.
                panels = file["image"].reshape(CONTEXT + CANDIDATES, SIDE, SIDE).astype(np.uint8)
                target = int(file["target"])
        except (KeyError, ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error):
            target = -1
        if not 0 <= target < CANDIDATES:
            raise BadInput(
                f"{path} is not a PGM puzzle, with an image of 160 x 160 x 16 and a target from"
                " 0 to 7: replace or remove it"
            )
        return _shrunk(panels, self._size), target


class GeneratedPuzzles(Dataset[Sample]):
    """Easy puzzles, each made from its index."""

    def __init__(self, split: str, size: int) -> None:
        self._split, self._size = split, size

    def __len__(self) -> int:
        return GENERATED[self._split]

    def __getitem__(self, index: int) -> Sample:
        panels, target = make_puzzle(self._split, index)
        return _shrunk(panels, self._size), target


def open_puzzles(data: str, size: int) -> tuple[Dataset[Sample], Dataset[Sample] | None]:
    if data == "generated":
        return GeneratedPuzzles("train", size), GeneratedPuzzles("val", size)
    folder = Path(data).expanduser()
    try:
        matches = list(filter(None, map(_FILE.fullmatch, os.listdir(folder))))
    except OSError as error:
        raise BadInput(
            f"params.data: cannot list {folder.absolute()}: {error.strerror};"
            " name a folder of PGM files, or generated"
        ) from None
    names = {split: [m[0] for m in matches if m[1] == split] for split in ("train", "val", "test")}
    if not names["train"]:
        raise BadInput(f"params.data: {folder} has no files named PGM_<regime>_train_<id>.npz")
    held_out = names["val"] or names["test"]
    validation = PuzzleFiles(folder, held_out, size) if held_out else None
    return PuzzleFiles(folder, names["train"], size), validation
