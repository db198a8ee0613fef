"""Runs a piece of graph that belongs to no model."""

from collections.abc import Callable, Mapping

from anygpu.compiler import Signature
from anygpu.graph import Graph, Node, ir
from anygpu.graph.dtypes import Array
from anygpu.graph.expr import Guards
from anygpu.runtime.engine.gpu_engine import GpuEngine
from anygpu.runtime.executor import Executor


def executed(engine: GpuEngine, function: Callable[..., Node], feeds: Mapping[str, Array]) -> Executor:
    """An executor that has run the function once on the engine's device, leaving the result there."""
    inputs = [ir.placeholder(name, array.shape, array.dtype, ir.Pin(None), None) for name, array in feeds.items()]
    signature = Signature({name: (array.shape, array.dtype) for name, array in feeds.items()}, Guards())
    _, executor = engine.compile(Graph({"result": function(*inputs)}), signature)
    executor.run(feeds, {}, keep=["result"])
    return executor
