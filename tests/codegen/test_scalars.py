"""Every row of the scalar table on the GPU, against NumPy in double precision, and in Chromium."""

import numpy as np
import pytest
from scalar_cases import VALUES, cases

from anygpu.codegen.target import Target
from anygpu.compiler import Signature, compile_graph
from anygpu.graph import Graph, ir
from anygpu.graph.expr import SCALARS, Guards
from anygpu.runtime import select
from anygpu.runtime.executor import Executor
from anygpu.runtime.gpu import open_gpu


def compiled(dtype, target):
    outputs, feeds = {}, {}
    for function, arrays in cases(dtype).items():
        named = {f"{function} {place}": array for place, array in enumerate(arrays)}
        inputs = [ir.placeholder(name, x.shape, x.dtype, ir.Pin(None)) for name, x in named.items()]
        outputs[function] = ir.elementwise(function, *inputs)
        feeds |= named
    signature = Signature({name: (x.shape, x.dtype) for name, x in feeds.items()}, Guards())
    return compile_graph(Graph(outputs), signature, target), feeds


@pytest.mark.parametrize("backend", ["webgpu", "opengl"])
@pytest.mark.parametrize("dtype", VALUES)
def test_scalar_operations(dtype, backend):
    gpu = open_gpu(select(backend))
    result, feeds = compiled(dtype, gpu.target)
    actual = Executor(gpu, result.plan, {}, result.weights).run(feeds, {})
    wrong = []
    for function, arrays in cases(dtype).items():
        got = actual[function]
        with np.errstate(all="ignore"):
            wide = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in arrays]
            expected = np.asarray(SCALARS[function].numpy(*wide)).astype(got.dtype)
            # Tails that fall towards zero are right only to within the rounding of 1.
            floor = 1e-6 if function in ("gelu", "sin", "cos", "tan") else 1e-30
            close = np.isclose(got, expected, 2e-5, floor, equal_nan=True) if got.dtype.kind == "f" else got == expected
        for i in np.flatnonzero(~close)[:4]:
            wrong.append(f"{function}{[x[i].item() for x in arrays]} is {got[i]}, not {expected[i]}")
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("dtype", VALUES)
def test_scalar_operations_compile_in_chromium(dtype, chromium):
    assert chromium.problems(compiled(dtype, Target())[0].plan.shaders) == []
