"""A round's process group: one that can be formed, aborted and formed again in one process."""
