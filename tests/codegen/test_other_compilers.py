"""The forms of shaders that Direct3D's FXC and Metal's compiler need. scripts/windows.py runs FXC itself."""

import dataclasses
import re

import numpy as np
import pytest
from kernel_cases import CASES
from onnx_models import run_onnxruntime
from plans import Runner

from anygpu.codegen.target import Target
from anygpu.codegen.wgsl.fxc import for_fxc
from anygpu.codegen.wgsl.kernels import gemm_tiles
from anygpu.compiler import compile_graph
from anygpu.profiling.doctor.kernels import kernel_checks
from anygpu.runtime import gpu, select
from anygpu.runtime.engine.tracing import examples_of, trace


def test_arrays_get_one_axis_and_loops_hide_their_lengths():
    shader = """var<workgroup> tile: array<array<array<vec4<f32>, 5>, 3>, 2>;
var<workgroup> line: array<atomic<i32>, 7>;
fn other() { for (var i = 0; i < 3; i += 1) {} }
fn main(@builtin(workgroup_id) group_id: vec3u) {
    for (var i = thread; i < min(a, 9); i += 1) { tile[1][tile[0][0][x[1]].x][i] = my_tile[2] + own.tile[3]; }
}"""
    inner = "tile[15 * i32(0) + 5 * i32(0) + 1 * i32(x[1])].x"
    changes = {
        "array<array<array<vec4<f32>, 5>, 3>, 2>": "array<vec4<f32>, 30>",
        "tile[1][tile[0][0][x[1]].x][i]": f"tile[15 * i32(1) + 5 * i32({inner}) + 1 * i32(i)]",
        "min(a, 9)": "min(a, 9) - i32((group_id.z >> 8u) << 23u)",
    }
    assert for_fxc(shader) == re.sub("|".join(map(re.escape, changes)), lambda found: changes[found[0]], shader)


@pytest.fixture
def as_on_direct3d(monkeypatch):
    monkeypatch.setattr(gpu, "_open", {})
    opened = gpu.open_gpu(select("webgpu"))
    opened.target = dataclasses.replace(opened.target, features=frozenset(), matrix_shapes=(), compiles_with_fxc=True)


def assert_right(case, choose):
    model, feeds = CASES[case][0]()
    for got, wanted in zip(Runner(model, choose=choose).run(feeds), run_onnxruntime(model, feeds)):
        np.testing.assert_allclose(got, wanted, rtol=2e-5, atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_default_kernels_are_right_in_their_forms_for_fxc(as_on_direct3d, case):
    assert_right(case, lambda node, candidates: candidates[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({tiling.name for tiling in gemm_tiles._SHALLOW_TILINGS}))
def test_so_is_each_tiling_that_only_fxc_gets(as_on_direct3d, name):
    assert_right("matmul", lambda node, candidates: next(x for x in candidates if x.name == f"matmul: {name}"))


@pytest.mark.slow
@pytest.mark.parametrize("check", [x for x in kernel_checks() if not x.is_on_device], ids=lambda check: check.name)
def test_no_thread_shares_a_value_through_a_plain_variable(check):
    """Metal's compiler, as wgpu and Firefox call it, may carry a load of one past a barrier."""
    traced = trace(check, examples_of(check.feeds), check.names)
    shaders = compile_graph(traced.graph, traced.signature, Target(), precision=check.precision).plan.shaders
    types = re.findall(r"var<workgroup> \w+: (\w+)", "\n".join(shaders))
    assert shaders and set(types) <= {"array", "atomic"}
