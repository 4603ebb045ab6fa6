"""Starts, watches and ends a worker's processes. `host` puts the parts together."""
