"""What this device reaches at best, measured with anygpu's own kernels."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from anygpu.compiler import Signature
from anygpu.graph import Graph, Node, ir
from anygpu.graph.expr import Guards
from anygpu.runtime import Device
from anygpu.runtime.engine import GpuEngine
from anygpu.runtime.timing import sample_whole

# The largest product is the one that takes about this many seconds.
_PRODUCT_SECONDS = 0.004


@dataclass(frozen=True)
class Ceilings:
    flops_per_s: float
    bytes_per_s: float
    # What a dispatch takes when it has nothing to do but wait for the one before.
    dispatch_ms: float


_measured: dict[Device, Ceilings] = {}


def ceilings(engine: GpuEngine) -> Ceilings:
    """Measured once a process."""
    device = engine.gpu.description
    if device not in _measured:
        side = 1024 if device.is_hardware else 256
        flops = 2 * side**3 / _seconds(engine, _square, side)
        if (larger := min(4096, 2 ** round(math.log2(flops * _PRODUCT_SECONDS / 2) / 3))) > side:
            flops = max(flops, 2 * larger**3 / _seconds(engine, _square, larger))
        side = 4096 if device.is_hardware else 1024
        bandwidth = 8 * side**2 / _seconds(engine, _shift, side)
        _measured[device] = Ceilings(flops, bandwidth, 1e3 * _seconds(engine, _shift, 2))
    return _measured[device]


def _square(x: Node) -> Node:
    return ir.matmul(x, x)


def _shift(x: Node) -> Node:
    return x + 1


def _seconds(engine: GpuEngine, function: Callable[[Node], Node], side: int) -> float:
    x = np.ones((side, side), np.float32)
    graph = Graph({"result": function(ir.placeholder("x", x.shape, x.dtype, ir.Pin(None), None))})
    _, executor = engine.compile(graph, Signature({"x": (x.shape, x.dtype)}, Guards()))
    executor.run({"x": x}, {}, keep=["result"])
    # Long enough for an idle GPU to raise its clock.
    return min(sample_whole(engine.gpu, executor.replay.commands, 0.15))
