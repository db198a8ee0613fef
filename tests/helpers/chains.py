"""Random chains of elementwise operators as ONNX models, each with what NumPy gives for its steps, one by one."""

from typing import NamedTuple

import numpy as np
from onnx import helper
from onnx_models import build, node

LENGTH = 192
FLOAT32 = np.finfo(np.float32)


class Value(NamedTuple):
    name: str
    array: np.ndarray
    is_product: bool = False


class Chains:
    """Only each chain's last value is an output, so its steps fuse into one shader, with its constants in sight."""

    def __init__(self, seed, dtype, count=5, steps=7):
        self.random, self.dtype = np.random.default_rng(seed), np.dtype(dtype)
        self.nodes, self.weights, self.expected, self.judged = [], {}, [], []
        self.feeds = {name: self.numbers(LENGTH) for name in "ab"}
        outputs = []
        for _ in range(count):
            self._seen = [Value(*item) for item in self.feeds.items()]
            self.is_judged, last = np.ones(LENGTH, bool), self._seen[0]
            with np.errstate(all="ignore"):
                for _ in range(steps):
                    self._seen.append(last := self.step(last))
            outputs.append(self.emit("Identity", [last], last.array).name)
            self.expected.append(last.array)
            self.judged.append(self.is_judged)
        self.model = build(self.nodes, self.feeds, outputs, self.weights)

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def constant(self, value):
        self.weights[name := f"c{len(self.weights)}"] = np.asarray(value, self.dtype)
        return Value(name, self.weights[name])

    def operand(self):
        return self.pick(self._seen) if self.random.random() < 0.5 else self.constant(self.numbers(1)[0])

    def emit(self, op_type, inputs, result, **attributes):
        self.nodes.append(node(op_type, [x.name for x in inputs], [name := f"v{len(self.nodes)}"], **attributes))
        return Value(name, result, op_type == "Mul")

    def cast(self, x, dtype):
        return self.emit("Cast", [x], x.array.astype(dtype), to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def choice(self, x, y):
        op_type, compare = self.pick([("Less", np.less), ("GreaterOrEqual", np.greater_equal), ("Equal", np.equal)])
        condition, other = self.emit(op_type, [x, y], compare(x.array, y.array)), self.operand()
        chosen = self.emit("Where", [condition, x, other], np.where(condition.array, x.array, other.array))
        return chosen._replace(is_product=x.is_product or other.is_product)

    def check(self, results):
        for got, wanted, judged in zip(results, self.expected, self.judged, strict=True):
            np.testing.assert_array_equal(got[judged], wanted[judged], strict=True)
        assert np.mean(self.judged) > 0.5


class IntegerChains(Chains):
    def numbers(self, count):
        """Of every length in bits, and those next to the powers of two where words end."""
        words = self.random.integers(0, 2**64, count, np.uint64).view(self.dtype)
        edges = np.uint64(1) << self.random.choice(np.uint64([0, 1, 8, 31, 32, 63]), count)
        edges = (edges + self.random.integers(-1, 2, count).view(np.uint64)).view(self.dtype)
        shortened = words >> self.random.integers(0, 64, count).astype(self.dtype)
        return np.choose(self.random.integers(0, 4, count), [words, edges, shortened, shortened])

    def step(self, x):
        y, is_signed = self.operand(), self.dtype.kind == "i"
        plain = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Max": np.maximum, "Min": np.minimum}
        plain |= {"BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor}
        match self.pick([*plain, "Add", "Mul", "Div", "Mod", "fmod", "choice", "cast", "unary", "shift"]):
            case "Div":
                exact = [0 if b == 0 else abs(a) // abs(b) * (-1) ** ((a < 0) != (b < 0)) for a, b in _pairs(x, y)]
                return self.emit("Div", [x, y], np.array([n % 2**64 for n in exact], np.uint64).view(self.dtype))
            case "Mod":
                return self.emit("Mod", [x, y], np.mod(x.array, y.array))
            case "fmod":
                return self.emit("Mod", [x, y], np.fmod(x.array, y.array), fmod=1)
            case "choice":
                return self.choice(x, y)
            case "cast":
                return self.cast(self.cast(x, self.pick(["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])), self.dtype)
            case "unary":
                op_type, function = self.pick([("BitwiseNot", np.invert), ("Abs", np.abs), ("Sign", np.sign)])
                return self.emit(op_type, [x], function(x.array))
            case "shift" if is_signed:
                return self.emit("Neg", [x], -x.array)
            case "shift":
                direction, function = self.pick([("LEFT", np.left_shift), ("RIGHT", np.right_shift)])
                by = self.constant(self.random.integers(0, 64))
                return self.emit("BitShift", [x, by], function(x.array, by.array), direction=direction)
            case op_type:
                return self.emit(op_type, [x, y], plain[op_type](x.array, y.array))


def _pairs(x, y):
    return zip(*(array.tolist() for array in np.broadcast_arrays(x.array, y.array)))


class FloatChains(Chains):
    """Every step is one that IEEE 754 defines to the last bit."""

    def numbers(self, count):
        special = [0, 1, 1, -1, 2, 0.5, 1e-8, 0.1, 3, 15, 255, 12582912, 1.7e9, np.inf, -np.inf, np.nan]
        scaled = self.random.standard_normal(count) * 10.0 ** self.random.integers(-8, 9, count)
        kinds = [self.random.choice(special, count), scaled, self.random.standard_normal(count)]
        kinds.append(15.0 * self.random.integers(-200, 200, count))
        return np.choose(self.random.integers(0, len(kinds), count), kinds).astype(self.dtype)

    def step(self, x):
        result = self._step(x, self.operand())
        size = np.abs(result.array)
        if self.dtype == np.float32:
            # GPUs flush subnormal numbers to zero.
            self.is_judged &= ~((size > 0) & (size < FLOAT32.tiny))
        elif (np.isfinite(size) & (size > FLOAT32.max)).any():
            self.nodes.pop()
            return x
        return result

    def _step(self, x, y):
        unary = {"Neg": np.negative, "Abs": np.abs, "Sqrt": np.sqrt, "Floor": np.floor, "Ceil": np.ceil}
        unary |= {"Round": np.round, "Reciprocal": np.reciprocal}
        binary = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
        op_type = self.pick([*binary, *binary, *binary, *unary, "Max", "Min", "choice", "choice"])
        x, y = (x, y) if op_type not in binary or self.random.random() < 0.7 else (y, x)
        if op_type in ("Add", "Sub") and self.dtype == np.float32 and (x.is_product or y.is_product):
            # A product and a sum may be fused, and then round once.
            op_type = "Div"
        if op_type == "choice":
            return self.choice(x, y)
        if op_type in unary:
            return self.emit(op_type, [x], unary[op_type](x.array))._replace(is_product=x.is_product)
        if op_type in binary:
            return self.emit(op_type, [x, y], binary[op_type](x.array, y.array))
        # Which of two zeros is the larger is left open.
        self.is_judged &= (x.array != 0) | (y.array != 0)
        return self.emit(op_type, [x, y], (np.maximum if op_type == "Max" else np.minimum)(x.array, y.array))
