"""Draws loss curves in a terminal."""

import itertools
from collections.abc import Mapping

import plotille

Curve = list[tuple[int, float]]

_HEIGHT = 8
_MARGIN = 12
_MAX_POINTS = 400


def losses(curves: Mapping[str, Curve], width: int) -> str:
    """Each by its marker, which is one character, or empty for a curve that is alone."""
    steps, values = zip(*itertools.chain(*curves.values()), strict=True)
    first, last, low, high = min(steps), max(steps), min(values), max(values)
    across, up = last - first or 1, high / 2 - low / 2 or 1
    canvas = plotille.Canvas(
        max(width - _MARGIN, 10), _HEIGHT * min(len(curves), 2), 0, 0, 1.001, 1.001
    )
    for turn, (marker, curve) in enumerate(curves.items()):
        some = [*curve[: -1 : len(curve) // _MAX_POINTS + 1], *curve[-1:]]
        points = [((step - first) / across, (loss / 2 - low / 2) / up) for step, loss in some]
        for start, end in itertools.pairwise(points):
            canvas.line(*start, *end)
        # At other places on each, so that curves that lie together do not hide each other's.
        for third in range(3) if marker and points else ():
            place = (third + (turn + 1) / len(curves)) / 3
            canvas.point(*points[round(place * (len(points) - 1))], marker=marker)
    rows = canvas.plot().split("\n")
    labels = {0: f"{high:.3g}", len(rows) // 2 - 1: "loss", len(rows) - 1: f"{low:.3g}"}
    lines = [f"{labels.get(number, ''):>9} │{row}" for number, row in enumerate(rows)]
    left = f"step {first}"
    return "\n".join([*lines, f"{'':11}{left}{last:>{max(width - _MARGIN - len(left), 1)}}"])
