"""Builds small TensorFlow.js graph models, and compares anygpu with TensorFlow.js on them."""

import base64
import itertools
import json
from dataclasses import dataclass

import numpy as np
import tfjs_oracle

import anygpu

FLOAT, INT, BOOL, COMPLEX = ({"type": f"DT_{name}"} for name in ("FLOAT", "INT32", "BOOL", "COMPLEX64"))
_TYPES = {"float32": FLOAT, "int32": INT, "bool": BOOL}


def shape(*sizes):
    return {"shape": {"dim": [{"size": str(size)} for size in sizes]}}


def _attribute(value):
    if isinstance(value, dict):
        return value
    if isinstance(value, list):
        items = [_attribute(item) for item in value]
        return {"list": {kind: [item[kind] for item in items] for first in items[:1] for kind in first}}
    if isinstance(value, str):
        return {"s": base64.b64encode(value.encode()).decode()}
    return {"b": value} if isinstance(value, bool) else {"i": str(value)} if isinstance(value, int) else {"f": value}


def _narrowed(value):
    array = np.asarray(value)
    return array.astype({"f": "float32", "i": "int32", "b": "bool", "c": "complex64"}[array.dtype.kind])


@dataclass
class Stored:
    """An array that is a weight and no input."""

    array: np.ndarray


class Graph:
    """`graph.Add(a, b)` adds a node and returns its name. Arrays become inputs; numbers and lists, constants."""

    def __init__(self, parent=None):
        self.nodes, self.feeds, self.outputs, self.extras = [], {}, [], {}
        self.weights, self.functions = (parent.weights, parent.functions) if parent else ([], [])
        self._numbers = parent._numbers if parent else itertools.count()

    def __getattr__(self, op):
        if op.startswith("__"):
            raise AttributeError(op)
        return lambda *inputs, **attributes: self.node(op, *inputs, **attributes)

    def node(self, op, *inputs, name=None, **attributes):
        name = name or f"{op.strip('_').lower()}{next(self._numbers)}"
        attr = {key: _attribute(value) for key, value in attributes.items()}
        self.nodes.append({"name": name, "op": op, "input": [self._edge(x) for x in inputs], "attr": attr})
        return name

    def _edge(self, value):
        if isinstance(value, str):
            return value
        if isinstance(value, np.ndarray):
            return self.input(value)
        return self.constant(value.array if isinstance(value, Stored) else value)

    def input(self, value, name=None, sizes=None):
        array = _narrowed(value)
        name = self.Placeholder(name=name, dtype=_TYPES[array.dtype.name], shape=shape(*(sizes or array.shape)))
        self.feeds[name] = array
        return name

    def constant(self, value, *after):
        array = _narrowed(value)
        return self.weight(array.tobytes(), *after, dtype=array.dtype.name, shape=list(array.shape))

    def weight(self, data, *after, **entry):
        name = self.Const(*(f"^{node}" for node in after))
        self.weights.append(({"name": name, **entry}, data))
        return name

    def function(self, count, build):
        """Adds `build(graph, *arguments)` to the library, and returns the attribute that names it."""
        inner, name = Graph(self), f"function{next(self._numbers)}"
        arguments = [f"{name}_argument{index}" for index in range(count)]
        results = [x if ":" in x or x in arguments else f"{x}:output:0" for x in build(inner, *arguments)]
        returned = {f"result{index}": edge for index, edge in enumerate(results)}
        signature = {
            "name": name,
            "inputArg": [{"name": argument, **FLOAT} for argument in arguments],
            "outputArg": [{"name": result, **FLOAT} for result in returned],
        }
        self.functions.append({"signature": signature, "nodeDef": inner.nodes, "ret": returned})
        return {"func": {"name": name}}

    def giving(self, *outputs):
        self.outputs = list(outputs)
        return self

    def operators(self):
        return {node["op"] for nodes in (self.nodes, *(f["nodeDef"] for f in self.functions)) for node in nodes}

    def document(self, paths=("weights.bin",)):
        return {
            "format": "graph-model",
            "modelTopology": {"node": self.nodes, "library": {"function": self.functions}, "versions": {}},
            "weightsManifest": [{"paths": list(paths), "weights": [entry for entry, _ in self.weights]}],
            **self.extras,
        }

    def data(self):
        return b"".join(data for _, data in self.weights)

    def save(self, folder, shard_bytes=1 << 22):
        data = self.data()
        starts = range(0, len(data), shard_bytes)
        shards = {f"shard{index}.bin": data[start : start + shard_bytes] for index, start in enumerate(starts)}
        for name, part in shards.items():
            (folder / name).write_bytes(part)
        (folder / "model.json").write_text(json.dumps(self.document(shards), indent=1))
        return folder / "model.json"

    def expected(self, feeds=None):
        return tfjs_oracle.execute(self.document(), feeds or self.feeds, self.outputs, self.data())


class Call:
    """A function of `tf` as the reference, for an operator that TensorFlow.js's graph executor wires wrongly."""

    def __init__(self, name, *arguments):
        self.name, self.arguments = name, arguments

    def expected(self):
        return {self.name: tfjs_oracle.call(self.name, *self.arguments)}


def ports(name, count):
    return [name, *(f"{name}:{port}" for port in range(1, count))]


def assert_same(actual, expected):
    for (name, got), wanted in zip(actual.items(), expected.values(), strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), name
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5, err_msg=name)
        else:
            np.testing.assert_array_equal(got, wanted, err_msg=name)


def check(graph, folder, device="numpy", reference=None):
    """`reference` is a graph of the same meaning, for one that TensorFlow.js misreads."""
    with anygpu.load(graph.save(folder), device=device, outputs=graph.outputs) as model:
        assert_same(model.run(graph.feeds), (reference or graph).expected())
