"""Layers that work across ranks."""
