"""Loop and Scan, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx_models import assert_same, build, check_model, floats, graph, node, run, run_onnxruntime
from plans import Runner
from variant_cases import running_sums

import anygpu
from anygpu import plan

X = floats(2, 3)
COUNTER = {"i": (np.int64, []), "go": (np.bool_, [])}
KEEP_GOING = node("Identity", "go", "again")


def body(nodes, state, outputs):
    return graph(nodes, COUNTER | dict.fromkeys(state, (np.float32, None)), outputs.split())


def check_runs(model, runs, device):
    """Returns how many plans the runs took, and the dispatches in the last."""
    with anygpu.load(model, device=device) as loaded:
        for feeds in runs:
            assert_same(list(loaded.run(feeds).values()), run_onnxruntime(model, feeds))
        return len(getattr(loaded._open()[1], "_variants", [None])), loaded.statistics(feeds).dispatches


def decay():
    """Carries `a`, and scans a sum that depends on the trip's number."""
    nodes = [
        KEEP_GOING,
        node("Cast", "i", "f", to=TensorProto.FLOAT),
        node("Tanh", "a", "t"),
        node("Add", "t x", "b"),
        node("Add", "b f", "row"),
    ]
    return body(nodes, "a", "again b row")


@pytest.mark.parametrize("trips", [1, 5, 500])
def test_a_stored_trip_count(device, trips):
    model = build([node("Loop", ["n", "", "x"], "y rows", body=decay())], {"x": X}, ["y", "rows"], {"n": trips})
    assert check_runs(model, [{"x": X}], device)[1] < 20


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.float16])
def test_a_long_scan_reads_nothing_back_and_moves_only_its_rows(dtype):
    model = running_sums(dtype, "steps")
    runner, moved = Runner(model), []
    for steps in (100, 1000, 1, 37):
        feeds = {"first": np.ones(3, dtype), "x": np.sign(floats(steps, 3)).astype(dtype)}
        sums = 1 + np.cumsum(feeds["x"], 0, dtype)
        assert_same(runner.run(feeds), [sums[-1], sums, sums > 0])
        replay = runner.engine.latest.executor.replay
        assert replay.reads == runner.plan(feeds).read_backs == 0
        sizes = [step.bytes if isinstance(step, plan.Copy) else step.work.bytes for step, *_ in replay.steps]
        moved.append(sum(plan.resolve(size, replay.symbols) for size in sizes))
    assert moved[1] <= 10 * moved[0]


@pytest.mark.parametrize(("trips", "reads"), [(0, 1), (60, 2), (4200, 3)])
def test_a_fed_trip_count_is_not_read_on_each_trip(trips, reads):
    feeds = {"x": X, "n": np.array(trips)}
    inner = body([KEEP_GOING, node("Add", "a one", "b")], "a", "again b")
    runner = Runner(model := build([node("Loop", ["n", "", "x"], "y", body=inner)], feeds, ["y"], {"one": 1.0}))
    assert_same(runner.run(feeds), run_onnxruntime(model, feeds))
    assert runner.engine.latest.executor.replay.reads == reads


def test_a_fed_trip_count_needs_one_plan(device):
    runs = [{"x": X, "n": np.array(trips), "c": np.array(True)} for trips in (3, 50, 1, 7)]
    model = build([node("Loop", "n c x", "y rows", body=decay())], runs[0], ["y", "rows"])
    assert check_runs(model, runs, device)[0] == 1


@pytest.mark.parametrize(("trips", "condition"), [(0, True), (-2, True), (4, False)])
@pytest.mark.parametrize("fed", [True, False])
def test_no_trip(device, trips, condition, fed):
    values = {"n": np.array(trips), "c": np.array(condition)}
    feeds = {"x": X} | (values if fed else {})
    model = build([node("Loop", "n c x", "y rows", body=decay())], feeds, ["y", "rows"], {} if fed else values)
    assert_same(run(model, feeds, device), [X, np.zeros((0, 2, 3), np.float32)])


def test_a_loop_over_nothing_has_the_declared_shape(device):
    inner = body([KEEP_GOING, node("Gather", "x i", "row")], "", "again row")
    inner.output[1].CopyFrom(helper.make_tensor_value_info("row", TensorProto.FLOAT, [3]))
    nodes = [node("Shape", "x", "n", end=1), node("Loop", ["n", ""], "rows", body=inner)]
    model = build(nodes, {"x": (np.float32, ["n", 3])}, ["rows"])
    check_runs(model, [{"x": floats(count, 3)} for count in (2, 0, 5, 1)], device)


@pytest.mark.parametrize("limit", [None, 6, 2**63 - 1])
@pytest.mark.parametrize("outputs", [["y"], ["y", "rows"]])
def test_the_data_ends_the_loop(device, limit, outputs):
    nodes = [node("Add", "a a", "b"), node("ReduceSum", "b", "s", keepdims=0), node("Less", "s top", "again")]
    loop = node("Loop", ["n" if limit else "", "c", "x"], "y rows", body=body(nodes, "a", "again b s"))
    model = build([loop], {"x": X}, outputs, {"n": limit or 0, "c": True, "top": 1000.0})
    runs = [{"x": np.abs(X) * np.float32(scale)} for scale in (1, 0.1, 3, 30)]
    assert check_runs(model, runs, device)[0] == 1


@pytest.mark.parametrize("trips", [3, 12])
def test_state_that_grows(device, trips):
    nodes = [KEEP_GOING, node("Concat", "a x", "b", axis=0), node("ReduceSum", "b", "s", keepdims=0)]
    loop = node("Loop", ["n", "", "x"], "y sums", body=body(nodes, "a", "again b s"))
    feeds = {"x": X, "n": np.array(trips)}
    check_model(build([loop], feeds, ["y", "sums"]), feeds, device)


def test_shapes_that_settle_after_the_first_trip(device):
    loop = node("Loop", ["n", "", "zero"], "y rows", body=decay())
    model = build([loop], {"x": X}, ["y", "rows"], {"n": 200, "zero": 0.0})
    assert check_runs(model, [{"x": X}], device)[1] < 20


@pytest.mark.parametrize(("outer", "inner"), [(2, 3), (6, 30), (40, 2), (4, "j")])
def test_nested_loops(device, outer, inner):
    """With "j", the inner loop's length is the number of the outer trip."""
    nodes = [
        node("Identity", "on", "onward"),
        node("Loop", [inner if inner == "j" else "m", "", "p"], "q rows", body=decay()),
        node("ReduceSum", "rows", "total", keepdims=0),
    ]
    inputs = {"j": (np.int64, []), "on": (np.bool_, []), "p": (np.float32, [2, 3])}
    loop = node("Loop", ["n", "", "x"], "y totals", body=graph(nodes, inputs, ["onward", "q", "total"]))
    weights = {"n": outer} | ({} if inner == "j" else {"m": inner})
    assert check_runs(build([loop], {"x": X}, ["y", "totals"], weights), [{"x": X}], device)[1] < 80


def test_a_branch_inside_a_loop(device):
    sides = {
        "then_branch": graph([node("Sub", "a x", "less")], {}, ["less"]),
        "else_branch": graph([node("Abs", "a", "more")], {}, ["more"]),
    }
    nodes = [KEEP_GOING, node("ReduceMin", "a", "s"), node("Greater", "s zero", "big"), node("If", "big", "b", **sides)]
    loop = node("Loop", ["n", "", "x"], "y rows", body=body(nodes, "a", "again b s"))
    check_model(build([loop], {"x": X}, ["y", "rows"], {"n": 50, "zero": 0.0}), {"x": X}, device)


@pytest.mark.parametrize("trips", [4, 100])
def test_each_trip_and_each_run_draws_other_numbers(device, trips):
    inner = body([KEEP_GOING, node("RandomUniform", "", "r", shape=[4], seed=1.0)], "", "again r")
    with anygpu.load(build([node("Loop", ["n", ""], "y", body=inner)], {}, ["y"], {"n": trips}), device) as model:
        first, second = model(), model()
        model.reset()
        np.testing.assert_array_equal(model(), first)
    assert len(np.unique(np.concatenate([first, second]), axis=0)) == 2 * trips


def test_damaged_loops():
    def loaded(inputs, outputs, inner):
        return anygpu.load(build([node("Loop", inputs, outputs, body=inner)], {"x": X}, ["y"], {"n": 3}), "numpy")

    with pytest.raises(anygpu.ModelError, match="never ends"):
        loaded(["", "", "x"], "y", decay())
    with pytest.raises(anygpu.ModelError, match=r"takes 3 input\(s\), but is given 4"):
        loaded(["n", "", "x", "x"], "y z", decay())
    with pytest.raises(anygpu.ModelError, match="needs a body with 4 outputs"):
        loaded(["n", "", "x"], "y z w", decay())
    with pytest.raises(anygpu.ModelError, match=r"scan output has shape \(4, 3\) in one trip"):
        loaded(["n", "", "x"], "z y", body([KEEP_GOING, node("Concat", "a x", "b", axis=0)], "a", "again b b"))


def recurrence():
    nodes = [node("Mul", "u v", "p"), node("Add", "h p", "s"), node("Tanh", "s", "next"), node("Neg", "s", "row")]
    return graph(nodes, dict.fromkeys("huv", (np.float32, [3])), ["next", "row", "p"])


@pytest.mark.parametrize("opset", [11, 21])
def test_scan_axes_directions_and_lengths(device, opset):
    attributes = {"scan_input_axes": [0, -1], "scan_input_directions": [1, 0]}
    attributes |= {"scan_output_axes": [-1, 0], "scan_output_directions": [0, 1]}
    scan = node("Scan", "first a b", "last y z", body=recurrence(), num_scan_inputs=2, **attributes)
    inputs = {"first": floats(3), "a": (np.float32, ["t", 3]), "b": (np.float32, [3, "t"])}
    runs = [{"first": floats(3), "a": floats(length, 3), "b": floats(3, length)} for length in (4, 40, 9, 1, 200)]
    assert check_runs(build([scan], inputs, ["last", "y", "z"], opset=opset), runs, device)[0] <= 2


@pytest.mark.parametrize("lengths", [None, [5, 2]])
def test_scan_of_opset_8(device, lengths):
    feeds = {"first": floats(2, 3), "a": floats(2, 5, 3), "b": floats(2, 5, 3, seed=1)}
    names = ["lengths" if lengths else "", *feeds]
    feeds |= {"lengths": np.array(lengths)} if lengths else {}
    scan = node("Scan", names, "last y z", body=recurrence(), num_scan_inputs=2, directions=[0, 1])
    check_model(build([scan], feeds, ["last", "y", "z"], opset=8), feeds, device)


def test_scanned_inputs_must_agree():
    feeds = {"first": floats(3), "a": floats(4, 3), "b": floats(5, 3)}
    with pytest.raises(anygpu.ModelError, match="differ along the scanned axis"):
        run(build([node("Scan", list(feeds), "y", body=recurrence(), num_scan_inputs=2)], feeds, ["y"]), feeds, "numpy")
