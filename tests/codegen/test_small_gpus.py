"""Kernels for simulated GPUs: within their limits, short, suited to their width, and right."""

import random
import re

import numpy as np
import pytest
from kernel_cases import CASES
from onnx_models import run_onnxruntime
from plans import Runner
from small_gpus import SMALL_GPUS, excesses, longest_submission

from anygpu.codegen.target import Target
from anygpu.compiler import Signature, compile_graph
from anygpu.graph import Graph, ir
from anygpu.graph.dtypes import FLOAT32
from anygpu.graph.expr import Guards
from anygpu.graph.precision import FULL, HALF
from anygpu.plan import Feature


def compiled(target, function, *shapes, precision=FULL):
    inputs = [ir.placeholder(f"x{number}", shape, FLOAT32, ir.Pin(None)) for number, shape in enumerate(shapes)]
    signature = Signature({f"x{number}": (shape, FLOAT32) for number, shape in enumerate(shapes)}, Guards())
    return compile_graph(Graph({"y": function(*inputs)}), signature, target, precision=precision).plan


def large_layers(rng):
    def size(low, high):
        return round(low * (high / low) ** rng.random())

    (rows, depth, columns), (side, inputs, outputs) = (
        (size(1, 5000) for _ in range(3)),
        (size(9, 250) for _ in range(3)),
    )
    window = (1, 1), [(1, 1)] * 2, (1, 1)
    yield ir.matmul, (rows, depth), (depth, columns)
    yield (lambda x, w: ir.conv(x, w, *window)), (2, side, side, inputs), (3, 3, inputs, outputs)
    yield (lambda q, k: ir.attention(q, k, k, 0.1)), (8, rows, width := rng.choice([32, 64, 128])), (8, columns, width)
    yield ir.softmax, (rows, columns)
    yield (lambda x: ir.topk(x, min(columns, 100))[1]), (rows, columns)


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL_GPUS)
def test_random_layers_fit_and_are_cut_short(name):
    gpu, rng, on_matrices = SMALL_GPUS[name], random.Random(name), False
    layers = [(ir.matmul, (5000, 5000), (5000, 5000)), *(layer for _ in range(6) for layer in large_layers(rng))]
    for layer in layers:
        for precision in (FULL, HALF):
            plan = compiled(gpu.target, *layer, precision=precision)
            assert excesses(plan, {}, gpu.target) == [], layer
            assert longest_submission(plan, {}, gpu.gpu.speed) <= 0.5, layer
            on_matrices |= any(Feature.MATRICES in step.features for step in plan.steps)
    assert on_matrices == (name == "Apple")


def test_the_check_of_limits_finds_an_excess():
    plan = compiled(Target(), ir.matmul, (512, 512), (512, 512))
    assert len(excesses(plan, {}, Target(storage_buffers=2, workgroup_bytes=256, workgroup_threads=32))) >= 3


@pytest.mark.parametrize("name", SMALL_GPUS)
def test_a_narrow_gpu_is_spared_the_splits_that_fill_a_wide_one(name):
    def splits(target, *layer):
        found = re.search(r"(\d+) splits", compiled(target, *layer).steps[0].kernel)
        return int(found[1]) if found else 1

    for layer in [
        (ir.matmul, (64, 8192), (8192, 256)),
        (lambda q, k: ir.attention(q, k, k, 0.1), (4, 64, 64), (4, 4096, 64)),
    ]:
        assert splits(SMALL_GPUS[name].target, *layer) <= splits(Target(), *layer) / 2


def test_tiles_fit_the_registers():
    def sums(target):
        kernel = compiled(target, ir.matmul, (4096, 4096), (4096, 4096)).steps[0].kernel
        return np.prod([int(x) for x in kernel.split(", ")[1].split()[0].split("x")])

    assert sums(Target(workgroup_bytes=48 << 10)) == 128
    assert sums(SMALL_GPUS["phone"].target) <= 32 < sums(SMALL_GPUS["Apple"].target) <= 64


@pytest.mark.slow
@pytest.mark.parametrize(("name", "case"), [(list(SMALL_GPUS)[i % 3], case) for i, case in enumerate(CASES)])
def test_their_kernels_agree_with_onnxruntime(name, case, dawn):
    model, feeds = CASES[case][0]()
    runner = Runner(model, dawn)
    runner.engine.target = SMALL_GPUS[name].target_on(dawn)
    assert excesses(runner.plan(feeds), {}, runner.engine.target) == []
    for got, wanted in zip(runner.run(feeds), run_onnxruntime(model, feeds), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=2e-5, atol=2e-5)
