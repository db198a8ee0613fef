"""What the primitives for pictures and boxes mean, in NumPy."""

import numpy as np

from anygpu.graph import Node
from anygpu.graph.dtypes import FLOAT32, Array


def rotation(node: Node, shape: tuple[int, ...], terms: Array) -> Array:
    """The whole (y, x) that each pixel of a turned picture comes from."""
    cos, sin = terms.astype(np.float64).sum(1)
    pivot_y, pivot_x = node.attrs["pivot"]
    y, x = np.arange(shape[1])[:, None] - pivot_y, np.arange(shape[2]) - pivot_x
    return _nearest(np.stack([x * sin + y * cos + pivot_y, x * cos - y * sin + pivot_x], -1))[None]


def _nearest(points: Array) -> Array:
    """Halves round up. Adding 0.5 first would itself round."""
    below = np.floor(points)
    return np.asarray(below + (points - below >= 0.5))


def sample(node: Node, shape: tuple[int, ...], images: Array, which: Array, points: Array, fill: Array) -> Array:
    batch, height, width, _ = images.shape
    pictures = np.clip(which, 0, batch - 1)[:, None, None]
    points = np.where(np.abs(points) < 2**24, points, -2)

    def pixel(y: Array, x: Array) -> Array:
        inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        values = images[pictures, np.clip(y, 0, height - 1).astype(int), np.clip(x, 0, width - 1).astype(int)]
        return np.where(inside[..., None], values, fill)

    def between(a: Array, b: Array, part: Array) -> Array:
        return np.where(part[..., None] > 0, a + (b - a) * part[..., None], a)

    if node.attrs["method"] == "nearest":
        return pixel(*np.moveaxis(_nearest(points), -1, 0))
    (y, x), (down, across) = (np.moveaxis(part, -1, 0) for part in (np.floor(points), points - np.floor(points)))
    upper, lower = (between(pixel(row, x), pixel(row, x + 1), across) for row in (y, y + 1))
    return between(upper, lower, down)


def suppress(
    node: Node, shape: tuple[int, ...], boxes: Array, scores: Array, most_overlap: Array, least: Array, sigma: Array
) -> Array:
    table = np.zeros(shape, FLOAT32)
    too_close = np.greater_equal if node.attrs["suppress_equal"] else np.greater
    for row in np.ndindex(shape[:-2]):
        alive = np.flatnonzero(scores[row] > least)
        remaining, count = scores[row][alive], 0
        while alive.size and count < shape[-2] - 1:
            best = remaining.argmax()
            table[row][count] = alive[best], remaining[best]
            overlaps = _overlaps(boxes[row][alive], best)
            if sigma > 0:
                remaining = remaining * np.exp(-0.5 / sigma * overlaps * overlaps)
            kept = ~too_close(overlaps, most_overlap) & (remaining > least)
            kept[best] = False
            alive, remaining, count = alive[kept], remaining[kept], count + 1
        table[row][-1, 0] = count
    return table


def _overlaps(boxes: Array, chosen: np.intp) -> Array:
    """Each box's intersection over union with the chosen one."""
    low, high = np.minimum(boxes[:, :2], boxes[:, 2:]), np.maximum(boxes[:, :2], boxes[:, 2:])
    areas = (high - low).prod(1)
    common = np.maximum(np.minimum(high, high[chosen]) - np.maximum(low, low[chosen]), 0).prod(1)
    return np.where(common > 0, common / (areas + areas[chosen] - common), 0)
