"""What holds for every primitive, and the names that anygpu adds to a model's own."""

import dataclasses
import json
import pickle

import numpy as np
import pytest
from onnx_models import build, floats, node

import anygpu
from anygpu.codegen.target import Target
from anygpu.codegen.wgsl.kernels import FAMILIES, has_kernel
from anygpu.graph import Primitive, ir
from anygpu.graph.dtypes import FLOAT32
from anygpu.graph.expr import Guards, symbol
from anygpu.graph.names import NoiseName, ShardName, plain_name


def leaves(base=Primitive):
    return {leaf for child in base.__subclasses__() for leaf in leaves(child)} or {base}


# These are no part of a graph that is evaluated.
COMPUTED = sorted((x for x in leaves() - {ir.Scratch, ir.Check} if not x.is_given), key=lambda x: x.name)


@pytest.mark.parametrize("primitive", COMPUTED)
def test_a_primitive_has_one_meaning(primitive):
    meanings = [primitive.evaluate is not Primitive.evaluate, primitive.decompose is not Primitive.decompose]
    assert sum(meanings) + issubclass(primitive, ir.Control) == 1


@pytest.mark.parametrize("primitive", [x for x in COMPUTED if x.needs_kernel and not x.is_data])
def test_a_primitive_can_run_on_a_gpu(primitive):
    assert primitive.is_light or primitive in FAMILIES or primitive.decompose is not Primitive.decompose


def test_the_names_that_stored_tuning_results_hold():
    stored = "matmul conv conv_transpose attention pool reduce arg_reduce softmax normalize recurrent scan argsort"
    assert {primitive.name for primitive in FAMILIES} >= {*stored.split(), "scatter", "suppress"}


def test_attributes_are_frozen_and_comparing_them_records_no_guard():
    guards = Guards()
    first, second = ir.Slice((symbol("n", 3, 3, guards),), (1,)), ir.Slice((3,), (1,))
    assert first != second and not guards.assumed
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.steps = (2,)


def test_a_new_composite_needs_only_its_decomposition():
    class Doubled(Primitive):
        def decompose(self, node, x):
            return x + x

    doubled = ir.emit(Doubled(), [ir.constant([1, 2], FLOAT32)], (2,), FLOAT32)
    assert ir.value_of(doubled).tolist() == [2, 4]
    x = ir.placeholder("x", (2,), FLOAT32, ir.Pin(None))
    assert not has_kernel(ir.emit(Doubled(), [x], (2,), FLOAT32), Target())


def test_a_private_name_equals_no_other_kind_of_name():
    names = {"a": 0, NoiseName("a"): 1, ShardName("a"): 2}
    assert len(names) == 3 and pickle.loads(pickle.dumps(names))[NoiseName("a")] == 1
    assert [plain_name(name, {"a", "a'"}) for name in names] == ["a", "a''", "a''"]


def test_a_model_may_call_its_own_input_noise(tmp_path):
    feeds = {"noise": floats(3)}
    nodes = [node("RandomUniformLike", "noise", "drawn"), node("Add", "noise drawn", "y")]
    with anygpu.load(build(nodes, feeds, ["y"]), "webgpu") as model:
        drawn = model.run(feeds)["y"] - feeds["noise"]
        assert np.all((drawn > 0) & (drawn < 1))
        model.export(tmp_path, feeds)
    documents = [json.loads(path.read_bytes()) for path in tmp_path.rglob("*.json")]
    plans = [document for document in documents if "steps" in document]
    assert plans and all([port["name"] for port in plan["inputs"]] == ["noise", "noise'"] for plan in plans)
    assert {state["name"] for plan in plans if "model" in plan for state in plan["model"]["state"]} == {"noise'"}


def test_cached_attention_means_attention_over_the_cache_and_the_new_position():
    query, keys, values = floats(2, 3, 8), floats(2, 5, 8, seed=1), floats(2, 5, 8, seed=2)
    caches = [x[:, :4].swapaxes(0, 1)[None] for x in (keys, values)]
    operands = [ir.constant(x) for x in (query, keys[:, 4:], values[:, 4:], *caches)]
    got = ir.value_of(ir.emit(ir.CachedAttention(1.0, (), 0.0, False, False), operands, (2, 3, 8), FLOAT32))
    weights = np.exp(query @ keys.swapaxes(1, 2))
    np.testing.assert_allclose(got, weights / weights.sum(-1, keepdims=True) @ values, atol=1e-5)
