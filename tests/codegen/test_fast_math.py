"""The promises about numbers, under a compiler that may regroup floats, and assume that there is no NaN or infinity.

Metal's is such a compiler, in browsers and under wgpu. It is a Clang, and a shader's scalar code is nearly C++. So the
graph's own expressions are printed, and built for the host by Clang with -ffast-math.
"""

import ctypes
import re
import subprocess

import numpy as np
import pytest
from scalar_cases import cases

from anygpu.codegen import arithmetic, library
from anygpu.codegen.wgsl.printer import Printer
from anygpu.graph.expr import SCALARS, apply, const, intern

pytestmark = pytest.mark.slow

PRELUDE = """
using f32 = float; using i32 = int; using u32 = unsigned;
u32 opaque_zero;
template <class To, class From> To bitcast(From x) { return __builtin_bit_cast(To, x); }
template <class T, class U> T select(T no, U yes, bool test) { return test ? T(yes) : no; }
template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
inline f32 min(f32 a, f32 b) { return __builtin_fminf(a, b); }
inline f32 max(f32 a, f32 b) { return __builtin_fmaxf(a, b); }
inline f32 abs(f32 x) { return __builtin_fabsf(x); }
inline f32 sign(f32 x) { return x > 0 ? 1.0f : x < 0 ? -1.0f : 0.0f; }
inline f32 round(f32 x) { return __builtin_rintf(x); }
inline f32 inverseSqrt(f32 x) { return 1 / __builtin_sqrtf(x); }
inline f32 fma(f32 a, f32 b, f32 c) { return __builtin_fmaf(a, b, c); }
""" + "".join(
    f"inline f32 {x}(f32 x) {{ return __builtin_{x}f(x); }}\n" for x in ("floor", "ceil", "sqrt", "exp", "log")
)
X, Y = (intern("value", "f32", payload=name) for name in "xy")
DICE = np.random.default_rng(0)
WIDE = (DICE.standard_normal((2, 20000)) * np.exp2(DICE.integers(-60, 60, (2, 20000)))).astype(np.float32)
NEAR_ONE = (1 + np.exp2(DICE.uniform(-23, 0, 2000))).astype(np.float32)
SPECIAL = cases("float32")["add"]


class Stepping:
    """Operators on it make the expressions that the nodes of a graph become."""

    def __init__(self, expr):
        self.expr = expr

    def _with(self, function, other):
        return Stepping(
            arithmetic.step(function, [self.expr, other.expr if isinstance(other, Stepping) else const(other, "f32")])
        )

    def __add__(self, other):
        return self._with("add", other)

    def __sub__(self, other):
        return self._with("subtract", other)

    def __mul__(self, other):
        return self._with("multiply", other)

    def __truediv__(self, other):
        return self._with("divide", other)


EXACT = {
    "rounding by a sum": (lambda x, y: x + 12582912.0 - 12582912.0, WIDE),
    "a lost term": (lambda x, y: x + y - x, WIDE),
    "scales": (lambda x, y: x * 2.0**100 * 2.0**-100, WIDE),
    "a quotient": (lambda x, y: x / y, WIDE),
    "a quotient by a constant": (lambda x, y: x / 3.0, WIDE),
    "a difference of equals": (lambda x, y: x - x, SPECIAL),
    "a quotient of equals": (lambda x, y: x / x, SPECIAL),
    "a product with zero": (lambda x, y: x * 0.0, SPECIAL),
    "a sum with infinity": (lambda x, y: x + np.inf, SPECIAL),
}
ROWS = {name: arrays for name, arrays in cases("float32").items() if name != "where"}
# Where a regrouped formula would lose most digits.
DELICATE = [
    ("arccosh", [NEAR_ONE]),
    ("log", [NEAR_ONE]),
    ("log2", [NEAR_ONE]),
    ("arccos", [1 / NEAR_ONE]),
    *((name, [NEAR_ONE - 1]) for name in ("log1p", "expm1", "tanh", "arcsinh", "sinh", "erf")),
    ("sin", [(np.pi * np.arange(1, 100)).astype(np.float32) + np.float32(0.01)]),
    ("sqrt", [np.abs(WIDE[0])]),
    ("fmod", [np.float32([3.7e-33, 1e-30]), np.float32([1.1e-33, 3e-34])]),
]


def as_cpp(wgsl):
    def signature(match):
        parameters = re.sub(r"(\w+): (\w+)", r"\2 \1", match[2])
        return f"static {match[3]} {match[1]}({parameters})"

    text = re.sub(r"fn (\w+)\((.*?)\) -> (\w+)", signature, wgsl)
    text = re.sub(r"var (\w+) = array\((.*)\);", r"u32 \1[] = {\2};", text)
    text = re.sub(r"(?<![\w.])(\d+\.\d*(?:e[-+]?\d+)?|\d+e[-+]?\d+)(?![\w.])", r"\1f", text)
    return re.sub(r"\b(let|var) ", "auto ", text)


@pytest.fixture(scope="module")
def compute(tmp_path_factory):
    expressions = {name: formula(Stepping(X), Stepping(Y)).expr for name, (formula, _) in EXACT.items()}
    expressions |= {name: arithmetic.step(name, [X, Y][: len(arrays)]) for name, arrays in ROWS.items()}
    expressions["unfenced"] = apply("subtract", apply("add", X, Y), X)
    functions = []
    for number, expr in enumerate(expressions.values()):
        printer = Printer({}, {}, str)
        result = printer.text(expr)
        body = f"let x = xs[i]; let y = ys[i]; {' '.join(printer.lines)} out[i] = {result};"
        header = f'extern "C" void row{number}(f32 *xs, f32 *ys, f32 *out, int n)'
        functions.append(f"{header} {{ for (int i = 0; i < n; i++) {{ {body} }} }}")
    called = as_cpp("\n".join(library.needed_by("\n".join(functions))))
    declared = [f"{line};" for line in re.findall(r"^static .*\)", called, re.MULTILINE)]
    source = "\n".join([PRELUDE, *declared, called, *map(as_cpp, functions)])
    folder = tmp_path_factory.mktemp("fast")
    build = ["clang++", "-x", "c++", "-", "-c", "-fPIC", "-O2", "-ffast-math", "-fwrapv", "-mrecip=none", "-w"]
    subprocess.run([*build, "-o", folder / "fast.o"], input=source, text=True, check=True)
    # Linked with that flag, it would make the whole process flush subnormals.
    subprocess.run(["clang++", "-shared", folder / "fast.o", "-o", folder / "fast.so"], check=True)
    built = ctypes.CDLL(str(folder / "fast.so"))

    def compute(name, arrays):
        x, y, out = (
            np.ascontiguousarray(arrays[0]),
            np.ascontiguousarray(arrays[-1]),
            np.empty_like(arrays[0], order="C"),
        )
        built[f"row{list(expressions).index(name)}"](*(np.ctypeslib.as_ctypes(a) for a in (x, y, out)), x.size)
        return out

    return compute


def test_this_compiler_does_regroup(compute):
    np.testing.assert_array_equal(compute("unfenced", WIDE), WIDE[1])


@pytest.mark.parametrize("name", EXACT)
def test_arithmetic_is_done_as_it_is_written(compute, name):
    formula, arrays = EXACT[name]
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(compute(name, arrays), formula(*arrays))


@pytest.mark.parametrize("name", ROWS)
def test_each_function_keeps_special_values(compute, name):
    with np.errstate(all="ignore"):
        expected = np.asarray(SCALARS[name].numpy(*map(np.float64, ROWS[name]))).astype(np.float32)
    floor = 1e-6 if name in ("gelu", "sin", "cos", "tan") else 1e-30
    got = compute(name, ROWS[name])
    wrong = np.flatnonzero(~np.isclose(got, expected, 2e-5, floor, equal_nan=True))
    assert [([float(x[i]) for x in ROWS[name]], float(got[i]), float(expected[i])) for i in wrong[:6]] == []


@pytest.mark.parametrize(("name", "arrays"), DELICATE, ids=[name for name, _ in DELICATE])
def test_each_function_keeps_its_digits(compute, name, arrays):
    np.testing.assert_allclose(compute(name, arrays), SCALARS[name].numpy(*map(np.float64, arrays)), 2e-6)
