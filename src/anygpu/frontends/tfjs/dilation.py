"""TensorFlow spells a dilated convolution as SpaceToBatchND, a plain convolution and BatchToSpaceND."""

from typing import Any

from anygpu.errors import UnsupportedError
from anygpu.frontends.common import batch_to_space, space_to_batch
from anygpu.frontends.program import Step
from anygpu.frontends.tfjs.flow import Flow
from anygpu.frontends.tfjs.graph import Edge, NodeDef
from anygpu.frontends.tfjs.program import step_of
from anygpu.frontends.tfjs.registry import OPERATORS
from anygpu.frontends.tfjs.values import Value
from anygpu.graph import Node, ir
from anygpu.graph.expr import Dim

_CONVOLUTIONS = ("Conv2D", "_FusedConv2D", "DepthwiseConv2dNative", "FusedDepthwiseConv2dNative")
_PLAIN = {"strides": (1, 1, 1, 1), "dilations": (1, 1, 1, 1), "padding": "VALID", "data_format": "NHWC"}


def as_dilated(flow: Flow, last: NodeDef) -> Step[Edge] | None:
    """One step for the three nodes that end in `last`, if they are that pattern."""
    if last.op != "BatchToSpaceND" or len(last.inputs) != 3:
        return None
    middle = flow.nodes[flow.source(last.inputs[0]).node]
    operator = OPERATORS.find(middle.op)
    if operator is None or middle.op not in _CONVOLUTIONS:
        return None
    try:
        keywords = operator.bind(middle)
    except UnsupportedError:
        return None
    first = flow.nodes[flow.source(middle.inputs[0]).node]
    is_plain = all(keywords.get(name, value) == value for name, value in _PLAIN.items())
    if first.op != "SpaceToBatchND" or len(first.inputs) != 3 or not is_plain:
        return None

    def trace(values: list[Any]) -> list[Value]:
        if not all(isinstance(value, Node) for value in values):
            raise UnsupportedError("its inputs cannot be lists, or complex.")
        x, block, pads, block_after, crops, w, *extras = values
        rates = [int(rate) for rate in ir.sizes_of(block)]
        per_channel = all(extra.ndim == 0 or extra.size == extra.shape[-1] for extra in extras)
        if len(rates) != 2 or rates != ir.sizes_of(block_after) or not per_channel or not pads.size == crops.size == 4:
            spread: list[Any] = operator.apply([space_to_batch(x, block, pads), w, *extras], keywords)
            return [batch_to_space(spread[0], block_after, crops)]
        # Padding that only feeds cells which are then cropped is left out.
        widths: list[Dim] = [
            pad - crop for pair in zip(ir.pairs_of(pads), ir.pairs_of(crops)) for pad, crop in zip(*pair, strict=True)
        ]
        padded = ir.pad(x, [(0, 0), (widths[0], widths[1]), (widths[2], widths[3]), (0, 0)])
        return operator.apply([padded, w, *extras], keywords | {"dilations": (1, *rates, 1)})

    inputs = [*first.inputs, *last.inputs[1:], *middle.inputs[1:]]
    return step_of(middle, [flow.source(edge) for edge in inputs], trace, [Edge(last.name)])
