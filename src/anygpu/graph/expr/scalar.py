"""The scalar operations: one row each, with its meaning in NumPy and in WGSL.

A template's `{0}`, `{1}` are the arguments and `{kind}` their type. Functions that it names are in the .wgsl files of
shader/. A row with `floats` and no `doubles` is spelled out for float64 by passes/doubles.py.
"""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from anygpu.graph.dtypes import DTYPES, WIDE_KINDS, Array, Kind
from anygpu.graph.expr.core import Expr, const, intern

__all__ = ["SCALARS", "added", "apply", "convert"]


@dataclass(frozen=True)
class Scalar:
    numpy: Callable[..., Array]
    floats: str | None
    integers: str | None = None
    booleans: str | None = None
    doubles: str | None = None
    longs: str | None = None
    compares: bool = False
    # The kind of the result, for a row that reads its argument's bits as another.
    reinterprets: Kind | None = None

    def template(self, kind: Kind) -> str | None:
        if kind in WIDE_KINDS:
            return self.doubles if kind == "f64" else self.longs
        return self.floats if kind == "f32" else self.booleans if kind == "bool" else self.integers

    def takes(self, kind: Kind) -> bool:
        return self.template(kind) is not None or (kind == "f64" and self.floats is not None)


def _erf(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), np.float64)


def _divide(a: Array, b: Array) -> Array:
    """Integers divide towards zero."""
    return np.asarray(a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b)


def _power(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return np.asarray(np.power(a, b))
    return np.where((b < 0) & (np.abs(a) != 1), 0, np.power(a, np.where(b < 0, b % 2, b)))


def _viewed(source: type, result: type) -> Callable[[Array], Array]:
    return lambda x: x.astype(source).view(result)


def _by_kind(numpy: Callable[..., Array], name: str) -> Scalar:
    """A row of two numbers, with a library function for each kind."""
    call = f"{name}_{{kind}}({{0}}, {{1}})"
    return Scalar(numpy, call, call, None, call, call)


def _bitwise(numpy: Callable[..., Array], integers: str, booleans: str) -> Scalar:
    return Scalar(numpy, None, integers, booleans, longs=integers)


def _rounding(numpy: Callable[..., Array], name: str) -> Scalar:
    return Scalar(numpy, f"{name}({{0}})", "{0}", doubles=f"{name}_f64({{0}})", longs="{0}")


def _shift(numpy: Callable[..., Array], name: str) -> Scalar:
    call = f"{name}_{{kind}}({{0}}, "
    return Scalar(numpy, None, call + "u32({1}))", longs=call + "shift_count({1}))")


_SELECT = "select({2}, {1}, {0})"
# A compiler may turn `!(a < b)` into `a >= b`, and a choice by `a < b` into `min`.
_NO_NAN = " && !is_nan({0}) && !is_nan({1})"
_FLOOR_DIVIDE = "floor_divide_{kind}({0}, {1})"

# fmt: off
SCALARS: dict[str, Scalar] = {
    "add": Scalar(np.add, "{0} + {1}", "{0} + {1}", "{0} || {1}", "add_f64({0}, {1})", "add_long({0}, {1})"),
    "subtract": Scalar(np.subtract, "{0} - {1}", "{0} - {1}", None,
                       "add_f64({0}, negative_f64({1}))", "subtract_long({0}, {1})"),
    "multiply": Scalar(np.multiply, "{0} * {1}", "{0} * {1}", "{0} && {1}",
                       "multiply_f64({0}, {1})", "multiply_long({0}, {1})"),
    "divide": _by_kind(_divide, "divide"),
    "floor_divide": Scalar(np.floor_divide, None, _FLOOR_DIVIDE, longs=_FLOOR_DIVIDE),
    "mod": _by_kind(np.mod, "mod"),
    "fmod": _by_kind(np.fmod, "fmod"),
    "power": _by_kind(_power, "power"),
    "maximum": Scalar(np.maximum, "maximum({0}, {1})", "max({0}, {1})", "{0} || {1}",
                      "maximum_f64({0}, {1})", "select({0}, {1}, less_{kind}({0}, {1}))"),
    "minimum": Scalar(np.minimum, "minimum({0}, {1})", "min({0}, {1})", "{0} && {1}",
                      "minimum_f64({0}, {1})", "select({0}, {1}, less_{kind}({1}, {0}))"),
    "negative": Scalar(np.negative, "negative({0})", "{kind}(0) - {0}", None,
                       "negative_f64({0})", "negated_if({0}, true)"),
    "abs": Scalar(np.abs, "abs({0})", "select({0}, {kind}(0) - {0}, {0} < {kind}(0))", None,
                  "abs_f64({0})", "negated_if({0}, less_{kind}({0}, vec2u()))"),
    "sign": Scalar(np.sign, "signum({0})", "{kind}({0} > 0) - {kind}({0} < 0)",
                   longs="negated_if(vec2u(u32(!is_zero_long({0})), 0u), less_{kind}({0}, vec2u()))"),
    "floor": _rounding(np.floor, "floor"),
    "ceil": _rounding(np.ceil, "ceil"),
    "round": _rounding(np.round, "round"),
    "sqrt": Scalar(np.sqrt, "sqrt_f32({0})", doubles="sqrt_f64({0})"),
    "rsqrt": Scalar(lambda x: 1 / np.sqrt(x), "inverseSqrt({0})"),
    "exp": Scalar(np.exp, "exp({0})", doubles="exp_f64({0})"),
    "expm1": Scalar(np.expm1, "expm1({0})", doubles="expm1_f64({0})"),
    "log": Scalar(np.log, "logarithm({0})", doubles="log_f64({0})"),
    "log1p": Scalar(np.log1p, "log1p({0})", doubles="log1p_f64({0})"),
    "log2": Scalar(np.log2, "binary_logarithm({0})"),
    "log10": Scalar(np.log10, "logarithm({0}) * 0.4342944819032518"),
    "sin": Scalar(np.sin, "sine({0})", doubles="quarter_sine_f64({0}, 0u)"),
    "cos": Scalar(np.cos, "cosine({0})", doubles="quarter_sine_f64(abs_f64({0}), 1u)"),
    "tan": Scalar(np.tan, "sine({0}) / cosine({0})"),
    "arcsin": Scalar(np.arcsin, "arctan2({0}, sqrt(fence(1.0 - {0}) * fence(1.0 + {0})))"),
    "arccos": Scalar(np.arccos, "arctan2(sqrt(fence(1.0 - {0}) * fence(1.0 + {0})), {0})"),
    "arctan": Scalar(np.arctan, "arctan2({0}, 1.0)"),
    "arctan2": Scalar(np.arctan2, "arctan2({0}, {1})", doubles="arctan2_f64({0}, {1})"),
    "sinh": Scalar(np.sinh, "0.5 * (expm1({0}) - expm1(-{0}))"),
    "cosh": Scalar(np.cosh, "0.5 * (exp({0}) + exp(-{0}))"),
    "tanh": Scalar(np.tanh, "safe_tanh({0})"),
    "arcsinh": Scalar(np.arcsinh, "arcsinh({0})"),
    "arccosh": Scalar(np.arccosh, "arccosh({0})"),
    "arctanh": Scalar(np.arctanh, "0.5 * (log1p({0}) - log1p(-{0}))"),
    "erf": Scalar(_erf, "erf({0})"),
    "relu": Scalar(lambda x: np.maximum(x, 0), "maximum({0}, 0.0)", "max({0}, {kind}(0))", None,
                   "maximum_f64({0}, vec2u())", "select({0}, vec2u(), less_{kind}({0}, vec2u()))"),
    "sigmoid": Scalar(lambda x: np.exp(-np.logaddexp(0, -x)), "sigmoid({0})"),
    "softplus": Scalar(lambda x: np.logaddexp(0, x), "max({0}, 0.0) + log1p(exp(-abs({0})))"),
    "gelu": Scalar(lambda x: 0.5 * x * (1 + _erf(x / math.sqrt(2))), "gelu({0})"),
    "isnan": Scalar(np.isnan, "is_nan({0})", "false", "false", "is_nan_f64({0})", "false", compares=True),
    "isinf": Scalar(np.isinf, "is_infinite({0})", "false", "false", "is_infinite_f64({0})", "false", compares=True),
    "equal": Scalar(np.equal, "{0} == {1}" + _NO_NAN, "{0} == {1}", "{0} == {1}",
                    "equal_f64({0}, {1})", "equal_long({0}, {1})", compares=True),
    "less": Scalar(np.less, "{0} < {1}" + _NO_NAN, "{0} < {1}", "i32({0}) < i32({1})",
                   "less_f64({0}, {1})", "less_{kind}({0}, {1})", compares=True),
    "less_equal": Scalar(np.less_equal, "{0} <= {1}" + _NO_NAN, "{0} <= {1}", "i32({0}) <= i32({1})",
                         "less_f64({0}, {1}) || equal_f64({0}, {1})", "!less_{kind}({1}, {0})", compares=True),
    "and": _bitwise(np.bitwise_and, "{0} & {1}", "{0} && {1}"),
    "or": _bitwise(np.bitwise_or, "{0} | {1}", "{0} || {1}"),
    "xor": _bitwise(np.bitwise_xor, "{0} ^ {1}", "{0} != {1}"),
    "not": _bitwise(np.invert, "~{0}", "!{0}"),
    "left_shift": _shift(np.left_shift, "shift_left"),
    "right_shift": _shift(np.right_shift, "shift_right"),
    "where": Scalar(np.where, _SELECT, _SELECT, _SELECT, _SELECT, _SELECT),
    "bits_of_double": Scalar(_viewed(np.float64, np.int64), None, doubles="{0}", reinterprets="i64"),
    "double_of_bits": Scalar(_viewed(np.int64, np.float64), None, longs="{0}", reinterprets="f64"),
    "bits_of_single": Scalar(_viewed(np.float32, np.int32), "bitcast<i32>({0})", reinterprets="i32"),
    "single_of_bits": Scalar(_viewed(np.int32, np.float32), None, "bitcast<f32>({0})", reinterprets="f32"),
    "bits_of_half": Scalar(_viewed(np.float16, np.uint16), "i32(pack2x16float(vec2f({0}, 0.0)))", reinterprets="i32"),
    "half_of_bits": Scalar(_viewed(np.uint16, np.float16), None, "unpack2x16float(u32({0})).x", reinterprets="f32"),
}
# fmt: on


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
            value = SCALARS[name].numpy(*(np.asarray(arg.payload, DTYPES[arg.kind]) for arg in args))
        return const(np.asarray(value, DTYPES[result]).item(), result)
    return intern(name, result, args)


def added(terms: Iterable[Expr]) -> Expr:
    """The sum, from left to right."""
    return functools.reduce(functools.partial(apply, "add"), terms)


def convert(value: Expr, kind: Kind) -> Expr:
    """Change kind. Integers wrap. Floats truncate, and saturate."""
    if value.op == "convert" and _holds_every(value.kind, value.args[0].kind):
        value = value.args[0]
    if value.kind == kind:
        return value
    if value.op != "const":
        return intern("convert", kind, (value,))
    with np.errstate(over="ignore"):
        known = np.asarray(value.payload, DTYPES[value.kind])
        is_saturated = known.dtype.kind == "f" and DTYPES[kind].kind in "iu"
        return const((known if is_saturated else known.astype(DTYPES[kind])).item(), kind)


def conversion(source: Kind, kind: Kind) -> str:
    """The template of a "convert" expression."""
    if kind == "bool":
        is_set = {"f32": "{0} != 0.0 || is_nan({0})", "f64": "!is_zero_long(abs_f64({0}))"}
        return is_set.get(source, "!is_zero_long({0})" if source in WIDE_KINDS else "{0} != 0")
    if source not in WIDE_KINDS and kind not in WIDE_KINDS:
        return "f32_of_u32({0})" if (source, kind) == ("u32", "f32") else f"{kind}({{0}})"
    if source[0] == "f":
        return f"{kind}_of_{source}({{0}})"
    long = "{0}" if source in WIDE_KINDS else "i64_of_i32({0})" if source == "i32" else "vec2u(u32({0}), 0u)"
    if kind[0] == "f":
        return f"{kind}_of_{'i64' if source[0] == 'i' else 'u64'}({long})"
    return long if kind in WIDE_KINDS else f"{kind}({{0}}.x)"


def _holds_every(kind: Kind, source: Kind) -> bool:
    wider, narrower = DTYPES[kind], DTYPES[source]
    return (
        wider.itemsize > narrower.itemsize and np.can_cast(narrower, wider) and (kind[0] == "f") == (source[0] == "f")
    )
