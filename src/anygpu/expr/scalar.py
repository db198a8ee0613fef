"""The scalar operations: one row each, with its meaning in NumPy and in WGSL.

A template's `{0}`, `{1}` are the arguments and `{kind}` their type. Functions that it names are in
shader/library.wgsl.
"""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from anygpu.dtypes import Array, Kind
from anygpu.expr.core import Expr, const, intern


@dataclass(frozen=True)
class Scalar:
    numpy: Callable[..., Array]
    floats: str | None
    integers: str | None = None
    booleans: str | None = None
    compares: bool = False
    # The kind of the result, for a row that reads its argument's bits as another.
    reinterprets: Kind | None = None

    def template(self, kind: Kind) -> str | None:
        return self.floats if kind == "f32" else self.booleans if kind == "bool" else self.integers


def _erf(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), np.float64)


def _divide(a: Array, b: Array) -> Array:
    """Integers divide towards zero."""
    return np.asarray(a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b)


def _power(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return np.asarray(np.power(a, b))
    return np.where((b < 0) & (np.abs(a) != 1), 0, np.power(a, np.where(b < 0, b % 2, b)))


def _comparison(numpy: Callable[..., Array], sign: str) -> Scalar:
    plain = f"{{0}} {sign} {{1}}"
    return Scalar(numpy, plain, plain, f"i32({{0}}) {sign} i32({{1}})", compares=True)


def _viewed(source: type, result: type) -> Callable[[Array], Array]:
    return lambda x: x.astype(source).view(result)


_SELECT = "select({2}, {1}, {0})"

SCALARS: dict[str, Scalar] = {
    "add": Scalar(np.add, "{0} + {1}", "{0} + {1}", "{0} || {1}"),
    "subtract": Scalar(np.subtract, "{0} - {1}", "{0} - {1}"),
    "multiply": Scalar(np.multiply, "{0} * {1}", "{0} * {1}", "{0} && {1}"),
    "divide": Scalar(_divide, "{0} / {1}", "divide_{kind}({0}, {1})"),
    "divide_exactly": Scalar(np.divide, "divide_exactly({0}, {1})"),
    "mod": Scalar(np.mod, "mod_f32({0}, {1})", "mod_{kind}({0}, {1})"),
    "fmod": Scalar(np.fmod, "fmod_f32({0}, {1})", "fmod_{kind}({0}, {1})"),
    "power": Scalar(_power, "power_f32({0}, {1})", "power_{kind}({0}, {1})"),
    "maximum": Scalar(np.maximum, "maximum({0}, {1})", "max({0}, {1})", "{0} || {1}"),
    "minimum": Scalar(np.minimum, "minimum({0}, {1})", "min({0}, {1})", "{0} && {1}"),
    "negative": Scalar(np.negative, "-{0}", "{kind}(0) - {0}"),
    "abs": Scalar(np.abs, "abs({0})", "select({0}, {kind}(0) - {0}, {0} < {kind}(0))"),
    "sign": Scalar(np.sign, "select(sign({0}), {0}, is_nan({0}))", "{kind}({0} > 0) - {kind}({0} < 0)"),
    "floor": Scalar(np.floor, "floor({0})", "{0}"),
    "ceil": Scalar(np.ceil, "ceil({0})", "{0}"),
    "round": Scalar(np.round, "round({0})", "{0}"),
    "sqrt": Scalar(np.sqrt, "sqrt({0})"),
    "rsqrt": Scalar(lambda x: 1 / np.sqrt(x), "inverseSqrt({0})"),
    "exp": Scalar(np.exp, "exp({0})"),
    "expm1": Scalar(np.expm1, "expm1({0})"),
    "log": Scalar(np.log, "logarithm({0})"),
    "log1p": Scalar(np.log1p, "log1p({0})"),
    "sin": Scalar(np.sin, "sine({0})"),
    "cos": Scalar(np.cos, "cosine({0})"),
    "tan": Scalar(np.tan, "sine({0}) / cosine({0})"),
    "arcsin": Scalar(np.arcsin, "arctan2({0}, sqrt((1.0 - {0}) * (1.0 + {0})))"),
    "arccos": Scalar(np.arccos, "arctan2(sqrt((1.0 - {0}) * (1.0 + {0})), {0})"),
    "arctan": Scalar(np.arctan, "arctan2({0}, 1.0)"),
    "arctan2": Scalar(np.arctan2, "arctan2({0}, {1})"),
    "sinh": Scalar(np.sinh, "0.5 * (expm1({0}) - expm1(-{0}))"),
    "cosh": Scalar(np.cosh, "0.5 * (exp({0}) + exp(-{0}))"),
    "tanh": Scalar(np.tanh, "safe_tanh({0})"),
    "arcsinh": Scalar(np.arcsinh, "arcsinh({0})"),
    "arccosh": Scalar(np.arccosh, "arccosh({0})"),
    "arctanh": Scalar(np.arctanh, "0.5 * (log1p({0}) - log1p(-{0}))"),
    "erf": Scalar(_erf, "erf({0})"),
    "relu": Scalar(lambda x: np.maximum(x, 0), "maximum({0}, 0.0)", "max({0}, {kind}(0))"),
    "sigmoid": Scalar(lambda x: np.exp(-np.logaddexp(0, -x)), "sigmoid({0})"),
    "softplus": Scalar(lambda x: np.logaddexp(0, x), "max({0}, 0.0) + log1p(exp(-abs({0})))"),
    "gelu": Scalar(lambda x: 0.5 * x * (1 + _erf(x / math.sqrt(2))), "gelu({0})"),
    "isnan": Scalar(np.isnan, "is_nan({0})", "false", "false", compares=True),
    "isinf": Scalar(np.isinf, "is_infinite({0})", "false", "false", compares=True),
    "equal": Scalar(np.equal, "{0} == {1} && !is_nan({0})", "{0} == {1}", "{0} == {1}", compares=True),
    "less": _comparison(np.less, "<"),
    "less_equal": _comparison(np.less_equal, "<="),
    "and": Scalar(np.bitwise_and, None, "{0} & {1}", "{0} && {1}"),
    "or": Scalar(np.bitwise_or, None, "{0} | {1}", "{0} || {1}"),
    "xor": Scalar(np.bitwise_xor, None, "{0} ^ {1}", "{0} != {1}"),
    "not": Scalar(np.invert, None, "~{0}", "!{0}"),
    "left_shift": Scalar(np.left_shift, None, "shift_left_{kind}({0}, u32({1}))"),
    "right_shift": Scalar(np.right_shift, None, "shift_right_{kind}({0}, u32({1}))"),
    "where": Scalar(np.where, _SELECT, _SELECT, _SELECT),
    "bits_of_single": Scalar(_viewed(np.float32, np.int32), "bitcast<i32>({0})", reinterprets="i32"),
    "single_of_bits": Scalar(_viewed(np.int32, np.float32), None, "bitcast<f32>({0})", reinterprets="f32"),
    "bits_of_half": Scalar(_viewed(np.float16, np.uint16), "i32(pack2x16float(vec2f({0}, 0.0)))", reinterprets="i32"),
    "half_of_bits": Scalar(_viewed(np.uint16, np.float16), None, "unpack2x16float(u32({0})).x", reinterprets="f32"),
}


def apply(name: str, *args: Expr) -> Expr:
    """A row of the table, applied to arguments of one kind (after the condition, for `where`)."""
    kind = args[-1].kind
    if name == "where" and (args[0].op == "const" or args[1] is args[2]):
        return args[1] if args[0].payload else args[2]
    if name in ("and", "or") and kind == "bool":
        for known, other in (args, args[::-1]):
            if known.op == "const":
                return other if known.payload == (name == "and") else known
    result = "bool" if SCALARS[name].compares else SCALARS[name].reinterprets or kind
    if all(arg.op == "const" for arg in args):
        # Browsers refuse a shader whose constant arithmetic overflows, so none is left for them to do.
        with np.errstate(all="ignore"):
            value = SCALARS[name].numpy(*(np.asarray(arg.payload, _NUMPY[arg.kind]) for arg in args))
        return const(np.asarray(value, _NUMPY[result]).item(), result)
    return intern(name, result, args)


def added(terms: Iterable[Expr]) -> Expr:
    """The sum, from left to right."""
    return functools.reduce(functools.partial(apply, "add"), terms)


def convert(value: Expr, kind: Kind) -> Expr:
    """Change kind. Floats truncate."""
    if value.kind == kind:
        return value
    if value.op == "const":
        return const(value.payload, kind)
    return intern("convert", kind, (value,))


_NUMPY: dict[Kind, type] = {"f32": np.float32, "i32": np.int32, "u32": np.uint32, "bool": np.bool_}
