"""Seeded random ONNX graphs. Each step is tried on ONNX Runtime, and kept only if it gives tame values."""

import os
import random

import numpy as np
from onnx_models import build, floats, node, run_onnxruntime

SEEDS = range(*map(int, os.environ.get("ANYGPU_SEEDS", "0:32").split(":")))

_UNARY = ["Relu", "Sigmoid", "Tanh", "Neg", "Abs", "Erf", "Softplus", "HardSwish", "LeakyRelu", "Gelu", "Sin"]
_BINARY = ["Add", "Add", "Sub", "Mul", "Mul", "Max", "Min"]


class RandomGraph:
    """The input's first axis and its last are dynamic."""

    def __init__(self, seed, steps=12):
        self.random = random.Random(seed)
        self.shape = (self.random.choice([1, 2]), *(self.random.choice([1, 3, 4, 5, 8, 12]) for _ in range(3)))
        self.nodes, self.weights, self.shapes = [], {}, {"x": self.shape}
        makers = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        while len(self.shapes) <= steps:
            self._attempt(self.random.choice(makers))
        read = {name for step in self.nodes for name in step.input}
        self.outputs = [name for name in self.shapes if name not in read or (name != "x" and self._chance(0.1))]

    def model(self, outputs=None):
        declared = (np.float32, ["batch", *self.shape[1:-1], "width"])
        return build(self.nodes, {"x": declared}, outputs or self.outputs, self.weights)

    def _attempt(self, maker):
        names, count = list(self.shapes), len(self.nodes)
        x = names[-1] if self._chance(0.7) else self.random.choice(names)
        try:
            name = maker(x, self.shapes[x])
            (value,) = run_onnxruntime(self.model([name]), {"x": floats(*self.shape)})
            if 0 < value.size <= 20_000 and 0 < value.ndim <= 5 and np.abs(value).max() < 100:
                self.shapes[name] = value.shape
                return
        except Exception:  # ONNX Runtime's errors have no common base.
            pass
        del self.nodes[count:]

    def _chance(self, probability):
        return self.random.random() < probability

    def _op(self, op_type, *inputs, **attributes):
        names = [value if isinstance(value, str) else self._stored(value) for value in inputs]
        self.nodes.append(node(op_type, names, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def _stored(self, value):
        self.weights[f"w{len(self.weights)}"] = value
        return f"w{len(self.weights) - 1}"

    def _values(self, *shape):
        return floats(*shape, seed=len(self.weights))

    def _axis(self, shape):
        return self.random.randrange(len(shape))

    def _window(self, shape):
        taps = [self.random.choice([1, 2, 3]) for _ in shape[2:]]
        pads = [self.random.randrange(size) for size in taps * 2]
        return {"kernel_shape": taps, "pads": pads, "strides": [self.random.choice([1, 1, 2]) for _ in taps]}

    def add_unary(self, x, shape):
        return self._op(self.random.choice(_UNARY), x)

    def add_binary(self, x, shape):
        others = [name for name, other in self.shapes.items() if len(other) == len(shape)]
        return self._op(self.random.choice(_BINARY), x, self.random.choice(others))

    def add_residual(self, x, shape):
        return self._op("Add", self.random.choice([name for name, other in self.shapes.items() if other == shape]), x)

    def add_constant(self, x, shape):
        kept = self._axis(shape)
        operand = self._values(*(size if axis == kept else 1 for axis, size in enumerate(shape)))
        return self._op(self.random.choice(_BINARY), *self.random.sample([x, operand], 2))

    def add_where(self, x, shape):
        # Continuous at the switch, so that rounding cannot flip a result.
        return self._op("Where", self._op("Less", x, 0.0), self._op("Mul", x, 0.25), x)

    def add_conv(self, x, shape):
        window = self._window(shape)
        groups = self.random.choice([1, 1, shape[1], 2 - shape[1] % 2])
        outputs = groups * self.random.choice([1, 2, 4] if groups > 1 else [3, 4, 8, 20])
        weights = self._values(outputs, shape[1] // groups, *window["kernel_shape"]) / 3
        y = self._op("Conv", x, weights, self._values(outputs), group=groups, **window)
        if self._chance(0.5):
            y = self._op("BatchNormalization", y, *self._values(3, outputs), np.abs(self._values(outputs)) + 1)
        return y

    def add_conv_transpose(self, x, shape):
        window = self._window(shape)
        weights = self._values(shape[1], self.random.choice([1, 4, 6]), *window["kernel_shape"]) / 3
        return self._op("ConvTranspose", x, weights, **window)

    def add_pool(self, x, shape):
        window = self._window(shape)
        if any(taps > size for taps, size in zip(window["kernel_shape"], shape[2:])):
            return self._op("GlobalAveragePool", x)
        return self._op(self.random.choice(["MaxPool", "AveragePool"]), x, **window)

    def add_matmul(self, x, shape):
        if self._chance(0.5):
            return self._op("MatMul", x, self._values(shape[-1], self.random.choice([1, 4, 7, 16])) / 3)
        turned = self._op("Transpose", x, perm=[*range(len(shape) - 2), len(shape) - 1, len(shape) - 2])
        scores = self._op("Mul", self._op("MatMul", x, turned), 0.1)
        return self._op("MatMul", self._op("Softmax", scores), x) if self._chance(0.6) else scores

    def add_transpose(self, x, shape):
        return self._op("Transpose", x, perm=self.random.sample(range(len(shape)), len(shape)))

    def add_reshape(self, x, shape):
        axis = self._axis(shape)
        if self._chance(0.5):
            return self._op("Reshape", x, [0] * axis + [-1] + list(shape[axis + 2 :]))
        return self._op("Reshape", x, [0] * axis + [self.random.choice([1, 2, 4]), -1] + list(shape[axis + 1 :]))

    def add_slice(self, x, shape):
        start, end, step = self.random.choice([(1, 99, 1), (0, -1, 1), (0, 99, 2), (-1, -99, -1), (4, 8, 1)])
        return self._op("Slice", x, [start], [end], [self._axis(shape)], [step])

    def add_pad(self, x, shape):
        mode = self.random.choice(["constant", "constant", "reflect", "edge"])
        return self._op("Pad", x, [self.random.choice([0, 0, 1]) * (size > 1) for size in shape * 2], mode=mode)

    def add_concat(self, x, shape):
        axis = self._axis(shape)
        outside = shape[:axis], shape[axis + 1 :]
        fitting = [
            name for name, s in self.shapes.items() if len(s) == len(shape) and (s[:axis], s[axis + 1 :]) == outside
        ]
        return self._op("Concat", x, *self.random.choices(fitting, k=self.random.choice([1, 1, 2, 5])), axis=axis)

    def add_gather(self, x, shape):
        axis = self._axis(shape)
        return self._op("Gather", x, [self.random.randrange(-1, shape[axis]) for _ in range(4)], axis=axis)

    def add_reduce(self, x, shape):
        kind, axes = self.random.choice(["Sum", "Mean", "Max"]), sorted({self._axis(shape), self._axis(shape)})
        return self._op(f"Reduce{kind}", x, axes, keepdims=int(self._chance(0.7)))

    def add_softmax(self, x, shape):
        return self._op(self.random.choice(["Softmax", "LogSoftmax"]), x, axis=self._axis(shape))

    def add_norm(self, x, shape):
        axes = [self._axis(shape)]
        centred = self._op("Sub", x, self._op("ReduceMean", x, axes))
        variance = self._op("ReduceMean", self._op("Pow", centred, 2.0), axes)
        return self._op("Div", centred, self._op("Sqrt", self._op("Add", variance, 0.1)))

    def add_resize(self, x, shape):
        scales = [1.0] * (len(shape) - 2) + [2.0, self.random.choice([1.0, 2.0, 3.0])]
        return self._op("Resize", x, "", scales, mode=self.random.choice(["nearest", "linear"]))


def assert_close(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4 * max(1, np.abs(wanted).max(initial=0)))
