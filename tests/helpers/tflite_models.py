"""Builds small TFLite models, and compares anygpu's results for them with LiteRT's."""

import os
from dataclasses import dataclass, field

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import anygpu

SAME, VALID = 0, 1
NONE, RELU, RELU_N1_TO_1, RELU6, TANH = range(5)
_FIRST_VERSIONS = {"BROADCAST_TO": 2}
ALL_ON_GPU = os.environ.get("ANYGPU_ALL_ON_GPU") == "1"


@dataclass(eq=False)
class Value:
    """A tensor of a model. Its role is input, constant, variable or result."""

    role: str
    type: str
    shape: tuple = ()
    array: np.ndarray | None = None
    scale: object = None
    zero: object = 0
    axis: int = 0
    name: str | None = None
    # Other fields of the schema's table.
    extra: dict = field(default_factory=dict)


def fed(array, **more):
    array = np.asarray(array)
    return Value("input", array.dtype.name, array.shape, array, **more)


def stored(array, **more):
    array = np.asarray(array)
    return Value("constant", array.dtype.name, array.shape, array, **more)


def variable(*shape, type="float32", **more):
    return Value("variable", type, shape, **more)


def result(type="float32", shape=(), **more):
    return Value("result", type, shape, **more)


def options(kind, **fields):
    table = getattr(schema, f"{kind}OptionsT")()
    for name, value in fields.items():
        name = "fusedActivationFunction" if name == "activation" else name
        assert hasattr(table, name), name
        setattr(table, name, value)
    return table


class Random:
    def __init__(self, seed):
        self.generator = np.random.default_rng(seed)

    def floats(self, *shape, low=-2.0, high=2.0):
        return self.generator.uniform(low, high, shape).astype(np.float32)

    def integers(self, *shape, low=-9, high=10, dtype=np.int32):
        return self.generator.integers(low, high, shape).astype(dtype)

    def booleans(self, *shape):
        return self.generator.random(shape) < 0.5

    def quantised(self, *shape, dtype=np.int8):
        return self.integers(
            *shape, low=max(np.iinfo(dtype).min, -np.iinfo(dtype).max), high=np.iinfo(dtype).max, dtype=dtype
        )


def _as_value(operand):
    """Plain arrays are constants, and plain numbers are int32 or float32 ones."""
    if operand is None or isinstance(operand, Value):
        return operand
    if isinstance(operand, np.ndarray | np.generic):
        return stored(operand)
    array = np.asarray(operand)
    return stored(array.astype({"f": np.float32, "i": np.int32, "b": np.bool_}[array.dtype.kind]))


class Graph:
    def __init__(self, inputs=None):
        self.calls, self.inputs, self.outputs = [], inputs, None

    def add(self, operator, inputs, table=None, out=None):
        """`table` is an options table, or a custom operator's bytes. `out` is a result, a type, or a list of those."""
        inputs = [_as_value(operand) for operand in inputs]
        listed = out if isinstance(out, list) else [out or inputs[0].type]
        outputs = [result(entry) if isinstance(entry, str) else entry for entry in listed]
        self.calls.append((operator, inputs, outputs, table))
        return outputs if isinstance(out, list) else outputs[0]

    def returning(self, *outputs):
        self.outputs = list(outputs)
        return self

    def values(self):
        used = [value for _, inputs, outputs, _ in self.calls for value in (*inputs, *outputs) if value is not None]
        return list(dict.fromkeys([*(self.inputs or ()), *used, *(self.outputs or ())]))

    def parameters(self):
        return self.inputs or [value for value in self.values() if value.role == "input"]

    def results(self):
        return self.calls[-1][2] if self.outputs is None else self.outputs


def _tensor(value, name, model):
    tensor = schema.TensorT()
    tensor.name, tensor.shape = value.name or name, list(value.shape)
    tensor.type, tensor.isVariable = getattr(schema.TensorType, value.type.upper()), value.role == "variable"
    if value.role == "constant":
        tensor.buffer = len(model.buffers)
        model.buffers.append(schema.BufferT(data=np.frombuffer(value.array.tobytes(), np.uint8)))
    if value.scale is not None:
        scales = np.atleast_1d(value.scale)
        tensor.quantization = schema.QuantizationParametersT(
            scale=scales.tolist(),
            zeroPoint=np.broadcast_to(value.zero, scales.shape).tolist(),
            quantizedDimension=value.axis,
        )
    for key, entry in value.extra.items():
        setattr(tensor, key, entry)
    return tensor


def _operator(name, inputs, outputs, table, places, model):
    code = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
    custom = name if code == schema.BuiltinOperator.CUSTOM else None
    call = schema.OperatorT(opcodeIndex=len(model.operatorCodes))
    model.operatorCodes.append(
        schema.OperatorCodeT(
            deprecatedBuiltinCode=min(code, 127),
            builtinCode=code,
            customCode=custom,
            version=_FIRST_VERSIONS.get(name, 1),
        )
    )
    call.inputs, call.outputs = ([places.get(value, -1) for value in group] for group in (inputs, outputs))
    if isinstance(table, bytes):
        call.customOptions = list(table)
    elif table is not None:
        kind = type(table).__name__.removesuffix("T")
        if hasattr(schema.BuiltinOptions, kind):
            call.builtinOptionsType, call.builtinOptions = getattr(schema.BuiltinOptions, kind), table
        else:
            call.builtinOptions2Type, call.builtinOptions2 = getattr(schema.BuiltinOptions2, kind), table
    return call


def build(*graphs, signatures=()):
    """A model as the schema's objects. A signature is its key, its graph's position, and its two maps of names."""
    model = schema.ModelT(version=3, operatorCodes=[], subgraphs=[], buffers=[schema.BufferT()], signatureDefs=[])
    for number, graph in enumerate(graphs):
        places = {value: index for index, value in enumerate(graph.values())}
        model.subgraphs.append(
            schema.SubGraphT(
                tensors=[_tensor(value, f"t{number}_{index}", model) for value, index in places.items()],
                inputs=[places[value] for value in graph.parameters()],
                outputs=[places[value] for value in graph.results()],
                operators=[_operator(*call, places, model) for call in graph.calls],
            )
        )
    for key, number, *maps in signatures:
        values = graphs[number].values()
        inputs, outputs = (
            [schema.TensorMapT(name=name, tensorIndex=values.index(value)) for name, value in names.items()]
            for names in maps
        )
        model.signatureDefs.append(
            schema.SignatureDefT(inputs=inputs, outputs=outputs, signatureKey=key, subgraphIndex=number)
        )
    return model


def packed(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def litert(data, xnnpack=False):
    kernels = OpResolverType.BUILTIN if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_content=data, experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()
    return interpreter


def invoke(interpreter, arrays):
    for details, array in zip(interpreter.get_input_details(), arrays, strict=True):
        interpreter.set_tensor(details["index"], array)
    interpreter.invoke()
    return {details["name"]: interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()}


def assert_agree(got, expected, steps=0, tolerance=2e-5):
    assert list(got) == list(expected)
    for name, wanted in expected.items():
        assert (got[name].dtype, got[name].shape) == (wanted.dtype, wanted.shape), name
        if wanted.dtype.kind == "f":
            typical = np.abs(wanted[np.abs(wanted) < 1e30]).sum() / max(wanted.size, 1)
            np.testing.assert_allclose(got[name], wanted, rtol=tolerance, atol=tolerance * typical, err_msg=name)
        else:
            np.testing.assert_allclose(got[name].astype(np.int64), wanted.astype(np.int64), 0, steps, err_msg=name)


@dataclass
class Case:
    """`steps` is how far quantised results may differ. With several runs, state carries over and is then reset."""

    graphs: list
    steps: int = 0
    tolerance: float = 2e-5
    runs: int = 1
    gpu: bool = False
    xnnpack: bool = False

    @property
    def operators(self):
        return [call[0] for graph in self.graphs for call in graph.calls]

    def check(self, device):
        data = packed(build(*self.graphs))
        interpreter = litert(data, self.xnnpack)
        names = [details["name"] for details in interpreter.get_input_details()]
        first = [value.array for value in self.graphs[0].parameters()]
        feeds = [[np.roll(array, run) for array in first] for run in range(self.runs)]
        expected = [invoke(interpreter, arrays) for arrays in feeds]
        with anygpu.load(data, device=device) as model:
            for _ in range(1 if self.runs == 1 else 2):
                for arrays, wanted in zip(feeds, expected):
                    assert_agree(model.run(dict(zip(names, arrays))), wanted, self.steps, self.tolerance)
                model.reset()


def case(operator, inputs, table=None, out=None, **settings):
    """A model of one operator."""
    graph = Graph()
    graph.add(operator, inputs, table, out)
    return Case([graph], **settings)


def on_devices(cases):
    """Runs a test with every case on NumPy, and with the marked ones on a GPU too."""
    return pytest.mark.parametrize(
        ("entry", "where"),
        [
            pytest.param(entry, where, id=f"{entry.graphs[0].calls[-1][0]}-{index}-{where}")
            for index, entry in enumerate(cases)
            for where in (("numpy", "webgpu") if entry.gpu or ALL_ON_GPU else ("numpy",))
        ],
    )
