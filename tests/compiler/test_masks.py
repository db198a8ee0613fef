import numpy as np
import pytest
from onnx_models import build, check_model, floats, integers, node
from plans import plan_of


def masked(seen):
    """As transformers writes it."""
    nodes = [node("Expand", "seen shape", "all"), node("Where", "all zero low", "mask"), node("MatMul", "q k", "raw")]
    nodes += [node("Add", "raw mask", "scores"), node("Softmax", "scores", "p"), node("MatMul", "p v", "y")]
    feeds = {"q": floats(2, 3, 40, 8), "k": floats(2, 3, 8, 40, seed=1), "v": floats(2, 3, 40, 8, seed=2)}
    weights = {"shape": np.array([2, 1, 40, 40]), "zero": 0.0, "low": -1e30}
    (weights if seen.all() else feeds)["seen"] = seen
    return build(nodes, feeds, ["y"], weights), feeds


@pytest.mark.parametrize("seen", [np.ones((1, 1, 40, 1), bool), integers(0, 3, 2, 1, 1, 40) > 0])
def test_a_mask_is_never_stored_with_a_row_for_each_query(seen):
    model, feeds = masked(seen)
    check_model(model, feeds, "webgpu")
    assert all(shape[-2:] != (40, 40) for step in plan_of(model, feeds).steps for shape in step.work.inputs)
