"""Lets a worker's command find the job's project, and the packages that were installed for it."""

import os
from collections.abc import Mapping
from pathlib import Path


def search_paths(
    environment: Mapping[str, str], sources: Path | None, packages: Path | None
) -> dict[str, str]:
    """PYTHONPATH and PATH, with the project and the packages installed for it in front.

    The image's other programs name its own interpreter, so PATH alone would not do.
    """
    first = {
        "PYTHONPATH": [sources, packages and packages / "site-packages"],
        "PATH": [packages and packages / "bin"],
    }
    return {
        name: os.pathsep.join(str(path) for path in (*paths, environment.get(name)) if path)
        for name, paths in first.items()
        if any(paths)
    }
