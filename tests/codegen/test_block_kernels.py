"""The kernels for weights in blocks, against the `gguf` package's dequantiser and NumPy in float64."""

import dataclasses

import gguf
import ml_dtypes
import numpy as np
import onnx
import pytest
from backends import in_page
from onnx_models import build, floats, integers, node, run_onnxruntime
from plans import plan_of

from anygpu.errors import InputError
from anygpu.frontends import Source
from anygpu.graph import ir
from anygpu.graph.precision import FULL, HALF
from anygpu.graph.primitives.block_products import GATES
from anygpu.graph.primitives.packed import FIELDS
from anygpu.runtime import select
from anygpu.runtime.engine import GpuEngine, NumpyEngine

FLOATS = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
LAYOUTS = [name for name in FIELDS if not name.startswith("int4")]
ACTIVATIONS = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "tanh gelu": lambda x: 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
}


@dataclasses.dataclass(eq=False)
class Bytes:
    data: np.ndarray

    def read(self, start, count):
        return self.data.reshape(-1)[start : start + count]


def weights(layout, *shape, seed=0, size=1.0):
    """A node of random blocks, and its values."""
    if layout in FLOATS:
        values = (floats(*shape, seed=seed) * size / 16).astype(FLOATS[layout])
        return ir.packed_weights(Bytes(values.view(np.uint8)), layout, shape), values.astype(np.float64)
    kind, random = gguf.GGMLQuantizationType[layout.upper()], np.random.default_rng(seed)
    count, length = gguf.GGML_QUANT_SIZES[kind]
    data = random.integers(0, 256, (np.prod(shape) // count, length), np.uint8)
    first = {"q2_k": 80, "q3_k": 108, "q6_k": 208}.get(layout, 0)
    for start in range(first, first + (4 if layout in ("q4_1", "q5_1", "q2_k", "q4_k", "q5_k") else 2), 2):
        scales = random.uniform(-1, 1, (len(data), 1)) * size / (64 if count == 32 else 1024)
        data[:, start : start + 2] = scales.astype(np.float16).view(np.uint8)
    return ir.packed_weights(Bytes(data), layout, shape), gguf.dequantize(data, kind).reshape(shape).astype(np.float64)


@dataclasses.dataclass(eq=False)
class Function(Source):
    function: object

    def trace(self, inputs):
        return {"y": self.function(*inputs.values())}


def engine_of(function, device="webgpu", precision=FULL, name=None, **target):
    def choose(node, found):
        offered.append([candidate.name for candidate in found])
        return next((candidate for candidate in found if candidate.name == name), found[0])

    offered = []
    engine = GpuEngine(Function(function), select(device), precision, choose)
    engine.target, engine.offered = dataclasses.replace(engine.target, **target), offered
    return engine


def check(engine, wanted, *inputs, tolerance=2e-6):
    got = engine.run({f"x{number}": x for number, x in enumerate(inputs)}, ("y",))["y"]
    assert got.shape == wanted.shape and np.abs(got - wanted).max() <= tolerance * np.abs(wanted).max()
    return [step.kernel for step in engine.latest.plan.steps] if isinstance(engine, GpuEngine) else []


def linear(w):
    return lambda x: ir.matmul(x, ir.transpose(w))


def rms(x):
    return x / np.sqrt(np.mean(np.square(x, dtype=np.float64), -1, keepdims=True) + 1e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_copy_of_a_matrix_serves_look_ups_and_products(layout):
    (w, values), ids, x = weights(layout, 40, 512), integers(-40, 40, 2, 3), floats(1, 512)
    engine = engine_of(lambda ids, x: ir.concat([ir.reshape(ir.take(w, ids), (-1,)), linear(w)(x)[0]]))
    check(engine, np.concatenate([values[ids].ravel(), values @ x[0]]), ids, x)
    assert engine.latest.plan.bytes("weight", {}) == w.inputs[0].size
    check(NumpyEngine(Function(linear(w))), x @ values.T, x)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_many_rows(layout, dawn):
    (w, values), x = weights(layout, 27, 256), floats(2, 19, 256)
    assert "staged" in check(engine_of(linear(w)), x @ values.T, x)[0]
    # A real GPU would keep so small a product off its matrix units.
    check(engine := engine_of(linear(w), dawn, HALF), x @ values.T, x, tolerance=1e-3)
    name = next(name for name in engine.offered[-1] if "matrix units" in name)
    assert name in check(engine_of(linear(w), dawn, HALF, name), x @ values.T, x, tolerance=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 3, 37])
def test_every_candidate(rows, dawn):
    (w, values), x, skip = weights("q4_0", 45, 32 * 37), floats(rows, 32 * 37), floats(rows, 45, seed=1)
    gain, is_software = floats(32 * 37, seed=2), rows > 4 and not dawn.is_hardware

    def layer(x, skip):
        return linear(w)(ir.normalize(x, -1, 1e-5, centred=False) * ir.constant(gain)) + skip

    wanted, tolerance = (rms(x) * gain) @ values.T + skip, 1e-3 if rows > 4 else 2e-6
    check(engine := engine_of(layer, dawn, HALF, is_software=is_software), wanted, x, skip, tolerance=tolerance)
    names = sorted(name for name in engine.offered[-1] if "staged" not in name)
    for name in names[:: 1 if dawn.is_hardware and rows == 1 else 5]:
        engine = engine_of(layer, dawn, HALF, name, is_software=is_software)
        assert check(engine, wanted, x, skip, tolerance=tolerance)[-1] == name


@pytest.mark.parametrize(("gate", "library"), list(zip(ACTIVATIONS, ["dawn", "wgpu"])))
def test_a_gated_layer_of_one_row_takes_two_dispatches(gate, library):
    (a, a_values), (b, b_values) = weights("q4_0", 96, 256), weights("q6_k", 96, 256, seed=1)
    (c, c_values), x = weights("q8_0", 256, 96, seed=2), floats(1, 1, 256)

    def layer(x):
        normed = ir.normalize(x, -1, 1e-5, centred=False)
        activated = ir.gelu(linear(a)(normed), approximate=True) if "gelu" in gate else GATES[gate](linear(a)(normed))
        return x + linear(c)(activated * linear(b)(normed))

    wanted = x + (ACTIVATIONS[gate](rms(x) @ a_values.T) * (rms(x) @ b_values.T)) @ c_values.T
    assert len(check(engine_of(layer, library), wanted, x)) == 2


def test_products_of_one_layout_are_joined_and_none_is_widened():
    parts, x = [weights(layout, 16, 256, seed=n) for n, layout in enumerate(["q4_k", "q6_k", "q4_k"])], floats(1, 256)
    fused, values = weights("q5_0", 32, 256)
    parts += [(fused[:16], values[:16]), (fused[16:], values[16:])]

    def layer(x):
        heads = [ir.reshape(linear(w)(x), (4, 4)) for w, _ in parts]
        return sum(heads[1:], heads[0]) + ir.reshape(linear(parts[0][0])(x * x) * 0.5, (4, 4))

    wanted = sum(x @ values.T for _, values in parts) + (x * x) @ parts[0][1].T * 0.5
    kernels = check(engine := engine_of(layer), wanted.reshape(4, 4), x)
    assert sum("blocks" in name for name in kernels) == 4 and engine.latest.plan.bytes("weight", {}) < 17_000


@pytest.mark.parametrize("binding_bytes", [1 << 27, 1 << 11])
def test_experts(binding_bytes):
    (a, a_values), stacked = weights("q4_0", 5, 24, 64), [weights("bf16", 24, 64, seed=n) for n in range(5)]
    b, b_values = ir.stack([w for w, _ in stacked]), np.stack([values for _, values in stacked])
    x, chosen = floats(3, 1, 64), integers(0, 5, 3, 2)

    def layer(x, chosen):
        return GATES["silu"](ir.expert_product(x, a, chosen)) * ir.expert_product(x, b, chosen)

    gate, up = (np.einsum("tk,tenk->ten", x[:, 0], values[chosen]) for values in (a_values, b_values))
    wanted = ACTIVATIONS["silu"](gate) * up
    assert len(check(engine_of(layer), wanted, x, chosen)) == 1
    check(engine_of(layer, binding_bytes=binding_bytes * 4), wanted, x, chosen)
    check(NumpyEngine(Function(layer)), wanted, x, chosen)


@pytest.mark.parametrize("rows", [1, 9])
def test_a_matrix_larger_than_a_binding(rows):
    (w, values), ids = weights("q8_0", 300, 64), integers(0, 300, rows)
    check(engine_of(lambda ids: linear(w)(ir.take(w, ids)), binding_bytes=1 << 13), values[ids] @ values.T, ids)


def test_an_unknown_token_is_an_error():
    w, values = weights("q4_0", 8, 32)
    with pytest.raises(InputError, match="8"):
        check(engine_of(lambda ids: ir.take(w, ids)), values[:2], np.array([1, 8]))


@pytest.mark.parametrize(("layout", "size"), [("q8_0", 2e6), ("q4_1", 2e6), ("bf16", 1e8), ("bf16", 1e-8)])
def test_weights_outside_float16s_range(layout, size, dawn):
    (w, values), x = weights(layout, 64, 64, size=size), floats(64, 64)
    check(engine_of(linear(w), dawn, HALF), x @ values.T, x, tolerance=1e-3)


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(("rows", "dtype"), [(1, np.float32), (1, np.float16), (21, np.float32)])
def test_four_bit_weights_of_onnx_take_these_kernels_on_every_backend(rows, dtype, has_zeros, backend):
    stored = {"codes": integers(0, 256, 36, 4, 16, dtype=np.uint8), "scales": (floats(144) / 16).astype(dtype)}
    stored |= {"zeros": integers(0, 256, 72, dtype=np.uint8)} if has_zeros else {}
    layer = node("MatMulNBits", ["x", *stored], "y", domain="com.microsoft", K=128, N=36, bits=4, block_size=32)
    model = build([layer], feeds := {"x": floats(rows, 128).astype(dtype)}, ["y"], stored)
    (got,), (wanted,) = backend(model, feeds), run_onnxruntime(model, feeds)
    np.testing.assert_allclose(got, wanted, atol=1e-4 if dtype == np.float32 else 2e-2)
    assert plan_of(model, feeds).steps[0].kernel.startswith("blocks")


@pytest.mark.parametrize("layout", LAYOUTS[3:])
def test_a_page_reads_blocks(layout, site):
    w, values = weights(layout, 8, 256)
    unpack = node("DequantizePacked", "data", "w", format=f"gguf:{layout}", shape=[8, 256])
    nodes, data = [unpack, node("Gemm", "x w", "y", transB=1)], ir.value_of(w.inputs[0]).ravel()
    model = build(nodes, feeds := {"x": floats(1, 256)}, ["y"], {"data": data}, opset=onnx.defs.onnx_opset_version())
    np.testing.assert_allclose(
        in_page(site, model, feeds)[0], feeds["x"] @ values.T, atol=1e-5 * np.abs(values).sum(1).max()
    )
