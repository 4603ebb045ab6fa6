"""A sketch of the loss over the run, small enough for the status."""

MAX_POINTS = 48

Curve = list[tuple[int, float]]


def extended(curve: Curve, step: int, loss: float) -> Curve:
    """Forgets steps that are being done again, and thins out where the points are densest."""
    points = [*(point for point in curve if point[0] < step), (step, loss)]
    if len(points) > MAX_POINTS:
        del points[
            min(range(1, len(points) - 1), key=lambda i: points[i + 1][0] - points[i - 1][0])
        ]
    return points
