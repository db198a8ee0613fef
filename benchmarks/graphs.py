"""The ONNX graphs that are built in code: single operators, and a style-transfer network."""

from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from benchmarks.cases import Array, Operator, Shape


class Builder:
    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self.inputs: list[ValueInfoProto] = []
        self.outputs: list[ValueInfoProto] = []

    def input(self, name: str, shape: Shape) -> str:
        self.inputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        return name

    def output(self, name: str, rank: int, element_type: int = TensorProto.FLOAT) -> None:
        self.outputs.append(helper.make_tensor_value_info(name, element_type, [None] * rank))

    def constant(self, value: Array) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(value, name))
        return name

    def node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def serialize(self, name: str) -> bytes:
        graph = helper.make_graph(self.nodes, name, self.inputs, self.outputs, self.constants)
        model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
        return bytes(model.SerializeToString())


def _operands(graph: Builder, case: Operator) -> list[str]:
    """Those after the first."""
    if case.op_type == "TopK":
        return [graph.constant(np.array([case.k], np.int64))]
    if case.axes:
        return [graph.constant(np.array(case.axes, np.int64))] if case.op_type == "ReduceSum" else []
    return [graph.input("weight", case.weight_shape) if case.weight_is_input else graph.constant(case.weight())]


def _attributes(case: Operator) -> dict[str, Any]:
    if case.is_convolution:
        sizes = {"strides": case.stride, "dilations": case.dilation}
        sizes |= {"output_padding": case.output_padding} if case.output_padding else {}
        axes = len(case.shape) - 2
        per_axis = {name: [size] * axes for name, size in sizes.items()}
        return {**per_axis, "pads": [case.padding] * 2 * axes, "group": case.groups}
    if case.op_type == "Softmax":
        return {"axis": case.axes[0]}
    return {"axes": list(case.axes)} if case.op_type in ("ReduceMean", "ReduceMax") else {}


def operator_graph(case: Operator, copies: int = 1) -> bytes:
    """The operator on inputs x0, x1 and so on. Copies of it with one input would be merged into one."""
    graph, rank = Builder(), len(case.shape)
    operands, attributes = _operands(graph, case), _attributes(case)
    for copy in range(copies):
        x = graph.input(f"x{copy}", case.shape)
        if case.is_convolution:
            # ONNX's convolutions are channels-first. An engine that computes channels-last cancels both transposes.
            x = graph.node("Transpose", x, perm=[0, rank - 1, *range(1, rank - 1)])
            x = graph.node(case.op_type, x, *operands, **attributes)
            graph.output(graph.node("Transpose", x, perm=[0, *range(2, rank), 1]), rank)
        else:
            graph.output(graph.node(case.op_type, x, *operands, **attributes), rank)
        if case.op_type == "TopK":
            graph.nodes[-1].output.append(f"indices_{copy}")
            graph.output(f"indices_{copy}", rank, TensorProto.INT64)
    return graph.serialize(case.name)


def style_graph(shape: Shape) -> bytes:
    """A narrow fast-style-transfer network with random weights. Its two 9x9 convolutions dominate."""
    graph, random = Builder(), np.random.default_rng(0)

    def filters(first: int, second: int, size: int) -> str:
        values = random.normal(0, (second * size * size) ** -0.5, (first, second, size, size))
        return graph.constant(values.astype(np.float32))

    def normalized(x: str, channels: int) -> str:
        scale = graph.constant(random.uniform(0.5, 1.5, channels).astype(np.float32))
        shift = graph.constant(random.uniform(-0.2, 0.2, channels).astype(np.float32))
        return graph.node("InstanceNormalization", x, scale, shift)

    def layer(x: str, before: int, after: int, size: int, stride: int = 1) -> str:
        margins = graph.constant(np.array([0, 0, size // 2, size // 2] * 2, np.int64))
        padded = graph.node("Pad", x, margins, mode="reflect")
        return normalized(graph.node("Conv", padded, filters(after, before, size), strides=[stride] * 2), after)

    x = graph.node("Relu", layer(graph.input("x", shape), 3, 4, 9))
    for channels in (4, 8):
        x = graph.node("Relu", layer(x, channels, 2 * channels, 3, stride=2))
    for _ in range(5):
        x = graph.node("Add", x, layer(graph.node("Relu", layer(x, 16, 16, 3)), 16, 16, 3))
    for channels in (8, 4):
        x = graph.node("ConvTranspose", x, filters(2 * channels, channels, 3), strides=[2, 2], pads=[0, 0, 1, 1])
        x = graph.node("Relu", normalized(x, channels))
    grey = graph.constant(np.array(127.5, np.float32))
    graph.output(graph.node("Add", graph.node("Mul", graph.node("Tanh", layer(x, 4, 3, 9)), grey), grey), 4)
    return graph.serialize("style")
