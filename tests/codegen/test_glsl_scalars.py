"""The scalar table, conversions and narrow formats in GLSL, against NumPy: on OpenGL ES, and in Chromium."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from backends import run_export
from onnx import helper, load_from_string
from onnx.reference import ReferenceEvaluator
from onnx_models import build, node, single_operator
from scalar_cases import VALUES, cases

from anygpu import export
from anygpu.codegen.library import functions
from anygpu.codegen.webgl import library
from anygpu.frontends import TensorInfo
from anygpu.graph import ir
from anygpu.graph.expr import SCALARS
from anygpu.graph.precision import FULL
from benchmarks import egl

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

SMALL_FLOATS = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float4_e2m1fn"]

_COMPILE = """(shaders) => {
    const gl = new OffscreenCanvas(1, 1).getContext("webgl2");
    return shaders.flatMap((code) => {
        const shader = gl.createShader(gl.FRAGMENT_SHADER);
        gl.shaderSource(shader, `#version 300 es\\n${code}`);
        gl.compileShader(shader);
        return gl.getShaderParameter(shader, gl.COMPILE_STATUS) ? [] : [gl.getShaderInfoLog(shader) + code];
    });
}"""


def problems(chromium, shaders):
    with chromium.browser.new_page() as page:
        return page.evaluate(_COMPILE, shaders)


def run(source, feeds):
    with egl.exported(source, feeds) as executor:
        return executor.run(feeds)


def table_of(rows):
    """A model with an output for each row of the table, and its feeds."""
    feeds = {f"{row} {place}": x for row, arrays in rows.items() for place, x in enumerate(arrays)}
    source = SimpleNamespace(
        inputs=tuple(TensorInfo(name, x.dtype, x.shape) for name, x in feeds.items()),
        outputs=tuple(TensorInfo(row, None, None) for row in rows),
        unused_inputs=(),
        optional_inputs=(),
        aliases={},
        state={},
        trace=lambda given: {
            row: ir.elementwise(row, *(given[f"{row} {place}"] for place in range(len(arrays))))
            for row, arrays in rows.items()
        },
    )
    return source, feeds


def mistakes(rows, actual):
    for row, arrays in rows.items():
        got, wide = actual[row], [x.astype(np.float64) if x.dtype.kind == "f" else x for x in arrays]
        expected = np.asarray(SCALARS[row].numpy(*wide)).astype(got.dtype)
        # Tails that fall towards zero are right only to within the rounding of 1.
        floor = 1e-6 if row in ("gelu", "sin", "cos", "tan") else 1e-30
        close = np.isclose(got, expected, 2e-5, floor, equal_nan=True) if got.dtype.kind == "f" else got == expected
        for i in np.flatnonzero(~close)[:4]:
            yield f"{row}{[x[i].item() for x in arrays]} is {got[i]}, not {expected[i]}"


@pytest.mark.parametrize("dtype", VALUES)
def test_scalar_operations(dtype, site):
    rows = cases(dtype)
    source, feeds = table_of(rows)
    results = run(source, feeds)
    assert list(mistakes(rows, results)) == []
    subject = export.Exported("table", source, [feeds], feeds, results, {row: row for row in rows}, FULL)
    export.export(subject, site.folder / f"glsl-{dtype}", ["webgl"], None, dynamic=False)
    assert list(mistakes(rows, run_export(site, f"glsl-{dtype}", feeds))) == []


def test_angles_are_reduced_exactly():
    """A compiler that regroups the parts of pi would lose most digits here."""
    x = np.random.default_rng(0).uniform(-8000, 8000, 1000).astype(np.float32)
    rows = {"sin": [x], "cos": [x * 1000]}
    assert list(mistakes(rows, run(*table_of(rows)))) == []


def test_exact_division():
    a, b = np.random.default_rng(0).standard_normal((2, 5000), np.float32)
    np.testing.assert_array_equal(run(*table_of({"divide": [a, b]}))["divide"], a / b)


@pytest.mark.parametrize(("before", "after"), [("float32", "int32"), ("float16", "int16")])
def test_bit_casts(before, after):
    x = np.array([0, -0.0, 1, -2.5, 1e-3, 60000, np.inf], before)
    for given, wanted in ((x, x.view(after)), (x.view(after), x)):
        (got,) = run(*single_operator("BitCast", given, to=element_type(wanted.dtype), opset=26)).values()
        assert got.tobytes() == wanted.tobytes()


def test_the_whole_library_compiles_in_chromium(chromium):
    calls = " ".join(f"{name}()" for name in (*functions(), "extractBits", "truncate_i32", "truncate_u32"))
    assert problems(chromium, ["\n".join([library.PRELUDE, *library.needed_by(calls), "void main() {}"])]) == []


def test_a_shader_carries_only_what_it_calls():
    heads = [text.partition("(")[0] for text in library.needed_by("gelu(x) + maximum(x, y)")]
    assert heads == ["bool is_nan", "float exp_of_any", "float erf_tail", "float gelu", "float maximum"]


def element_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def every_value(name):
    bits = (ml_dtypes.iinfo if "int" in name else ml_dtypes.finfo)(name).bits
    return np.arange(2**bits, dtype=f"u{np.dtype(name).itemsize}").view(name)


def check_exactly(nodes, feeds, weights=None):
    model = build(nodes, feeds, ["y"], weights, opset=29)
    expected = ReferenceEvaluator(load_from_string(model)).run(None, feeds)[0]
    np.testing.assert_array_equal(run(model, feeds)["y"], expected)


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("name", [*SMALL_FLOATS, "bfloat16", "float16"])
def test_rounding_on_and_beside_every_tie(name, saturate):
    values = every_value(name).astype(np.float64)
    values = np.unique(values[np.isfinite(values)])
    past_the_end = 1.5 * values[-1] - 0.5 * values[-2]
    ties = np.concatenate([(values[1:] + values[:-1]) / 2, [past_the_end, -past_the_end]]).astype(np.float32)
    odd = np.array([np.inf, -np.inf, np.nan, 3e38, 0], np.float32)
    x = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), odd])
    narrow = node("Cast", "x", "narrow", to=element_type(name), saturate=saturate)
    check_exactly([narrow, node("Cast", "narrow", "y", to=element_type("float32"))], {"x": x})


@pytest.mark.parametrize("name", [*SMALL_FLOATS, "bfloat16", "float16", "float8_e8m0fnu", "int4", "uint4", "int2"])
def test_every_code_of_a_weight_is_read(name):
    values = every_value(name)
    nodes = [node("Gather", "w places", "picked"), node("Cast", "picked", "y", to=element_type("float32"))]
    check_exactly(nodes, {"places": np.arange(values.size)}, {"w": values})


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [("int32", [0, -2, 2, 2**31 - 1, -(2**31)]), ("uint32", [0, 0, 2, 2**32 - 1, 0]), ("bool", [0, 1, 1, 1, 1])],
)
def test_floats_truncate_and_saturate(dtype, expected):
    x = np.array([0, -2.7, 2.7, 1e20, -1e20], np.float32)
    (got,) = run(*single_operator("Cast", x, to=element_type(dtype))).values()
    assert got.tolist() == expected
