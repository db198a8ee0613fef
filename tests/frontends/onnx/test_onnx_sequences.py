"""Sequences and optionals, inside graphs and as inputs and outputs, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper
from onnx_models import assert_same, floats, graph, model_proto, node, run_onnxruntime

import anygpu

X = floats(2, 3)
TENSOR = helper.make_tensor_type_proto(TensorProto.FLOAT, None)
SEQUENCE = helper.make_sequence_type_proto(TENSOR)
RAGGED = [floats(2, 3), floats(0, 3), floats(4, 3), floats(1, 3)]
POSITION = {"at": (np.int64, [])}


def build(nodes, tensors, outputs, weights=None, **typed):
    model = model_proto(nodes, tensors, outputs, weights)
    model.graph.input.extend(helper.make_value_info(name, kind) for name, kind in typed.items())
    return model.SerializeToString()


def check_runs(model, runs, device):
    with anygpu.load(model, device=device) as loaded:
        for feeds in runs:
            for got, wanted in zip(loaded.run(feeds).values(), run_onnxruntime(model, feeds), strict=True):
                assert type(got) is type(wanted)
                if wanted is not None:
                    assert_same(*((got, wanted) if isinstance(got, list) else ([got], [wanted])))
        return loaded.statistics(feeds)


def test_editing_a_sequence(device):
    nodes = [
        node("SequenceInsert", "s x at", "longer"),
        node("SequenceErase", "longer", "shorter"),
        node("SequenceErase", "s at", "without"),
        node("SequenceAt", "s at", "item"),
        node("SequenceLength", "longer", "length"),
        node("ConcatFromSequence", "longer", "joined", axis=0),
    ]
    model = build(nodes, {"x": X} | POSITION, [step.output[0] for step in nodes], s=SEQUENCE)
    cases = [(RAGGED, 0), (RAGGED, -1), (RAGGED[:3], 1), ([X, -X, 2 * X], -2), ([X], 0), (RAGGED[::-1], 3)]
    check_runs(model, [{"s": items, "x": X, "at": np.array(at)} for items, at in cases], device)


@pytest.mark.parametrize(
    ("split", "keepdims", "axis", "new_axis"),
    [(None, 0, -1, 1), (None, 0, 1, 0), (None, 1, 0, 0), (2, 1, 1, 0), (9, 0, -2, 1), ([1, 0, 4], 1, -2, 0)],
)
def test_splitting_and_joining(device, split, keepdims, axis, new_axis):
    nodes = [
        node("SplitToSequence", "x" if split is None else "x split", "s", axis=1, keepdims=keepdims or split == 9),
        node("ConcatFromSequence", "s", "y", axis=axis, new_axis=new_axis),
    ]
    model = build(nodes, {"x": (np.float32, ["a", "b", 3])}, ["s", "y"], None if split is None else {"split": split})
    lengths = [5, 5, 5] if isinstance(split, list) else [5, 6, 7]
    check_runs(model, [{"x": floats(batch, length, 3)} for batch, length in enumerate(lengths, 1)], device)


def appending_loop(nodes):
    inner = graph(
        [node("Identity", "go", "again"), *nodes], {"i": (np.int64, []), "go": (np.bool_, [])}, ["again", "t"]
    )
    inner.input.append(helper.make_value_info("s", SEQUENCE))
    return node("Loop", ["n", "", "first"], "last", body=inner)


def test_a_long_loop_that_appends_is_not_unrolled(device):
    nodes = [
        node("SplitToSequence", "x", "rows", keepdims=0),
        node("SequenceLength", "rows", "n"),
        node("SequenceEmpty", "", "first"),
        appending_loop([node("SequenceAt", "rows i", "r"), node("Exp", "r", "e"), node("SequenceInsert", "s e", "t")]),
        node("ConcatFromSequence", "last", "y", axis=1, new_axis=1),
    ]
    model = build(nodes, {"x": (np.float32, ["n", 3])}, ["y", "last"])
    assert check_runs(model, [{"x": floats(count, 3)} for count in (300, 2, 500)], device).dispatches < 20


def test_a_loop_that_reads_what_it_has_appended(device):
    steps = [node("SequenceAt", "s end", "r"), node("Cos", "r", "c"), node("SequenceInsert", "s c", "t")]
    model = build([appending_loop(steps)], {}, ["last"], {"n": 40, "end": -1}, first=SEQUENCE)
    check_runs(model, [{"first": RAGGED}], device)


def test_a_map(device):
    inner = graph([node("Add", "a b", "c"), node("Shape", "a", "d")], dict.fromkeys("ab", (np.float32, None)), "cd")
    for output, element_type in zip(inner.output, (TensorProto.FLOAT, TensorProto.INT64)):
        output.type.tensor_type.elem_type = element_type
    model = build([node("SequenceMap", "s x", "y z", body=inner)], {"x": X[0]}, ["y", "z"], s=SEQUENCE)
    many = [floats(2, 3, seed=seed) for seed in range(40)]
    check_runs(model, [{"s": items, "x": X[0]} for items in (RAGGED, [], many)], device)


def test_the_data_chooses_between_sequences(device):
    sides = {
        "then_branch": graph([node("SequenceConstruct", "x x", "two")], {}, ["two"]),
        "else_branch": graph([node("SequenceEmpty", "", "none")], {}, ["none"]),
    }
    nodes = [node("ReduceSum", "x", "sum"), node("Less", "sum zero", "low"), node("If", "low", "y", **sides)]
    check_runs(build(nodes, {"x": X}, ["y"], {"zero": 0.0}), [{"x": x} for x in (X, -X, X)], device)


def test_optionals(device):
    nodes = [node("OptionalHasElement", "a", "has"), node("Identity", "a", "b"), node("Identity", "s", "t")]
    a, s = map(helper.make_optional_type_proto, (TENSOR, SEQUENCE))
    with anygpu.load(build(nodes, {}, ["has", "b", "t"], a=a, s=s), device) as model:
        for feeds in ({}, {"a": None, "s": None}):
            assert model.run(feeds) == {"has": False, "b": None, "t": None}
        assert model(None, []) == (False, None, [])
        has, tensor, items = model(X, RAGGED)
        assert_same([has, tensor, *items], [True, X, *RAGGED])


def test_a_session_describes_and_runs_them():
    model = build([node("Identity", "s", "t")], {}, ["t"], s=SEQUENCE, o=helper.make_optional_type_proto(SEQUENCE))
    ours, theirs = anygpu.InferenceSession(model, device="webgpu"), onnxruntime.InferenceSession(model)
    for side in ("get_inputs", "get_outputs"):
        assert [arg.type for arg in getattr(ours, side)()] == [arg.type for arg in getattr(theirs, side)()]
    assert_same(ours.run(["t"], {"s": RAGGED})[0], RAGGED)


def test_tensors_in_give_tensors_out(device):
    with anygpu.load(build([node("SplitToSequence", "x", "s", keepdims=0)], {"x": X}, ["s"]), device) as model:
        items = model(anygpu.tensor(X, device=device))
        assert all(isinstance(item, anygpu.Tensor) for item in items)
        assert_same(list(map(np.asarray, items)), list(X))


def test_what_does_not_fit(tmp_path):
    with anygpu.load(build([node("SequenceAt", "s at", "y")], POSITION, ["y"], s=SEQUENCE), "webgpu") as model:
        for items, at, message in [
            (X, 0, "is a sequence: pass a list"),
            (None, 0, "is a sequence: pass a list"),
            ([X, np.int64([1])], 0, r'"s\[1\]" has dtype int64'),
            (RAGGED, 4, "out of range"),
            ([X, X], 2, "got index 2"),
            ([], 0, "out of range"),
        ]:
            with pytest.raises(anygpu.InputError, match=message):
                model.run({"s": items, "at": at})
        with pytest.raises(anygpu.UnsupportedError, match='"s" is a sequence, but an export'):
            model.export(tmp_path, {"s": RAGGED, "at": 0})
    with pytest.raises(anygpu.ModelError, match=r"\(Relu\): needs a tensor, but got a sequence"):
        anygpu.load(build([node("SequenceConstruct", "x", "s"), node("Relu", "s", "y")], {"x": X}, ["y"]), "numpy")


@pytest.mark.parametrize("ending", ["", "\0", " #0"])
def test_a_tensor_may_have_any_name_beside_a_sequence(ending):
    item, layout = f"s[1]{ending}", f"t layout{ending}"
    nodes = [node("SequenceInsert", ["s", item], "t"), node("Neg", [item], [layout])]
    with anygpu.load(build(nodes, {item: X}, ["t", layout], s=SEQUENCE), device="numpy") as model:
        results = model.run({"s": [2 * X], item: X})
    assert_same([*results["t"], results[layout]], [2 * X, X, -X])
