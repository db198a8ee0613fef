"""Models with state, subgraphs, or boxes to choose among."""

import itertools

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers
from tflite_models import NONE, RELU, RELU6, TANH, Case, Graph, Random, case, fed, options, result, stored, variable

random = Random(3)
floats = random.floats
BATCH, TIMES, FEATURES, CELLS = 2, 3, 5, 4


def sequence(time_major):
    return fed(floats(TIMES, BATCH, FEATURES) if time_major else floats(BATCH, TIMES, FEATURES))


def plain_cell():
    return [floats(CELLS, FEATURES) / 2, floats(CELLS, CELLS) / 2, floats(CELLS), variable(BATCH, CELLS)]


def gates(*shape, coupled=False):
    return [None if coupled and gate == 0 else floats(CELLS, *shape) / 2 for gate in range(4)]


def lstm_cell(coupled=False, peepholes=False, projected=False, diagonal=False):
    """A cell's 17 tensors, and its two states."""
    outputs = 3 if projected else CELLS
    tensors = [
        *gates(FEATURES, coupled=coupled),
        *(gates(coupled=coupled) if diagonal else gates(outputs, coupled=coupled)),
        *(gates(coupled=coupled)[:3] if peepholes else [None] * 3),
        *gates(coupled=coupled),
        *([floats(outputs, CELLS), floats(outputs)] if projected else [None] * 2),
    ]
    return tensors, [variable(BATCH, outputs), variable(BATCH, CELLS)]


def recurrent():
    for activation, time_major in ((TANH, True), (RELU, False), (NONE, True), (RELU6, False)):
        x = fed(floats(BATCH, FEATURES))
        yield case("RNN", [x, *plain_cell()], options("RNN", activation=activation), runs=3, gpu=activation == TANH)
        table = options("SequenceRNN", activation=activation, timeMajor=time_major)
        yield case("UNIDIRECTIONAL_SEQUENCE_RNN", [sequence(time_major), *plain_cell()], table, runs=2)
        inputs = [x, floats(6, FEATURES), floats(6, 4), floats(6 // (2 + time_major)), variable(BATCH, 24)]
        yield case("SVDF", inputs, options("SVDF", rank=2 + time_major, activation=activation), runs=5)
    for coupled, peepholes, projected, normed in itertools.product((False, True), repeat=4):
        tensors, states = lstm_cell(coupled, peepholes, projected)
        inputs = [*tensors, *states, *(gates(coupled=coupled) if normed else ())]
        common = {
            "activation": RELU if coupled == projected else TANH,
            "cellClip": 0.7 * peepholes,
            "projClip": 0.5 * normed,
        }
        yield case("LSTM", [fed(floats(BATCH, FEATURES)), *inputs], options("LSTM", **common), runs=3)
        table = options("UnidirectionalSequenceLSTM", timeMajor=coupled, **common)
        yield case("UNIDIRECTIONAL_SEQUENCE_LSTM", [sequence(coupled), *inputs], table, runs=2)
    table = options("UnidirectionalSequenceLSTM", activation=TANH, diagonalRecurrentTensors=True)
    yield case("UNIDIRECTIONAL_SEQUENCE_LSTM", [sequence(False), *itertools.chain(*lstm_cell(diagonal=True))], table)
    # With the batch first, LiteRT's merged LSTM reads past its state, and its RNN ignores a backward input.
    layouts = itertools.product(((True, False), (True, True), (False, False)), ("none", "backward", "weighted"))
    for (time_major, merge), extra in layouts:
        if (time_major, extra) == (False, "backward"):
            continue
        common = {"activation": TANH, "timeMajor": time_major, "mergeOutputs": merge}
        x, more = sequence(time_major), None if extra == "none" else sequence(time_major)
        out, weights = (
            ["float32"] * (2 - merge),
            [*gates(FEATURES), *gates(FEATURES)] if extra == "weighted" else [None] * 8,
        )
        inputs = [x, *plain_cell(), *plain_cell(), more, *weights[:2]]
        yield case("BIDIRECTIONAL_SEQUENCE_RNN", inputs, options("BidirectionalSequenceRNN", **common), out, runs=2)
        forward, backward = (lstm_cell(peepholes=merge, projected=time_major) for _ in range(2))
        inputs = [x, *forward[0], *backward[0], *forward[1], *backward[1], more, *weights]
        table = options("BidirectionalSequenceLSTM", cellClip=0.8, projClip=0.9, **common)
        yield case("BIDIRECTIONAL_SEQUENCE_LSTM", inputs, table, out, runs=2)


def handle(graph, name):
    return graph.add("VAR_HANDLE", [], options("VarHandle", sharedName=name), "resource")


def accumulate(graph, resource, x):
    total = graph.add("ADD", [graph.add("READ_VARIABLE", [resource], out=result(shape=x.shape)), x], options("Add"))
    graph.add("ASSIGN_VARIABLE", [resource, total], out=[])
    return total


def initialiser(**values):
    graph = Graph()
    for name, value in values.items():
        graph.add("ASSIGN_VARIABLE", [handle(graph, name), value], out=[])
    return graph.returning()


def running_sum():
    """Adds its input to one variable, and multiplies the sum by another that never changes."""
    main = Graph()
    main.add("CALL_ONCE", [], options("CallOnce", initSubgraphIndex=1), [])
    total = accumulate(main, handle(main, "total"), fed(floats(4), name="x"))
    factor = main.add("READ_VARIABLE", [handle(main, "factor")], out=result(shape=(4,)))
    main.add("MUL", [total, factor], options("Mul"))
    return [main, initialiser(total=floats(4), factor=floats(4))]


def branches(size, stateful):
    """The first element decides. The first branch may add to a variable."""
    main, x = Graph(), fed(np.resize(np.float32([1, -2, 3, 0.5, -1]), size))
    main.add("CALL_ONCE", [], options("CallOnce", initSubgraphIndex=3), [])
    positive = main.add("GREATER", [main.add("SLICE", [x, [0], [1]]), 0.0], out="bool")
    chosen = main.add("IF", [positive, x], options("If", thenSubgraphIndex=1, elseSubgraphIndex=2), "float32")
    main.add(
        "SUB", [chosen, main.add("READ_VARIABLE", [handle(main, "total")], out=result(shape=(size,)))], options("Sub")
    )
    then, otherwise, argument = Graph(), Graph(), fed(x.array)
    then.add("TANH", [accumulate(then, handle(then, "total"), argument) if stateful else argument])
    otherwise.add("SQUARE", [fed(x.array)])
    return [main, then, otherwise, initialiser(total=floats(size))]


def loop(size, counted):
    """Adds rows of a table to a sum and to a variable, for 3 trips or until the sum is large."""

    def parameters():
        table = fed(floats(9, size, low=0.5))
        return [fed(np.int32([0])), fed(floats(size)), table, result("resource")]

    main, (_, total, table, _) = Graph(), parameters()
    main.add("CALL_ONCE", [], options("CallOnce", initSubgraphIndex=3), [])
    resource = handle(main, "total")
    kinds = ["int32", "float32", "float32", "resource"]
    ends = main.add(
        "WHILE", [[0], total, table, resource], options("While", condSubgraphIndex=1, bodySubgraphIndex=2), kinds
    )
    main.returning(*ends[:2], main.add("READ_VARIABLE", [resource], out=result(shape=(size,))))

    condition = Graph(parameters())
    trip, total, _, _ = condition.inputs
    measure = [trip, 3] if counted else [condition.add("MEAN", [total, [0]], options("Reducer")), 4.0]
    condition.add("LESS", measure, out="bool")

    body = Graph(parameters())
    trip, total, table, resource = body.inputs
    start = body.add("CONCATENATION", [trip, [0]], options("Concatenation"))
    row = body.add("RESHAPE", [body.add("SLICE", [table, start, [1, size]]), [size]], out=result(shape=(size,)))
    accumulate(body, resource, row)
    body.returning(
        body.add("ADD", [trip, 1], options("Add")), body.add("ADD", [total, row], options("Add")), table, resource
    )
    return [main, condition, body, initialiser(total=floats(size))]


def control():
    yield Case(running_sum(), runs=3, gpu=True)
    # Small inputs decide while tracing, and large ones in the plan.
    for size, variant in itertools.product((5, 70), (False, True)):
        yield Case(branches(size, stateful=variant), runs=4, gpu=size == 70 and variant)
        yield Case(loop(size, counted=variant), runs=2, gpu=size == 70 and not variant)
    main, inner = Graph(), Graph()
    table = schema.StableHLOCompositeOptionsT(name="test.tanh", decompositionSubgraphIndex=1, compositeAttributes=[])
    main.add("STABLEHLO_COMPOSITE", [fed(floats(3))], table)
    inner.add("TANH", [fed(floats(3))])
    yield Case([main, inner])


def boxes():
    corners = floats(30, 2, low=0, high=1)
    spans = fed(np.concatenate([corners, corners + floats(30, 2, low=0.3, high=0.7)], 1))
    scores = fed(floats(30, low=0, high=1))
    for most, overlap, least in ((5, 0.5, 0.0), (25, 0.2, 0.4)):
        yield case("NON_MAX_SUPPRESSION_V4", [spans, scores, most, overlap, least], out=["int32", "int32"])
        for sigma in (0.0, 0.4):
            inputs = [spans, scores, most, overlap, least, sigma]
            yield case("NON_MAX_SUPPRESSION_V5", inputs, out=["int32", "float32", "int32"])


def detection(background=1, quantised=False, **changed):
    settings = {
        "max_detections": 6,
        "max_classes_per_detection": 1,
        "num_classes": 3,
        "nms_score_threshold": 0.25,
        "nms_iou_threshold": 0.4,
        "y_scale": 10.0,
        "x_scale": 9.0,
        "h_scale": 5.0,
        "w_scale": 4.0,
    } | changed
    count = 40
    anchors = np.concatenate([floats(count, 2, low=0, high=1), floats(count, 2, low=0.3, high=0.6)], 1)
    steps = random.generator.permutation(count * (3 + background)).reshape(1, count, -1)
    inputs = [fed(floats(1, count, 4)), fed((steps / 256).astype(np.float32)), anchors]
    if quantised:
        inputs = [
            fed(random.quantised(1, count, 4, dtype=np.uint8), scale=0.02, zero=128),
            fed(steps.astype(np.uint8), scale=1 / 256),
            stored(np.uint8(anchors * 255), scale=1 / 255),
        ]
    return case("TFLite_Detection_PostProcess", inputs, bytes(flexbuffers.Dumps(settings)), ["float32"] * 4)


def detections():
    yield detection()
    yield detection(background=0, nms_iou_threshold=0.1, nms_score_threshold=0.0)
    yield detection(quantised=True)
    yield detection(max_classes_per_detection=2)
    yield detection(use_regular_nms=True)
    yield detection(use_regular_nms=True, detections_per_class=1)
    yield detection(use_regular_nms=True, nms_score_threshold=156 / 256, quantised=True)


CASES = [entry for family in (recurrent, control, boxes, detections) for entry in family()]
CASES[-1].gpu = True
