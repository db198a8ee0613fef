"""Branches, loops, read-backs and state, on sources written straight in graph operations."""

from types import SimpleNamespace

import numpy as np
import pytest
from onnx_models import floats

from anygpu.graph import ir
from anygpu.runtime import select
from anygpu.runtime.engine import GpuEngine, NumpyEngine

INT32 = np.dtype(np.int32)


class Program:
    """`function` takes x, and the state by name. It returns y, or y and the new state."""

    def __init__(self, device, function, **state):
        self.traces = 0

        def trace(inputs):
            self.traces += 1
            result = function(**inputs)
            return result if state else {"y": result}

        source = SimpleNamespace(trace=trace, state=state, inputs=(), format="")
        self.engine = NumpyEngine(source) if device == "numpy" else GpuEngine(source, select(device))

    def __call__(self, x):
        return self.engine.run({"x": x}, ("y",))["y"]

    def steps(self, x):
        return {type(step).__name__ for step in self.engine.variant_for({"x": x}, ("y",))[0].plan.all_steps()}


def total(x):
    return ir.reduce("sum", x)


def test_a_branch_on_data_is_one_plan(device):
    program = Program(device, lambda x: ir.cond(total(x) > 0, lambda: [x * 2], lambda: [ir.softmax(-x)])[0] + 1)
    x = np.abs(floats(5))
    for _ in range(2):
        np.testing.assert_allclose(program(x), 2 * x + 1, rtol=1e-6)
        np.testing.assert_allclose(program(-x), np.exp(x) / np.exp(x).sum() + 1, rtol=1e-6)
    assert program.traces == 1
    assert device == "numpy" or "If" in program.steps(x)


def test_branches_of_different_shapes(device):
    program = Program(device, lambda x: ir.cond(total(x) > 0, lambda: [x[:2]], lambda: [x[:3] * 2])[0])
    x = np.abs(floats(100))
    for _ in range(2):
        np.testing.assert_array_equal(program(x), x[:2])
        np.testing.assert_array_equal(program(-x), -2 * x[:3])
    assert device == "numpy" or program.traces == 2


def test_a_loop_with_a_branch_inside_swaps_its_state(device):
    def steps_to_one(x):
        def body(state):
            n, count, a, b = state
            return [ir.cond(ir.equal(n % 2, 0), lambda: [n / 2], lambda: [3 * n + 1])[0], count + 1, b, a + x[1:3]]

        start = [ir.cast(x[0], INT32), ir.constant(0, INT32), x[3:5], x[5:7]]
        _, count, a, _ = ir.while_loop(lambda state: state[0] > 1, body, start)
        return a + count

    program = Program(device, steps_to_one)
    for n, trips in ((6, 8), (1, 0), (7, 16)):
        x = floats(70)
        x[0] = n
        np.testing.assert_allclose(program(x), x[3:5] + trips // 2 * x[1:3] + trips, rtol=1e-5)
    assert program.traces == 1
    assert device == "numpy" or {"Loop", "If"} <= program.steps(x)


def test_a_loop_of_known_length_is_unrolled():
    def thrice(x):
        return ir.while_loop(lambda s: s[0] < 3, lambda s: [s[0] + 1, s[1] * 2], [ir.constant(0), x])[1]

    program = Program("webgpu", thrice)
    np.testing.assert_array_equal(program(floats(70)), 8 * floats(70))
    assert program.steps(floats(70)) == {"Dispatch"}


def test_a_loop_whose_state_grows(device):
    program = Program(
        device, lambda x: ir.while_loop(lambda s: total(s[0]) < 500, lambda s: [ir.concat(s * 2)], [x])[0]
    )
    for value, size in ((1, 800), (4, 200), (9, 100)):
        np.testing.assert_array_equal(program(np.full(100, value, np.float32)), np.full(size, value))


def test_a_count_binds_a_symbol(device):
    def leading(x):
        (count,) = ir.sizes_of(total(ir.cast(x > 0, INT32)))
        head = ir.concat([ir.softmax(x[:4]), x[:count] * 2])
        (half,) = ir.sizes_of(total(ir.cast(head > 1, INT32)))
        return ir.concat([head, x[:half]])

    program = Program(device, leading)
    for count in (30, 7, 99, 1, 0, 50, 0):
        x = np.where(np.arange(100) < count, 1, -1).astype(np.float32)
        expected = np.concatenate([np.exp(x[:4]) / np.exp(x[:4]).sum(), x[:count] * 2, x[:count]])
        np.testing.assert_allclose(program(x), expected, rtol=1e-6)
    assert device == "numpy" or program.traces == 2, "one plan for every positive count, and one for none"


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_state_lasts_until_reset(device, dtype):
    program = Program(device, lambda x, past: {"y": past + x, "past": past + x}, past=np.array([1, -2, 3], dtype))
    for _ in range(2):
        assert [program(np.ones(3, dtype)).tolist() for _ in range(3)] == [[2, -1, 4], [3, 0, 5], [4, 1, 6]]
        program.engine.reset()


def test_a_mask_and_a_sort_on_a_count_need_no_new_plan():
    def function(x):
        count = ir.sizes_of(ir.reduce("sum", ir.cast(x > 0, INT32)))[0]
        masked = ir.where(ir.iota(100) < ir.sizes(np.array(count, object), np.dtype(np.int64)), x, 0)
        return ir.topk(masked[: count + 1], count, largest=False)[0]

    program = Program("webgpu", function)
    for count in (50, 7, 98, 31):
        x = np.abs(floats(100, seed=count)) * np.where(np.arange(100) < count, 1, -1).astype(np.float32)
        x[0] = np.inf
        np.testing.assert_array_equal(program(x), np.sort(np.append(x[:count], np.float32(0)))[:count])
    assert program.traces == 1


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.uint32])
def test_padding_never_wins_a_sort_of_changing_length(largest, dtype):
    programs = [Program(device, lambda x: ir.argsort(x, x.shape[1], largest=largest)) for device in ("numpy", "webgpu")]
    extremes = [np.nan, np.inf, -np.inf, 0] if dtype == np.float32 else [np.iinfo(dtype).min, np.iinfo(dtype).max, 3]
    for length in (5, 9, 30, 17):
        x = np.random.default_rng(length).choice(extremes, (3, length)).astype(dtype)
        np.testing.assert_array_equal(programs[1](x), programs[0](x))
    assert programs[1].traces == 2
