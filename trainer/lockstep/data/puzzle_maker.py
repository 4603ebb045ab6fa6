"""Makes easy puzzles in the PGM format: `python -m lockstep.data.puzzle_maker FOLDER`.

Each panel holds a square at a random place. Within a row all squares have the same shade and
size. The candidates are every combination of the two, so only the context tells them apart.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

SIDE = 160
_KINDS = list(itertools.product((0, 64, 128, 192), (56, 120)))
_SPLITS = ("train", "val", "test")
# PGM's columns: shape, line; color, number, position, size, type; progression, XOR, OR, AND, union.
_RULES = np.zeros((4, 12), np.uint8)
_RULES[0, [0, 2, 10]] = _RULES[1, [0, 5, 10]] = 1


def make_puzzle(split: str, number: int) -> tuple[NDArray[np.uint8], int]:
    generator = np.random.default_rng([_SPLITS.index(split), number])
    rows, candidates = generator.integers(len(_KINDS), size=3), generator.permutation(len(_KINDS))
    panels = np.full((16, SIDE, SIDE), 255, np.uint8)
    for panel, kind in zip(panels, [*rows.repeat(3)[:8], *candidates], strict=True):
        shade, size = _KINDS[kind]
        top, left = (SIDE - size) // 2 + generator.integers(-16, 17, size=2)
        panel[top : top + size, left : left + size] = shade
    return panels, candidates.tolist().index(rows[2])


def write_puzzles(folder: Path, split: str, count: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        panels, target = make_puzzle(split, number)
        np.savez_compressed(
            folder / f"PGM_generated_{split}_{number}.npz",
            image=panels.reshape(SIDE, SIDE, 16),
            target=target,
            meta_matrix=_RULES,
            meta_target=_RULES.max(0),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Writes easy puzzles as PGM .npz files.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--train", type=int, default=10_000, help="default: %(default)s")
    parser.add_argument("--val", type=int, default=1000, help="default: %(default)s")
    arguments = parser.parse_args()
    try:
        write_puzzles(arguments.folder, "train", arguments.train)
        write_puzzles(arguments.folder, "val", arguments.val)
    except OSError as error:
        parser.error(f"cannot write to {arguments.folder}: {error.strerror}")
