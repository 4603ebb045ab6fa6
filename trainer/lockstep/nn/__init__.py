"""Layers that work across ranks."""

from lockstep.nn.margin_head import ShardedMarginHead
from lockstep.nn.margins import ArcFace, CosFace, MagFace

__all__ = ["ArcFace", "CosFace", "MagFace", "ShardedMarginHead"]
