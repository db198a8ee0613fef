"""The kernels that use subgroups, at the adapter's own size and where a shader cannot know the size."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest
from kernel_cases import CASES
from onnx_models import Stored, build, floats, integers, node, run_onnxruntime, single_operator
from plans import Runner, plan_of

from anygpu.codegen.target import Target
from anygpu.plan import Feature


def packed(dtype, rows, depth, columns, **layout):
    blocks = -(-depth // layout["block_size"]) if layout else 1
    weights = {"codes": integers(-8, 8, depth, columns).astype(dtype), "scale": floats(blocks, columns) / 40}
    weights["scale"] = weights["scale"] if layout else weights["scale"][0]
    nodes = [node("DequantizeLinear", "codes scale", "w", **layout), node("MatMul", "x w", "y")]
    return build(nodes, feeds := {"x": floats(rows, depth)}, ["y"], weights), feeds


def four_bits(*size):
    return packed(ml_dtypes.int4, *size, axis=0, block_size=16)


REDUCTIONS = ("softmax, rows", "softmax, columns", "layer norm", "RMS norm", "mean", "argmin", "argmax, columns")
MODELS = {name: CASES[name][0] for name in REDUCTIONS} | {
    "max": lambda: single_operator("ReduceMax", integers(-9999, 0, 2, 4101, dtype=np.int32), Stored([1])),
    "log-softmax, rows": lambda: single_operator("LogSoftmax", floats(5, 131)),
    "one row": lambda: single_operator("MatMul", floats(1, 1101), Stored(floats(1101, 37) / 32)),
    "batches of rows": CASES["matmul, deep"][0],
    "integers": lambda: single_operator(
        "MatMul", integers(-9, 9, 2, 33, dtype="i4"), integers(-9, 9, 33, 5, dtype="i4")
    ),
    "8-bit weights": lambda: packed(np.int8, 1, 301, 22),
    "4-bit weights": lambda: four_bits(2, 288, 40),
    "4-bit weights, odd sizes": lambda: four_bits(1, 203, 30),
}


def names_for(model, feeds, target):
    offered = []
    plan_of(model, feeds, target, lambda root, candidates: offered.extend(candidates) or candidates[0])
    names = [x.name for x in offered if "in subgroups" in x.name or x.name.startswith("matrix by vector")]
    assert names
    return names


def chooser(name):
    return lambda root, candidates: max(candidates, key=lambda x: x.name == name)


@pytest.mark.slow
@pytest.mark.parametrize("is_known", [True, False], ids=["own size", "any size"])
@pytest.mark.parametrize("case", MODELS)
def test_every_candidate_agrees_with_onnxruntime(case, is_known):
    model, feeds = MODELS[case]()
    target, (expected,) = Runner(model, "dawn").engine.target, run_onnxruntime(model, feeds)
    target = target if is_known else dataclasses.replace(target, subgroup_sizes=(4, 128))
    for name in names_for(model, feeds, target):
        runner = Runner(model, "dawn", chooser(name))
        runner.engine.target = target
        assert name in [step.kernel for step in runner.plan(feeds).steps]
        np.testing.assert_allclose(runner.run(feeds)[0], expected, rtol=2e-5, atol=2e-5, err_msg=name)


def test_a_row_that_fits_a_subgroup_needs_no_barrier():
    target = Target(features=frozenset({Feature.SUBGROUPS}), subgroup_sizes=(32, 32))
    for length, name, barriers in [(128, "4 by 32", 0), (512, "1 by 128", 1)]:
        model, feeds = single_operator("ReduceSum", floats(64, length), Stored([1]))
        (shader,) = plan_of(model, feeds, target, chooser(f"reduce: {name} threads in subgroups")).shaders
        assert "subgroupShuffleXor" in shader
        assert shader.count("workgroupBarrier") == barriers
