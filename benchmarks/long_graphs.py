"""Graphs of any length, each of a shape that could make a compiler slow. Values stay near 1 however long they are."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from onnx import TensorProto, helper

from benchmarks.cases import Array
from benchmarks.graphs import Builder

# Every graph has one input, "x".
SHAPE = (1, 4, 4, 8)
WIDTH = SHAPE[-1]


class _Graph(Builder):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.count, self.random = count, np.random.default_rng(0)

    def turns(self) -> Iterator[int]:
        """Counts until the graph is long enough."""
        turn = 0
        while len(self.nodes) < self.count:
            yield turn
            turn += 1

    def weight(self, *shape: int, spread: float = 0.05, centre: float = 0) -> str:
        return self.constant(self.random.normal(centre, spread, shape).astype(np.float32))

    def integers(self, *values: int) -> str:
        return self.constant(np.array(values, np.int64))


def _elementwise(graph: _Graph, x: str) -> list[str]:
    half = graph.constant(np.array(0.5, np.float32))
    for _ in graph.turns():
        halved = graph.node("Mul", x, half)
        x = graph.node("Sub", graph.node("Add", halved, halved), graph.weight(WIDTH))
        x = graph.node("Neg", x)
    return [x]


def _scales(graph: _Graph, x: str) -> list[str]:
    """These factors do not round, so it makes no difference how a driver regroups them."""
    factors = [graph.constant(np.array(factor, np.float32)) for factor in (4, -0.5, 0.25, 2)]
    for turn in graph.turns():
        x = graph.node("Mul", x, factors[turn % len(factors)])
    return [x]


def _layers(count: int) -> Iterator[tuple[Array, Array]]:
    """The weights and biases of a residual perceptron, which has four nodes a layer."""
    random = np.random.default_rng(0)
    for _ in range(count // 4):
        values = random.normal(0, 0.002, (WIDTH + 1, WIDTH)).astype(np.float32)
        yield values[:-1], values[-1]


def _perceptron(graph: _Graph, x: str) -> list[str]:
    for weights, bias in _layers(graph.count):
        product = graph.node("MatMul", x, graph.constant(weights))
        x = graph.node("Add", x, graph.node("Tanh", graph.node("Add", product, graph.constant(bias))))
    return [x]


def _convolutions(graph: _Graph, x: str) -> list[str]:
    for _ in graph.turns():
        y = graph.node("Conv", x, graph.weight(4, 4, 3, 3, spread=0.002), pads=[1] * 4)
        y = graph.node("BatchNormalization", y, *(graph.weight(4, spread=0.002, centre=c) for c in (1, 0, 0, 1)))
        x = graph.node("Add", x, graph.node("Tanh", y))
    return [x]


def _transformer(graph: _Graph, x: str) -> list[str]:
    def dense(x: str, spread: float) -> str:
        return graph.node(
            "Add", graph.node("MatMul", x, graph.weight(WIDTH, WIDTH, spread=spread)), graph.weight(WIDTH)
        )

    def normalised(x: str) -> str:
        return graph.node("LayerNormalization", x, graph.weight(WIDTH, centre=1), graph.weight(WIDTH))

    heads, rows, scale = graph.integers(1, 16, 2, 4), graph.integers(*SHAPE), graph.weight(centre=0.5)
    for _ in graph.turns():
        y = normalised(x)
        query, key, value = (
            graph.node("Transpose", graph.node("Reshape", dense(y, 0.3), heads), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        weights = graph.node("Softmax", graph.node("Mul", graph.node("MatMul", query, key), scale))
        y = graph.node("Transpose", graph.node("MatMul", weights, value), perm=[0, 2, 1, 3])
        x = graph.node("Add", x, dense(graph.node("Reshape", y, rows), 0.01))
        x = graph.node("Add", x, dense(graph.node("Relu", dense(normalised(x), 0.3)), 0.01))
    return [x]


def _branches(graph: _Graph, x: str) -> list[str]:
    def branch() -> str:
        y = graph.node("Tanh", graph.node("MatMul", x, graph.weight(WIDTH, WIDTH)))
        return graph.node("Transpose", graph.node("Mul", y, y), perm=[0, 2, 1, 3])

    return [branch() for _ in graph.turns()]


def _joined_by_concat(graph: _Graph, x: str) -> list[str]:
    return [graph.node("Concat", *_branches(graph, x), axis=0)]


def _joined_by_sum(graph: _Graph, x: str) -> list[str]:
    return [graph.node("Sum", *_branches(graph, x))]


def _views(graph: _Graph, x: str) -> list[str]:
    shapes = graph.integers(2, 8, 2, 4), graph.integers(*SHAPE)
    for turn in graph.turns():
        x = graph.node("Reshape", graph.node("Transpose", x, perm=[0, 3, 1, 2]), shapes[turn % 2])
    return [x]


def _sinking_transpose(graph: _Graph, x: str) -> list[str]:
    return _elementwise(graph, graph.node("Transpose", x, perm=[0, 2, 1, 3]))


def _small_constants(graph: _Graph, x: str) -> list[str]:
    return [graph.node("Add", x, *_elementwise(graph, graph.weight(WIDTH)))]


def _large_constants(graph: _Graph, x: str) -> list[str]:
    """These are too large to fold as they are made."""
    weights = graph.weight(WIDTH, 1024)
    for _ in graph.turns():
        weights = graph.node("Mul", weights, graph.weight(spread=0.01, centre=1))
    return [graph.node("MatMul", x, weights)]


def _shared_constants(graph: _Graph, x: str) -> list[str]:
    """Each link of the chain is a weight too."""
    table = graph.weight(40, *SHAPE[1:], spread=0.002)
    for _ in graph.turns():
        x = graph.node(
            "Add", x, table := graph.node("Neg", graph.node("Mul", table, graph.weight(spread=0.01, centre=1)))
        )
    return [x]


def _lookups(graph: _Graph, x: str) -> list[str]:
    places = graph.node("ArgMax", x, axis=-1, keepdims=0)
    for _ in graph.turns():
        x = graph.node("Add", x, graph.node("Gather", graph.weight(WIDTH, WIDTH), places))
    return [x]


def _conditions(graph: _Graph, x: str) -> list[str]:
    """A node in a branch counts too."""
    least = graph.weight()
    for turn in range(graph.count // 6):
        test = graph.node("Greater", graph.node("ReduceMax", x, keepdims=0), least)
        sides = {}
        for side, op_type in (("then_branch", "Neg"), ("else_branch", "Abs")):
            result = helper.make_tensor_value_info(f"{side}_{turn}", TensorProto.FLOAT, None)
            sides[side] = helper.make_graph([helper.make_node(op_type, [x], [result.name])], side, [], [result])
        x = graph.node("Add", graph.node("If", test, **sides), graph.weight(WIDTH))
    return [x]


def _onnx(build: Callable[[_Graph, str], list[str]]) -> Callable[[int, Path], Path]:
    def write(count: int, folder: Path) -> Path:
        graph = _Graph(count)
        for name in build(graph, graph.input("x", SHAPE)):
            graph.output(name, len(SHAPE))
        (path := folder / f"{count}.onnx").write_bytes(graph.serialize("long"))
        return path

    return write


def _tfjs_perceptron(count: int, folder: Path) -> Path:
    shape = {"shape": {"dim": [{"size": str(size)} for size in SHAPE]}}
    nodes = [{"name": "x", "op": "Placeholder", "attr": {"dtype": {"type": "DT_FLOAT"}, "shape": shape}}]
    stored: dict[str, Array] = {}

    def node(op: str, *inputs: str) -> str:
        nodes.append({"name": (name := f"{op}_{len(nodes)}"), "op": op, "input": inputs})
        return name

    def constant(value: Array) -> str:
        stored[name := node("Const")] = value
        return name

    x = "x"
    for weights, bias in _layers(count):
        x = node("AddV2", x, node("Tanh", node("BiasAdd", node("BatchMatMulV2", x, constant(weights)), constant(bias))))
    entries = [{"name": name, "dtype": "float32", "shape": value.shape} for name, value in stored.items()]
    manifest = [{"paths": [f"{count}.bin"], "weights": entries}]
    document = {"format": "graph-model", "modelTopology": {"node": nodes}, "weightsManifest": manifest}
    (folder / f"{count}.bin").write_bytes(b"".join(value.tobytes() for value in stored.values()))
    (path := folder / f"{count}.json").write_text(json.dumps(document), encoding="utf-8")
    return path


def _tflite_perceptron(count: int, folder: Path) -> Path:
    graph = schema.SubGraphT(tensors=[schema.TensorT(name="x", shape=SHAPE)], inputs=[0], operators=[])
    model = schema.ModelT(version=3, subgraphs=[graph], buffers=[schema.BufferT()])
    names = ["BATCH_MATMUL", "ADD", "TANH"]
    codes = [getattr(schema.BuiltinOperator, name) for name in names]
    model.operatorCodes = [schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code) for code in codes]

    def tensor(shape: tuple[int, ...], buffer: int = 0) -> int:
        graph.tensors.append(schema.TensorT(name=f"t{len(graph.tensors)}", shape=shape, buffer=buffer))
        return len(graph.tensors) - 1

    def node(name: str, *inputs: int) -> int:
        graph.outputs = [result := tensor(SHAPE)]
        graph.operators.append(schema.OperatorT(opcodeIndex=names.index(name), inputs=inputs, outputs=[result]))
        return result

    def constant(value: Array) -> int:
        model.buffers.append(schema.BufferT(data=np.frombuffer(value.tobytes(), np.uint8)))
        return tensor(value.shape, len(model.buffers) - 1)

    x = 0
    for weights, bias in _layers(count):
        x = node("ADD", x, node("TANH", node("ADD", node("BATCH_MATMUL", x, constant(weights)), constant(bias))))
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    (path := folder / f"{count}.tflite").write_bytes(builder.Output())
    return path


# Each writes a model of about that many nodes into a folder.
KINDS: dict[str, Callable[[int, Path], Path]] = {
    "elementwise": _onnx(_elementwise),
    "scales": _onnx(_scales),
    "perceptron": _onnx(_perceptron),
    "perceptron-tfjs": _tfjs_perceptron,
    "perceptron-tflite": _tflite_perceptron,
    "convolutions": _onnx(_convolutions),
    "transformer": _onnx(_transformer),
    "concat": _onnx(_joined_by_concat),
    "sum": _onnx(_joined_by_sum),
    "outputs": _onnx(_branches),
    "views": _onnx(_views),
    "sinking-transpose": _onnx(_sinking_transpose),
    "small-constants": _onnx(_small_constants),
    "large-constants": _onnx(_large_constants),
    "shared-constants": _onnx(_shared_constants),
    "lookups": _onnx(_lookups),
    "conditions": _onnx(_conditions),
}


def onnx_twin(kind: str, count: int, folder: Path) -> Path:
    """The same network in ONNX, for ONNX Runtime to check against."""
    return KINDS[kind.removesuffix("-tfjs").removesuffix("-tflite")](count, folder)
