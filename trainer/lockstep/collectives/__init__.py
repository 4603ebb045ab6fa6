"""A process group that can be formed, aborted and formed again in one process."""
