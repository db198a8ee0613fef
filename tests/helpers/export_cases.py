"""A small model for exports, and ways to check an export's results against ONNX Runtime."""

import numpy as np
import pytest
from onnx_models import assert_same, build, floats, node, run_onnxruntime
from web_pages import arrays

both_threads = pytest.mark.parametrize("worker", [False, True], ids=["main", "worker"])

X = {"x": floats(2, 8)}
WEIGHTS = {"w": floats(8, 300), "b": floats(300)}
DENSE_NODES = [node("MatMul", "x w", "a", name="product"), node("Add", "a b", "c"), node("Relu", "c", "y")]
DENSE = build(DENSE_NODES, {"x": (np.float32, ["batch", 8])}, ["y"], WEIGHTS)
RUN_X = "const x = new Float32Array(given); const feeds = { x: { data: x, shape: [2, 8] } };"


def check(site, model, *runs, worker=False, **options):
    results = site.run(site.export(model, runs[0], **options), *runs, worker=worker)
    for feeds, outputs in zip(runs, results):
        assert not isinstance(outputs, str), outputs
        assert_same(list(outputs.values()), run_onnxruntime(model, feeds))


def on_dense(site, name, body):
    return site.evaluate(name, RUN_X + body, X["x"].ravel().tolist())


def assert_dense(plain, x=X["x"]):
    assert_same([arrays(plain)["y"]], run_onnxruntime(DENSE, {"x": x}))
