"""The formats of a project on its way to a worker: its archive and its installed packages."""

import base64
import hashlib
import os
import zipfile
import zlib
from pathlib import Path
from typing import Self

from pydantic import Field

from lockstep_api.base import Record
from lockstep_api.spec import Code, Spec

# A recipe's requirements share an interpreter with Lockstep's trainer, and must not break it.
TRAINER_BOUNDS = ("torch>=2.11", "pydantic>=2.12", "numpy>=1.26", "fsspec>=2024.6", "psutil>=6")
# Pins travel in a termination message. A pod's containers share 12 KiB for these.
MAX_PINS_BYTES = 3000
_PINS_PREFIX = "pins:"


class Setup(Record):
    """What a pod unpacks and installs before its trainer starts."""

    code: Code | None = None
    requirements: list[str] | None = None
    constraints: list[str] = Field(default=[])

    @classmethod
    def of(cls, spec: Spec) -> Self:
        constraints = list(TRAINER_BOUNDS) if spec.train else []
        return cls(code=spec.code, requirements=spec.requirements, constraints=constraints)


def archive_name(code: Code) -> str:
    """In the run's folder."""
    return f"code/{code.sha256}.zip"


def checksum(archive: Path) -> str:
    with archive.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def unpack(archive: Path, folder: Path) -> None:
    """Every file is executable, as those of `spec.files` are."""
    with zipfile.ZipFile(archive) as members:
        for member in members.infolist():
            os.chmod(members.extract(member, folder), 0o755)


def encode_pins(pins: list[str]) -> str:
    return _PINS_PREFIX + base64.b85encode(zlib.compress("\n".join(pins).encode(), 9)).decode()


def decode_pins(message: str) -> list[str] | None:
    if not message.startswith(_PINS_PREFIX):
        return None
    try:
        data = base64.b85decode(message.removeprefix(_PINS_PREFIX))
        stream = zlib.decompressobj()
        pins = stream.decompress(data, 32 * MAX_PINS_BYTES).decode().splitlines()
        return pins if stream.eof else None  # the kubelet may have cut the message
    except (ValueError, zlib.error):
        return None
