"""A run's folder: checkpoints, history and results, on a disk or in an object store."""
