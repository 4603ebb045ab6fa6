"""The names of a checkpoint's files, which ranks write and read, and agents only move."""

FORMAT_VERSION = 3
MANIFEST = "manifest.json"
CHUNKS = "chunks.bin"
FROZEN = "frozen"
"""A folder beside `checkpoints/`, for the weights that all of them share."""

# In formats 1 and 2: a recipe's, a script's and a sharded script's.
SKELETON = "skeleton.pt"
SCRIPT_STATE = "state.pt"
SCRIPT_SHARD = "state.bin"

STATE_FILES = CHUNKS, SKELETON, SCRIPT_STATE, SCRIPT_SHARD
"""What each format writes just before its manifest."""


def part_path(checkpoint: str, shard: int) -> str:
    return f"{checkpoint}/part-{shard:05}"
