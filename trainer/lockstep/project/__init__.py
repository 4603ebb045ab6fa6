"""Gives a worker its project: unpacks `spec.code` and installs `spec.requirements`."""
