"""Samples the sweep's shapes. Sizes are log-uniform, and nothing here knows which of them anygpu is good at."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from random import Random
from typing import Literal

from benchmarks.cases import Operator, Shape

MOST_BYTES, MOST_FLOPS = 64 << 20, 20e9
# The largest tensor has between a quarter of one of these sizes and all of it. Without that most samples would be so
# small that every engine takes the time of an empty kernel, which hides cliffs.
_BANDS = [MOST_BYTES >> 2 * step for step in range(5)]


def _between(random: Random, least: int, most: int) -> int:
    return round(least * math.pow(most / least, random.random()))


def _size(random: Random, least: int, most: int) -> int:
    """Mostly what a designer would choose, a power of two or one and a half times one. A third are any number."""
    size = _between(random, least, most)
    if random.random() < 1 / 3:
        return size
    step = 1 << max(0, size.bit_length() - 2)
    return max(least, size // step * step)


def _picture(random: Random, axes: int, most: int) -> Shape:
    """A batch size and the spatial sizes."""
    batch, side = random.choice([1, 1, 1, 1, 2, 4, 8, 16]), _size(random, 7, most)
    if axes == 1:
        return batch, _size(random, 32, 128 * most)
    return batch, side, side if random.random() < 0.6 else _size(random, max(7, side // 2), 2 * side)


def _channels(random: Random, kind: str) -> tuple[int, int, int]:
    """The groups, and each one's inputs and outputs."""
    if kind == "depthwise":
        return _size(random, 8, 1536), 1, random.choice([1, 1, 1, 1, 2])
    if kind == "grouped":
        inputs = _size(random, 2, 128)
        return random.choice([2, 3, 4, 8, 16, 32]), inputs, random.choice([inputs, _size(random, 2, 128)])
    inputs = random.choice([1, 3, 4]) if random.random() < 0.15 else _size(random, 8, 1024)
    return 1, inputs, random.choice([1, 2, 3]) if random.random() < 0.1 else _size(random, 8, 1024)


def _convolution(axes: int, kinds: list[str], random: Random) -> Operator:
    groups, inputs, outputs = _channels(random, random.choice(kinds))
    if axes == 1:
        taps, stride = [random.choice([1, 3, 3, 3, 4, 5, 7, 10, 15, 31, 64])], random.choice([1, 1, 1, 2, 2, 4, 5])
    else:
        side = random.choice([1, 1, 2, 3, 3, 3, 3, 3, 5, 5, 7, 7, 9, 11, 13])
        taps, stride = random.choice([[side, side]] * 10 + [[1, side], [side, 1]]), random.choice([1, 1, 1, 1, 2, 2, 4])
    stride = min(stride, max(2, *taps))
    dilation = random.choice([1, 1, 1, 1, 1, 2, 4, 12]) if stride == 1 and max(taps) > 1 else 1
    padding = (min(taps) - 1) * dilation // 2 if random.random() < 0.8 else 0
    shape, weight_shape = (*_picture(random, axes, 640), groups * inputs), (groups * outputs, inputs, *taps)
    return Operator("", "Conv", shape, weight_shape, stride, padding, dilation=dilation, groups=groups)


def _transposed(axes: int, random: Random) -> Operator:
    groups, inputs, outputs = _channels(random, random.choice(["dense"] * 4 + ["grouped", "depthwise"]))
    filters = [(2, 2), (3, 2), (4, 2), (4, 2), (3, 1), (5, 2), (4, 4), (8, 4), (7, 3), (16, 8)]
    side, stride = random.choice(filters + [(10, 5), (16, 8), (11, 5)] * (axes == 1))
    # Either the output is `stride` times the input, or nothing is cropped.
    padding, extra = ((side - stride + 1) // 2, (side - stride) % 2) if random.random() < 0.75 else (0, 0)
    shape, weight_shape = (*_picture(random, axes, 256), groups * inputs), (groups * inputs, outputs, *[side] * axes)
    return Operator("", "ConvTranspose", shape, weight_shape, stride, padding, extra, groups=groups)


def _matmul(random: Random) -> Operator:
    kind = random.choice(["plain", "plain", "batched", "batched", "vector", "few rows", "few columns", "deep"])
    rows, depth, columns = (_size(random, 32, 4096) for _ in range(3))
    if kind == "batched":
        batch, rows, depth, columns = _size(random, 2, 256), *(_size(random, 4, 1024) for _ in range(3))
        return Operator("", "MatMul", (batch, rows, depth), (batch, depth, columns), weight_is_input=True)
    if kind in ("vector", "few rows"):
        rows, columns = 1 if kind == "vector" else _size(random, 2, 16), _size(random, 128, 50000)
    elif kind == "few columns":
        rows, columns = _size(random, 256, 100000), _size(random, 1, 16)
    elif kind == "deep":
        rows, depth, columns = _size(random, 4, 128), _size(random, 4096, 100000), _size(random, 4, 128)
    return Operator("", "MatMul", (rows, depth), (depth, columns), weight_is_input=random.random() < 0.25)


def _tensor(random: Random, rank: int) -> Shape:
    return tuple(_size(random, 2, {2: 65536, 3: 2048, 4: 256}[rank]) for _ in range(rank))


def _reduction(random: Random) -> Operator:
    kinds: list[Literal["ReduceSum", "ReduceMean", "ReduceMax"]] = ["ReduceSum", "ReduceMean", "ReduceMax"]
    choices = [(2, (0,)), (2, (1,)), (2, (0, 1)), (3, (0,)), (3, (1,)), (3, (2,)), (3, (0, 2))]
    rank, axes = random.choice([*choices, (4, (1,)), (4, (1, 2)), (4, (2, 3)), (4, (0, 2, 3))])
    return Operator("", random.choice(kinds), _tensor(random, rank), axes=axes)


def _softmax(random: Random) -> Operator:
    if random.random() < 0.7:
        return Operator("", "Softmax", (_size(random, 1, 65536), _size(random, 2, 150000)), axes=(1,))
    rank = random.choice([3, 4])
    return Operator("", "Softmax", _tensor(random, rank), axes=(random.randrange(rank - 1),))


def _top_k(random: Random) -> Operator:
    length = _size(random, 16, 1 << 22)
    k = _size(random, 1, 64) if random.random() < 0.6 else _size(random, 100, 10000)
    return Operator("", "TopK", (1 if random.random() < 0.3 else _size(random, 2, 8192), length), k=k)


FAMILIES: dict[str, Callable[[Random], Operator]] = {
    "conv2d": partial(_convolution, 2, ["dense"]),
    "conv2d_grouped": partial(_convolution, 2, ["grouped", "depthwise"]),
    "conv1d": partial(_convolution, 1, ["dense", "dense", "dense", "grouped", "depthwise"]),
    "convT2d": partial(_transposed, 2),
    "convT1d": partial(_transposed, 1),
    "matmul": _matmul,
    "reduction": _reduction,
    "softmax": _softmax,
    "topk": _top_k,
}
# Families take turns, so that a sweep that is cut short is still a fair sample. The most varied have two.
_TURNS = (*FAMILIES, "conv2d", "matmul", "reduction")


def output_elements_and_flops(case: Operator) -> tuple[int, int]:
    """For an operator without weights, the input's size bounds both."""
    elements, weights = math.prod(case.shape), math.prod(case.weight_shape)
    if case.op_type == "MatMul":
        return elements // case.shape[-1] * case.weight_shape[-1], 2 * elements * case.weight_shape[-1]
    if not case.is_convolution:
        return elements, elements
    sizes, margin = zip(case.shape[1:-1], case.spans), 2 * case.padding
    if case.op_type == "Conv":
        pixels = case.shape[0] * math.prod((size + margin - span) // case.stride + 1 for size, span in sizes)
        return pixels * case.weight_shape[0], 2 * pixels * weights
    pixels = math.prod((size - 1) * case.stride + span - margin + case.output_padding for size, span in sizes)
    return case.shape[0] * pixels * case.weight_shape[1] * case.groups, 2 * elements // case.shape[-1] * weights


def _fits(case: Operator, band: int) -> bool:
    if case.op_type == "Conv" and any(size < span for size, span in zip(case.shape[1:], case.spans)):
        return False
    outputs, flops = output_elements_and_flops(case)
    largest = 4 * max(math.prod(case.shape), math.prod(case.weight_shape), outputs)
    return band // 4 < largest <= band and flops <= MOST_FLOPS and 2 * case.k <= case.shape[-1] + 1


def family_of(name: str) -> str:
    return name.rpartition("-")[0]


def draw(seed: int, count: int) -> list[Operator]:
    """A shape depends only on the seed and its number, which ends its name."""
    cases = []
    for number in range(count):
        family, random = _TURNS[number % len(_TURNS)], Random(f"{seed}/{number}")
        band = random.choice(_BANDS)
        while not _fits(case := FAMILIES[family](random), band):
            pass
        cases.append(replace(case, name=f"{family}-{number}"))
    return cases
