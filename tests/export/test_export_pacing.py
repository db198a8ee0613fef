"""An export has kernels for the class of GPU that it is told, and a page cuts its long runs."""

import json

import numpy as np
import onnx
import pytest
from onnx_models import Stored, build, floats, node, run_onnxruntime, single_operator
from web_pages import arrays, fed

import anygpu
from anygpu.codegen.target import GPU_CLASSES
from anygpu.plan.pacing import Speed


def test_a_class_of_gpu_decides_the_kernels(tmp_path):
    model, feeds = single_operator("MatMul", floats(64, 2048), Stored(floats(2048, 256)))
    subject, kernels = anygpu.load(model, "numpy"), {}
    for gpu in (None, "server", "phone"):
        subject.export(folder := tmp_path / str(gpu), feeds, ["webgpu"], gpu=gpu)
        kernels[gpu] = {x["kernel"] for path in folder.glob("plan-*") for x in json.loads(path.read_text())["steps"]}
    assert kernels[None] == kernels["server"] != kernels["phone"]
    for backend in ("webgpu", "webgl"):
        with pytest.raises(anygpu.InputError, match="server, desktop, laptop, phone"):
            subject.export(tmp_path / "bad", feeds, [backend], gpu="toaster")


@pytest.mark.parametrize("lengths", [[701], [3, 701]], ids=["fixed", "open"])
def test_a_page_cuts_long_dispatches_and_no_short_ones(site, monkeypatch, lengths):
    monkeypatch.setitem(GPU_CLASSES, "phone", GPU_CLASSES["phone"]._replace(speed=Speed(4, 1e7, 2e6)))
    nodes = [node("MatMul", "x w", "a"), node("Softmax", "a", "b"), node("MatMul", "b w", "y")]
    proto = onnx.load_from_string(build(nodes, {"x": floats(1, 32)}, ["y"], {"w": floats(32, 32) / 4}))
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    model = proto.SerializeToString()
    function, examples = anygpu.load(model, "numpy"), [{"x": floats(rows, 32)} for rows in lengths]
    body = """const model = await load();
        const { submit } = GPUQueue.prototype;
        const results = [];
        for (const feeds of given) {
            let count = 0;
            GPUQueue.prototype.submit = function (list) { return (count += list.length), submit.call(this, list); };
            results.push([plain(await model.run(Object.fromEntries(feeds))), count]);
        }
        return results;"""
    runs = [{"x": floats(rows, 32, seed=seed)} for seed in range(3) for rows in lengths]
    results = site.evaluate(site.export(function, examples, dynamic=False), body, list(map(fed, runs)))
    for feeds, (outputs, submissions) in zip(runs, results, strict=True):
        np.testing.assert_allclose(arrays(outputs)["y"], run_onnxruntime(model, feeds)[0], atol=1e-5)
        assert submissions >= 6 if len(feeds["x"]) > 3 else submissions == 1
