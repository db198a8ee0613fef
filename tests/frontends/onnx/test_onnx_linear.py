"""Matrix products and attention, against ONNX Runtime and NumPy."""

import numpy as np
import pytest
from onnx_models import Stored, assert_same, check_operator, floats, integers, run_operator

import anygpu


@pytest.mark.parametrize(
    ("a", "b"),
    [((5,), (5,)), ((5,), (2, 5, 3)), ((2, 3, 5), (5,)), ((1, 3, 5), (5, 1)), ((2, 1, 3, 5), (4, 5, 6))],
)
def test_matmul_broadcasts(device, a, b):
    check_operator(device, "MatMul", floats(*a), floats(*b, seed=1))


def test_matmul_of_integers_and_of_nothing(device):
    check_operator(device, "MatMul", integers(-9, 9, 3, 4), integers(-9, 9, 4, 2))
    assert_same(run_operator(device, "MatMul", floats(2, 0), floats(0, 2)), [np.zeros((2, 2), np.float32)])


def test_matmul_sums_float16_in_float32(device):
    result = run_operator(device, "MatMul", np.float16([[300] * 4 + [-300] * 4]), np.full((8, 1), 100, np.float16))
    assert_same(result, [np.float16([[0]])])


@pytest.mark.parametrize(
    ("shapes", "attributes"),
    [
        ([(3, 4), (4, 5)], {}),
        ([(4, 3), (4, 5), (5,)], {"transA": 1, "alpha": 0.5, "opset": 7}),
        ([(3, 4), (5, 4), (3, 1)], {"transB": 1, "beta": -2.0}),
        ([(4, 3), (5, 4), ()], {"transA": 1, "transB": 1, "beta": 0.0}),
    ],
)
def test_gemm(device, shapes, attributes):
    check_operator(device, "Gemm", *(floats(*shape) for shape in shapes), **attributes)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd, bhkd -> bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("bchw,bnc->bnhw", [(1, 3, 4, 5), (1, 2, 3)]),
        ("ba", [(2, 3)]),
        ("aB,Bc", [(2, 3), (3, 4)]),
        ("ii", [(4, 4)]),
        ("...iji->...ij", [(2, 3, 4, 3)]),
        ("i,j->ij", [(3,), (4,)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("ij,ij->j", [(1, 4), (3, 4)]),
        (",ij->", [(), (3, 4)]),
        ("ij,jk->ik", [(2, 0), (0, 3)]),
    ],
)
def test_einsum(device, equation, shapes):
    inputs = [floats(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    assert_same(run_operator(device, "Einsum", *inputs, equation=equation), [np.einsum(equation, *inputs)])


@pytest.mark.parametrize("equation", ["i", "ijk", "ij,jk", "ij->ii", "ij->k", "i.j", "ii"])
def test_einsum_refuses_an_equation_that_does_not_fit(equation):
    with pytest.raises(anygpu.ModelError, match="einsum"):
        run_operator("numpy", "Einsum", floats(2, 3), equation=equation)


Q, K, V = floats(2, 4, 3, 8), floats(2, 2, 5, 8), floats(2, 2, 5, 6)
PAST = [floats(2, 2, 4, 8), floats(2, 2, 4, 6)]


@pytest.mark.parametrize(
    ("extra", "attributes"),
    [
        ([], {}),
        ([], {"is_causal": 1, "scale": 0.2}),
        ([floats(3, 5)], {"softcap": 2.0}),
        ([floats(2, 4, 3, 5) > -1], {}),
        ([floats(2, 1, 3, 9), *PAST], {"is_causal": 1, "outputs": 3}),
        ([floats(3, 9), *PAST], {"qk_matmul_output_mode": 3, "outputs": 4}),
        ([None, None, None, [5, 3]], {"opset": 24}),
    ],
)
def test_attention(device, extra, attributes):
    check_operator(device, "Attention", Q, K, V, *extra, **{"opset": 23, **attributes})


def test_attention_with_heads_side_by_side(device):
    inputs = [floats(2, 5, 12, seed=seed) for seed in range(3)]
    check_operator(device, "Attention", *inputs, q_num_heads=3, kv_num_heads=3, is_causal=1, opset=23)


def test_attention_to_nothing_gives_zeros(device):
    result = run_operator(device, "Attention", Q, K, V, np.zeros((3, 5), bool), opset=23)
    assert_same(result, [np.zeros((2, 4, 3, 6), np.float32)])


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(device, interleaved):
    options = {"interleaved": interleaved, "opset": 23}
    tables = [Stored(floats(9, 4, seed=seed)) for seed in (0, 1)]
    check_operator(device, "RotaryEmbedding", Q, *tables, integers(0, 9, 2, 3), **options)
    inputs = [floats(2, 3, 16), floats(2, 3, 2), floats(2, 3, 2, seed=1)]
    check_operator(device, "RotaryEmbedding", *inputs, num_heads=2, rotary_embedding_dim=4, **options)
