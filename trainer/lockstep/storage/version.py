"""Tells one content of a stored file from another, without reading it."""

from dataclasses import dataclass, field
from typing import Any, Self


@dataclass(frozen=True)
class Version:
    """Two are equal if their size and tag are."""

    size: int
    tag: str
    modified: str = field(default="", compare=False)
    """Sorts by time. A store may round it in one answer and not in another."""

    @classmethod
    def of(cls, info: dict[str, Any]) -> Self:
        """From fsspec's details of a file, whose keys differ from store to store."""
        modified = info.get("mtime") or info.get("LastModified") or info.get("last_modified")
        tag = info.get("ETag") or info.get("etag") or modified
        return cls(info["size"], str(tag).strip('"'), str(modified))
