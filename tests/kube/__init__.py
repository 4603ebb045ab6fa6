"""A package, so that the API server stops after its last test."""
