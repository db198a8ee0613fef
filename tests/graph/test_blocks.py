"""Block-quantised weights, against NumPy. ONNX's reference checks every GGUF layout in the ONNX reader's tests."""

import numpy as np
import pytest
from test_images import Program

import anygpu
from anygpu.graph import ir


def codes(bits, *shape):
    return np.random.default_rng(shape).integers(0, 2**bits, shape, np.uint8)


def scales_of(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(np.float16)


def packed(values, bits):
    return np.packbits(values[..., None] >> np.arange(bits, dtype=np.uint8) & 1, None, "little").reshape(
        len(values), -1
    )


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zero_points", ["none", "packed", "floats"])
def test_blocks_with_a_short_last_one(device, bits, zero_points):
    q, scales = codes(bits, 3, 32), scales_of(3, 4).astype(np.float32)
    zeros = np.full((3, 4), 2 ** (bits - 1)) if zero_points == "none" else codes(bits, 3, 4)
    given = {"none": [], "packed": [packed(zeros, bits)], "floats": [zeros.astype(np.float32)]}[zero_points]
    program = Program(lambda *parts: ir.dequantise_blocks(*parts, bits=bits, block_size=8, length=29), device)
    expected = (q.astype(np.float32) - np.repeat(zeros, 8, 1)) * np.repeat(scales, 8, 1)
    np.testing.assert_allclose(program(packed(q, bits), scales, *given), expected[:, :29], rtol=1e-6)


def test_codes_that_name_their_blocks(device):
    q, scales, block_of = codes(4, 3, 16), scales_of(3, 2).astype(np.float32), codes(1, 16).astype(np.int32)
    program = Program(lambda x, s, of: ir.dequantise_blocks(x, s, bits=4, block_size=8, block_of=of), device)
    np.testing.assert_allclose(program(packed(q, 4), scales, block_of), (q - 8.0) * scales[:, block_of], rtol=1e-6)


def q4_0():
    d, q = scales_of(4, 1), codes(4, 4, 32)
    return [d, q[:, :16] | q[:, 16:] << 4], d * (q - 8.0)


def q5_1():
    (d, m), q = scales_of(2, 4, 1), codes(5, 4, 32)
    return [d, m, packed(q >> 4, 1), q[:, :16] & 15 | q[:, 16:] << 4], d * q.astype(float) + m


def q8_0():
    d, q = scales_of(4, 1), codes(8, 4, 32).view(np.int8)
    return [d, q], d * q.astype(float)


def q4_k():
    (d, m), (s, t), q = scales_of(2, 4, 1), codes(6, 2, 4, 8), codes(4, 4, 4, 2, 32)
    factors = [*(x[:, :4] | x[:, 4:] >> 4 << 6 for x in (s, t)), s[:, 4:] & 15 | t[:, 4:] << 4]
    scales, offsets = (np.repeat(a * b.astype(float), 32, 1) for a, b in ((d, s), (m, t)))
    return [d, m, *factors, (q[:, :, 0] | q[:, :, 1] << 4).reshape(4, -1)], scales * q.reshape(4, -1) - offsets


@pytest.mark.parametrize("layout", [q4_0, q5_1, q8_0, q4_k])
def test_gguf_layouts(device, layout):
    fields, expected = layout()
    data = np.concatenate([field.view(np.uint8) for field in fields], 1).ravel()
    expected = expected.reshape(2, -1)
    result = Program(lambda x: ir.dequantise_gguf(x, layout.__name__, expected.shape), device)(data)
    np.testing.assert_allclose(result, expected, rtol=1e-6, atol=1e-5)


def test_too_few_bytes_are_refused():
    with pytest.raises(anygpu.InputError, match="takes 36 bytes"):
        Program(lambda x: ir.dequantise_gguf(x, "q4_0", (2, 32)))(codes(8, 35))
