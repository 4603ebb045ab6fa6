"""Tokenized text in files that are mapped into memory, and the rows of batches that are made of it.

The files are a cache on this machine, so a replaced process does not tokenize again.
"""

import bisect
import hashlib
import itertools
import json
import tempfile
from array import array
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from lockstep.errors import BadInput
from lockstep.notices import notice
from lockstep.recipes.data import text_files
from lockstep.recipes.data.data_files import File
from lockstep.recipes.data.records import Reader
from lockstep.recipes.data.tokenizing import Sequence, Tokenizing
from lockstep.text import shortened
from lockstep_api.text import listed

_CACHE_VERSION = 2
_ABOUT = "about.json"
_MAX_HELD_OUT = 1000

Numbers = NDArray[np.int64]


class Corpus(NamedTuple):
    """Sequences, one after another."""

    tokens: NDArray[np.int32]
    """One that is no target is stored as -1 minus its id."""
    bounds: Numbers
    folder: Path
    stops: list[int]
    """The tokens with which its answers or documents end."""

    def __len__(self) -> int:
        return len(self.bounds) - 1


def open_corpus(
    files: list[File], field: str, tokenizer: Any, stops: list[int], max_length: int, cache: Path
) -> Corpus:
    vocabulary = tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.eos_token
    key = json.dumps([_CACHE_VERSION, files, vocabulary, stops, max_length])
    folder = cache / hashlib.sha256(key.encode()).hexdigest()[:32]
    with filelock.FileLock(f"{folder}.lock"):
        if not (folder / _ABOUT).exists():
            _write(folder, files, Tokenizing(tokenizer, stops, max_length))
    about = json.loads((folder / _ABOUT).read_bytes())
    for text in about["notices"]:
        notice(text)
    if len(bounds := np.fromfile(folder / "bounds", np.int64)) < 2:
        names = listed([file.url for file in files], 3)
        raise BadInput(f"{field}: {names} has nothing to train on that fits max_length")
    return Corpus(np.memmap(folder / "tokens", np.int32, "r"), bounds, folder, about["stops"])


def _write(folder: Path, files: list[File], tokenizing: Tokenizing) -> None:
    folder.mkdir(exist_ok=True)
    bounds, reader = array("q", [0]), Reader()
    records = (one for file in files for one in text_files.read(file, reader))
    with (folder / "tokens").open("wb") as stream:
        for sequence in tokenizing.sequences(records):
            stream.write(_stored(sequence).tobytes())
            bounds.append(bounds[-1] + len(sequence.tokens))
    (folder / "bounds").write_bytes(bounds)
    notices = [*reader.notices(), *(f"warning: {text}" for text in tokenizing.warnings())]
    about = {"notices": notices, "stops": tokenizing.used_stops}
    _replace(folder / _ABOUT, json.dumps(about).encode())  # last: it marks the folder as complete


def marked_sample(corpus: Corpus, number: int, tokenizer: Any) -> str:
    """That sequence as one line, with its targets between « and »."""
    stored = corpus.tokens[corpus.bounds[number] : corpus.bounds[number + 1]].tolist()
    pieces = []
    for is_target, run in itertools.groupby(stored, key=lambda token: token >= 0):
        text = tokenizer.decode([token if is_target else -1 - token for token in run])
        text = shortened(text, 200, 200).replace("\n", "\\n")
        pieces.append(f"«{text}»" if is_target else text)
    return shortened("".join(pieces), 1000, 1000)


def _replace(path: Path, data: bytes) -> None:
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
        draft.write(data)
    Path(draft.name).replace(path)


def _stored(sequence: Sequence) -> NDArray[np.int32]:
    tokens = np.array(sequence.tokens, np.int32)
    return np.where(sequence.is_target, tokens, -1 - tokens)


def hold_out(corpus: Corpus, fraction: float) -> tuple[Numbers, Numbers]:
    """The numbers of the training and the validation sequences. No seed changes them."""
    order = np.random.default_rng(0).permutation(len(corpus))
    count = min(int(np.ceil(fraction * len(corpus))), _MAX_HELD_OUT, len(corpus) - 1)
    return np.sort(order[count:]), np.sort(order[:count])


def pack(lengths: Numbers, max_length: int) -> Numbers:
    """The row of each sequence: the longest first, each into the fullest row that has room."""
    rows, count = np.empty(len(lengths), np.int64), 0
    rooms: list[int] = []
    with_room: dict[int, list[int]] = {}
    for index in np.argsort(-lengths, kind="stable").tolist():
        length = int(lengths[index])
        if (place := bisect.bisect_left(rooms, length)) == len(rooms):
            row, room, count = count, max_length, count + 1
        else:
            row = with_room[room := rooms[place]].pop()
            if not with_room[room]:
                del rooms[place]
        if not with_room.setdefault(room - length, []):
            bisect.insort(rooms, room - length)
        with_room[room - length].append(row)
        rows[index] = row
    return rows


class Rows(Dataset[list[NDArray[np.int32]]]):
    """Each sample is the sequences that share a row of a batch."""

    def __init__(self, corpus: Corpus, numbers: Numbers, pack_to: int | None) -> None:
        rows = np.arange(len(numbers))
        if pack_to:
            path = corpus.folder / f"rows-{hashlib.sha256(numbers.tobytes()).hexdigest()[:16]}"
            if not path.exists():
                _replace(path, pack(np.diff(corpus.bounds)[numbers], pack_to).tobytes())
            rows = np.fromfile(path, np.int64)
        self._corpus, self._numbers = corpus, numbers[np.argsort(rows, kind="stable")]
        self._bounds = np.concatenate([[0], np.bincount(rows).cumsum()])

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> list[NDArray[np.int32]]:
        tokens, bounds = self._corpus.tokens, self._corpus.bounds
        numbers = self._numbers[self._bounds[index] : self._bounds[index + 1]]
        return [np.array(tokens[bounds[number] : bounds[number + 1]]) for number in numbers]


def collate(rows: list[list[NDArray[np.int32]]]) -> dict[str, Tensor]:
    """`predicting` indexes the flattened positions from which the `targets` are predicted.

    Positions start again with each sequence, by which transformers keeps sequences apart. Padding
    follows the text, so a causal model needs no mask for it.
    """
    shape = len(rows), max(sum(map(len, row)) for row in rows)
    stored, positions = np.full(shape, -1, np.int64), np.zeros(shape, np.int64)
    for number, row in enumerate(rows):
        stored[number, : sum(map(len, row))] = np.concatenate(row)
        lengths = [*map(len, row[:-1]), shape[1] - sum(map(len, row[:-1]))]
        positions[number] = np.concatenate(list(map(np.arange, lengths)))
    (targets,) = np.nonzero(((stored >= 0) & (positions > 0)).ravel())
    arrays = {
        "input_ids": np.where(stored < 0, -1 - stored, stored),
        "position_ids": positions,
        "predicting": targets - 1,
        "targets": stored.ravel()[targets],
    }
    return {name: torch.from_numpy(values) for name, values in arrays.items()}
