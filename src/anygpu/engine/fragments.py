"""Runs a piece of graph that belongs to no model."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from anygpu import operations as ops
from anygpu.compiler import Signature
from anygpu.dtypes import Array
from anygpu.engine.gpu_engine import GpuEngine
from anygpu.expr import Guards
from anygpu.ir import Graph

if TYPE_CHECKING:
    from anygpu.runtime.player import Player


def played(engine: GpuEngine, function: Callable[..., ops.Tensor], feeds: Mapping[str, Array]) -> "Player":
    """A player that has run the function once on the engine's device, leaving the result there."""
    inputs = [ops.placeholder(name, array.shape, array.dtype, ops.Pin(None), None) for name, array in feeds.items()]
    signature = Signature({name: (array.shape, array.dtype) for name, array in feeds.items()}, Guards())
    _, player = engine.compile(Graph({"result": function(*inputs)}), signature)
    player.run(feeds, {}, keep=["result"])
    return player
