"""Points downloads of models and packages at a claim, where the next pod finds them."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

CHOSEN = Path("/lockstep/cache")
"""Where a job may mount a claim for the purpose."""
ON_STORAGE = Path("/lockstep/storage-cache")
"""Otherwise, a folder of the claim that is the job's storage."""
FOLDER_ON_STORAGE = ".lockstep-cache"

# Checkpoints come first. Storage gets a cache only with this much room, or half the pod's disk's.
_ROOMY_BYTES = 100 * 2**30
# Each tool's variable, its folder under ~/.cache, and the other variables that move that.
_TOOLS = (
    ("HF_HUB_CACHE", "huggingface/hub", ("HF_HOME", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE")),
    ("HF_DATASETS_CACHE", "huggingface/datasets", ("HF_HOME",)),
    ("TORCH_HOME", "torch", ()),
    ("PIP_CACHE_DIR", "pip", ()),
)


def _folder() -> Path | None:
    """One for each user, since the images of a namespace's jobs need not have the same."""
    with contextlib.suppress(OSError):
        root = CHOSEN if CHOSEN.is_dir() else ON_STORAGE
        own = root / f"user-{os.getuid()}"
        room = shutil.disk_usage(root).free
        needed = min(_ROOMY_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 2)
        if root == CHOSEN or own.is_dir() or room >= needed:
            own.mkdir(exist_ok=True)
            return own
    return None


def variables(environment: Mapping[str, str]) -> dict[str, str]:
    """None for a tool whose cache the job has placed itself, or whose image brings one."""
    if "XDG_CACHE_HOME" in environment or (folder := _folder()) is None:
        return {}
    return {
        name: str(folder / path)
        for name, path, others in _TOOLS
        if environment.keys().isdisjoint([name, *others])
        if not os.path.exists(os.path.expanduser(f"~/.cache/{path}"))
    }
