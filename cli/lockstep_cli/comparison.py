"""What a run of `lockstep verify` has ended with, as values by name, and how two runs differ."""

import contextlib
import csv
import json
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lockstep.protocol.trial import FOLDER

Values = dict[str, str]

_TEXT_BYTES = 4 * 2**20
# Logs have lines of each start, and Lockstep's own files say how the job went.
_NOT_COMPARED = re.compile(
    r"(.*/)?(__pycache__|\.cache|wandb|mlruns|\.writers|\.restarts)/.*|.*(\.log|\.symlink|tfevents.*)"
    r"|(checkpoints/step-\d{9}|frozen/|history\.d/).*|history\.jsonl|run\.json|result\.json"
)
_STAMP = re.compile(
    r"(?<![\d.])(1\d{9}(\.\d+)?(?!\d)|20\d\d-?\d\d-?\d\d([-_T/ ]?\d\d[-:]?\d\d[-:]?\d\d)?(?!\d))"
)


class Account:
    """`files` are those that the run has written, by their paths in its folders."""

    def __init__(self, files: Mapping[str, Path]) -> None:
        self.steps = 0
        """0 if the script has committed none."""
        self.ranks = 0
        self.weights: Values = {}
        self.values: Values = {}
        """The weights too. The most telling come first."""
        own = {Path(n).name: path for n, path in sorted(files.items()) if FOLDER in Path(n).parts}
        states = {n.split("-")[1]: p for n, p in own.items() if n.endswith("state.json")}
        for rank, path in states.items():
            state = json.loads(path.read_text())
            self.steps = state["step"]
            self.ranks += 1
            self.weights |= {f"{n} on rank {rank}": v for n, v in state["tensors"].items()}
            self.values |= {f"{n} on rank {rank}": v for n, v in state["variables"].items()}
        self.values = {"the last step": str(self.steps)} | self.values | self.weights
        metrics: Values = {}
        for name, path in own.items():
            metrics |= _metrics(path, name.split("-")[1]) if name.endswith(".jsonl") else {}
        self.values = metrics | self.values
        for name, path in sorted(files.items()):
            if not (FOLDER in Path(name).parts or _NOT_COMPARED.fullmatch(name)):
                self.values |= _contents(name, path)
        self.values = {_timeless(name): _timeless(value) for name, value in self.values.items()}
        self.weights = {n: v for n, v in self.weights.items() if n.startswith("model")}


def _timeless(text: str) -> str:
    return text if text.startswith("checksum") else _STAMP.sub("TIME", text)


def differences(first: Values, second: Values) -> list[str]:
    return [name for name in first | second if first.get(name) != second.get(name)]


def _metrics(path: Path, rank: str) -> Values:
    """A step that was reported twice counts as it was last."""
    found: Values = {}
    for line in path.read_text().splitlines():
        with contextlib.suppress(ValueError):  # a kill may have cut it short
            numbers = json.loads(line)
            step = int(numbers.pop("step", 0))
            found |= {f"{n} of step {step} on rank {rank}": repr(v) for n, v in numbers.items()}
    return found


def _leaves(value: Any, name: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, f"{name}[{key}]")
    else:
        yield name, json.dumps(value)


def _contents(name: str, path: Path) -> Values:
    """In parts, so that a part which depends on the clock can be told from the others."""
    found = {f"the file {name}": "written"}
    if zipfile.is_zipfile(path):  # as `torch.save` writes. Its pickle has paths and times
        with zipfile.ZipFile(path) as archive:
            members = (one for one in archive.infolist() if "/data/" in one.filename)
            sums = sorted(one.CRC for one in members)
        return found | {f"the tensors of {name}": f"checksum {zlib.crc32(repr(sums).encode()):08x}"}
    if path.stat().st_size <= _TEXT_BYTES:
        with contextlib.suppress(ValueError, csv.Error):
            text = path.read_text()
            if path.suffix == ".json":
                return found | dict(_leaves(json.loads(text), name))
            lines = text.splitlines()
            rows = csv.reader(lines) if path.suffix == ".csv" else ([line] for line in lines)
            return found | {
                f"line {number} of {name}" + f", column {column}" * (len(row) > 1): cell
                for number, row in enumerate(rows, 1)
                for column, cell in enumerate(row, 1)
            }
    total = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            total = zlib.crc32(block, total)
    return found | {f"the contents of {name}": f"checksum {total:08x}"}
