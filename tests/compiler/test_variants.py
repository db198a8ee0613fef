"""Groups that differ only in numbers share a shader, which takes those in its uniform."""

import numpy as np
import pytest
from onnx_models import assert_same, floats, node, run_onnxruntime
from plans import Runner, plan_of
from variant_cases import CASES, joined, look_ups, scaled

import anygpu
from anygpu.compiler.forms import MOST_VARIANTS


@pytest.mark.parametrize("case", CASES)
def test_many_variants_take_a_few_shaders(case):
    model, runs = CASES[case]()
    runner = Runner(model)
    for feeds in runs:
        assert_same(runner.run(feeds), run_onnxruntime(model, feeds))
        assert len(runner.plan(feeds).shaders) <= 4


def test_a_few_variants_keep_their_literals():
    model, (feeds,) = scaled(MOST_VARIANTS)
    assert not any(step.symbols for step in plan_of(model, feeds).steps)


def test_a_place_in_the_uniform_keeps_vectors():
    model, (feeds,) = scaled(40, axis=1)
    (shader,) = plan_of(model, feeds).shaders
    assert shader.count("array<vec4<f32>>") == 2


@pytest.mark.parametrize("culprit", [0, 13, 29])
def test_a_shared_shader_names_the_node_with_the_bad_index(culprit):
    model, (feeds,) = look_ups(30)
    with pytest.raises(anygpu.InputError, match=f'"look-up {culprit}" got index 7'):
        Runner(model).run(feeds | {f"i{culprit}": np.array([0, 7, 1])})


@pytest.mark.parametrize("op_type", ["Mul", "Div", "Sub", "Min"])
def test_special_scalars_keep_their_bits(op_type):
    values = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 3e38, 0.1, -7, 2, 0.25, 3])
    weights = {f"f{n}": np.array(value) for n, value in enumerate(values)}
    model, _ = joined(len(values), lambda n, name: [node(op_type, f"x f{n}", name)], shapes=[(1, 4)], weights=weights)
    x = np.float32([[0, -1.5, np.inf, 3]])
    with np.errstate(all="ignore"):
        expected = {"Mul": np.multiply, "Div": np.divide, "Sub": np.subtract, "Min": np.minimum}[op_type](
            x, values[:, None]
        )
    np.testing.assert_allclose(Runner(model).run({"x": x})[0], expected, rtol=1e-7, atol=2e-38)


@pytest.mark.parametrize("seed", range(6))
def test_random_windows_of_a_reshaped_tensor(seed):
    random = np.random.default_rng(seed)
    count, width, unit = 24, int(random.choice([1, 4, 6])), int(random.choice([1, 2, 4, 12]))
    weights = {"flat": [2, 120], "axis": [1], "w": floats(width, 4)}
    for n, start in enumerate(unit * random.integers(0, 114 // unit, count)):
        weights |= {f"from{n}": [int(start)], f"to{n}": [int(start) + width], f"f{n}": random.normal()}

    def part(n, name):
        turned = [node("Transpose", "x", "t", perm=[0, 2, 1]), node("Reshape", "t flat", "r")] * (n == 0)
        last = node("MatMul", f"a{n} w", name) if seed % 2 else node("Neg", f"a{n}", name)
        return [*turned, node("Slice", f"r from{n} to{n} axis", f"s{n}"), node("Add", f"s{n} f{n}", f"a{n}"), last]

    model, (feeds,) = joined(count, part, int(random.integers(2)), [(2, 12, 10)], weights=weights)
    assert_same(Runner(model).run(feeds), run_onnxruntime(model, feeds))
