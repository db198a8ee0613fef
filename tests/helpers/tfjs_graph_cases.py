"""Graphs of several nodes: branches, loops, lists, complex numbers and dilated convolutions.

A predicate comes from an input of 100 elements, which is too large for the trace to be specialised on.
"""

import functools

import numpy as np
from tfjs_graphs import COMPLEX, FLOAT, INT, Graph, Stored, ports, shape

CASES = []
FLOATS = {"element_dtype": FLOAT}


def floats(*sizes):
    return np.random.default_rng(sizes).uniform(-1, 1, sizes)


def cases(*variants):
    def register(build):
        for variant in variants or [()]:
            graph = Graph()
            CASES.append((build.__name__, graph.giving(*build(graph, *np.atleast_1d(variant).tolist())), None))
        return build

    return register


def computed(g, number):
    return g.Max(np.full(100, number), [0])


def number(g, value, is_computed):
    return computed(g, value) if is_computed else g.constant(value)


def switched(g, predicate, inputs, then, otherwise):
    """TensorFlow 1's branch."""
    switches = [g.Switch(x, predicate) for x in inputs]
    sides = otherwise(*switches), then(*(f"{switch}:1" for switch in switches))
    return [g.Merge(*pair, N=2) for pair in zip(*sides)]


def framed(g, frame, state, condition, body, invariants=()):
    """TensorFlow 1's loop."""
    enter = functools.partial(g.Enter, frame_name=frame, parallel_iterations=10)
    fixed = [enter(x, is_constant=True) for x in invariants]
    merges = [g.Merge(enter(x, is_constant=False), f"{frame}/next{index}") for index, x in enumerate(state)]
    going = g.LoopCond(condition(*merges, *fixed))
    switches = [g.Switch(merge, going) for merge in merges]
    for index, x in enumerate(body(*(g.Identity(f"{switch}:1") for switch in switches), *fixed)):
        g.NextIteration(x, name=f"{frame}/next{index}")
    return [g.Exit(switch) for switch in switches]


@cases((0, 0), (1, 0), (0, 1), (1, 1))
def switch_and_merge(g, truth, is_computed):
    predicate, x = g.Greater(number(g, truth, is_computed), 0), g.Exp(floats(2, 3))
    pair = switched(g, predicate, [x], lambda x: [g.Mul(x, 2.0), g.Neg(x)], lambda x: [x, g.Sqrt(x)])
    # The same predicate again, after the first branch, with sides of different shapes.
    return [*pair, *switched(g, predicate, [g.Add(*pair)], lambda x: [g.Sum(x, [0])], lambda x: [g.Abs(x)])]


@cases(0, 1, 2)
def nested_switches(g, value):
    def inner(x, n):
        return switched(g, g.Greater(n, 1), [x], lambda x: [g.Sin(x)], lambda x: [g.Cos(x)])

    n = computed(g, value)
    return switched(g, g.Greater(n, 0), [g.input(floats(4)), n], inner, lambda x, n: [g.Neg(x)])


@cases(0, 1)
def branch_placed_by_control_inputs(g, truth):
    predicate, x = g.Greater(computed(g, truth), 0), g.input(floats(4))
    pivot = g.Switch(predicate, predicate)
    no, yes = g.Identity(pivot), g.Identity(f"{pivot}:1")
    return [g.Identity(g.Merge(g.Neg(x, f"^{no}"), g.Exp(x, f"^{yes}")), f"^{g.NoOp(f'^{x}')}")]


@cases((0, 0), (3, 0), (0, 1), (3, 1))
def frames(g, trips, is_computed):
    def body(i, x, limit, w):
        return [g.Add(i, 1), g.Tanh(g.MatMul(x, w))]

    invariants = [number(g, trips, is_computed), g.input(floats(3, 3))]
    return framed(g, "loop", [0, floats(2, 3)], lambda i, x, limit, w: g.Less(i, limit), body, invariants)


@cases(0, 1)
def frames_around_a_branch(g, is_computed):
    def body(i, x, limit):
        odd = g.Equal(g.FloorMod(i, 2), 1)
        return [g.Add(i, 1), *switched(g, odd, [x], lambda x: [g.Mul(x, 3.0)], lambda x: [g.Add(x, 1.0)])]

    return framed(g, "loop", [0, floats(3)], lambda i, x, limit: g.Less(i, limit), body, [number(g, 4, is_computed)])


@cases((4, 0), (4, 1), (20, 0))
def tensor_arrays_in_a_loop(g, count, is_computed):
    source, target = (g.TensorArrayV3(count, dtype=FLOAT, tensor_array_name=name) for name in "ab")
    filled = g.TensorArrayScatterV3(source, list(range(count)), floats(count, 3), f"{source}:1")

    def body(i, total, flow, limit, source, filled, target):
        total = g.Add(total, g.TensorArrayReadV3(source, i, filled, dtype=FLOAT))
        return [g.Add(i, 1), total, g.TensorArrayWriteV3(target, i, total, flow)]

    state, invariants = [0, [0.0] * 3, f"{target}:1"], [number(g, count, is_computed), source, filled, target]
    _, total, flow = framed(g, "scan", state, lambda i, total, flow, limit, *_: g.Less(i, limit), body, invariants)
    everything = g.Range(0, g.TensorArraySizeV3(target, flow), 1, Tidx=INT)
    return [total, g.TensorArrayGatherV3(target, everything, flow, dtype=FLOAT)]


@cases()
def tensor_array_that_grows(g):
    array = g.TensorArrayV3(0, dtype=FLOAT, dynamic_size=True, clear_after_read=False, element_shape=shape(2))
    flow = g.TensorArrayWriteV3(array, 1, floats(2), g.TensorArrayWriteV3(array, 0, [5.0, 6.0], f"{array}:1"))
    size, picked = g.TensorArraySizeV3(array, flow), g.TensorArrayGatherV3(array, [1, 0], flow, dtype=FLOAT)
    return [size, g.Identity(picked, f"^{g.TensorArrayCloseV3(array, f'^{picked}', f'^{size}')}")]


@cases()
def tensor_array_split(g):
    array = g.TensorArrayV3(2, dtype=FLOAT, clear_after_read=False, element_shape=shape(2, 3))
    flow = g.TensorArraySplitV3(array, floats(4, 3), [2, 2], f"{array}:1")
    return [g.TensorArrayConcatV3(array, flow, dtype=FLOAT)]


@cases((0, 0), (1, 0), (0, 1), (1, 1))
def if_functions(g, truth, is_computed):
    then = g.function(2, lambda f, a, b: [f"{f.Add(a, b)}:z:0", f.Cast(f.Slice(a, [1], [2]), DstT=INT)])
    otherwise = g.function(2, lambda f, a, b: [f.Mul(a, 2.0), f.constant([7, 8])])
    predicate, op = g.Greater(number(g, truth, is_computed), 0), "If" if truth else "StatelessIf"
    return ports(g.node(op, predicate, floats(5), floats(1), then_branch=then, else_branch=otherwise), 2)


@cases((0, 1), (3, 0), (3, 1))
def while_functions(g, trips, is_computed):
    condition = g.function(3, lambda f, i, limit, x: [f.Less(i, limit)])
    body = g.function(3, lambda f, i, limit, x: [f.Add(i, 1), limit, f.Add(f.Sin(x), 1.0)])
    op = "While" if is_computed else "StatelessWhile"
    return ports(g.node(op, 0, number(g, trips, is_computed), floats(4), cond=condition, body=body), 3)


@cases(0, 1)
def nested_while_that_grows(g, is_computed):
    condition = g.function(3, lambda f, i, limit, x: [f.Less(i, limit)])
    inner = g.function(3, lambda f, i, limit, x: [f.Add(i, 1), limit, f.Add(x, 1.0)])

    def outer(f, i, limit, x):
        stepped = f"{f.While(0, i, x, cond=condition, body=inner)}:output:2"
        return [f.Add(i, 1), limit, f.ConcatV2(stepped, [0.5], 0, N=2)]

    return [f"{g.While(0, number(g, 3, is_computed), floats(2), cond=condition, body=g.function(3, outer))}:2"]


def as_frame(g, state, condition, body):
    return framed(g, "loop", state, functools.partial(condition, g), functools.partial(body, g))


def as_functions(g, state, condition, body):
    test = g.function(len(state), lambda *arguments: [condition(*arguments)])
    return ports(g.While(*state, cond=test, body=g.function(len(state), body)), len(state))


def in_both_loops(*variants):
    """TensorFlow.js frees what a function writes to a list, so the frame is the reference for both."""

    def register(build):
        for variant in variants:
            frame, functions = Graph(), Graph()
            frame.giving(*build(frame, as_frame, *variant))
            functions.giving(*build(functions, as_functions, *variant))
            CASES.extend([(build.__name__, frame, None), (build.__name__, functions, frame)])

    return register


def below_limit(g, i, limit, *_):
    return g.Less(i, limit)


@in_both_loops((20, 0), (3, 0), (3, 1))
def lists_in_a_loop(g, loop, count, is_computed):
    def body(f, i, limit, source, target):
        item = f.Exp(f.TensorListGetItem(source, i, [2], **FLOATS))
        return [f.Add(i, 1), limit, source, f.TensorListSetItem(target, i, item, **FLOATS)]

    lists = g.TensorListFromTensor(floats(count, 2), [2], **FLOATS), g.TensorListReserve([-1], count, **FLOATS)
    *_, target = loop(g, [0, number(g, count, is_computed), *lists], below_limit, body)
    return [g.TensorListStack(target, [-1], num_elements=count, **FLOATS)]


@in_both_loops((0,), (1,))
def list_pushed_in_a_loop(g, loop, is_computed):
    def body(f, i, limit, items):
        return [f.Add(i, 1), limit, f.TensorListPushBack(items, f.Cast(i, DstT=FLOAT), **FLOATS)]

    *_, items = loop(g, [0, number(g, 3, is_computed), g.EmptyTensorList(-1, -1, **FLOATS)], below_limit, body)
    return [g.TensorListStack(items, -1, num_elements=-1, **FLOATS), g.TensorListLength(items)]


@cases()
def lists(g):
    x = g.input(floats(4, 3))
    scattered = g.TensorListScatter(x, [2, 0, 3, 1], [3], **FLOATS)
    sized = g.TensorListScatterV2(x, np.array([3, 1, 0, 2]), [3], 4, **FLOATS)
    shortened = g.TensorListResize(g.TensorListFromTensor(x, [3], **FLOATS), 2)
    return [
        g.TensorListGather(scattered, np.array([3, 3, 0]), [3], **FLOATS),
        g.TensorListStack(sized, [3], num_elements=4, **FLOATS),
        g.TensorListStack(shortened, [3], num_elements=-1, **FLOATS),
    ]


@cases()
def lists_joined(g):
    rows = g.TensorListFromTensor(floats(2, 2, 3), [2, 3], **FLOATS)
    parts = g.TensorListSplit(floats(4, 3), [3], [1, 1, 1, 1], **FLOATS)
    # TensorFlow.js drops the first axis of the parts that it splits off.
    flat = g.Reshape(g.TensorListConcatV2(parts, element_shape=shape(3), **FLOATS), [-1])
    return [g.TensorListConcat(rows, element_shape=shape(-1, 3), **FLOATS), flat]


def parts(g, z):
    return [g.Real(z), g.Imag(z), g.ComplexAbs(z)]


@cases()
def complex_arithmetic(g):
    z, w = g.Complex(floats(2, 3), floats(3, 2).T), g.Cast(floats(6).reshape(2, 3), DstT=COMPLEX)
    return parts(g, g.Reshape(g.Sub(g.Add(g.Mul(z, z), w), g.Mul(z, w)), [3, 2]))


@cases(8, 7)
def fourier(g, length):
    x, y = g.input(floats(2, length)), g.input(floats(length, 2).T)
    z = g.Complex(x, y)
    return [*parts(g, g.FFT(z)), *parts(g, g.IFFT(z)), *parts(g, g.RFFT(x, [length]))]


@cases(8, 12)
def fourier_back_to_real(g, length):
    return [g.IRFFT(g.RFFT(floats(2, length), [length]), [length])]


@cases((0, 2), (1, 2), (0, 3))
def dilated(g, is_depthwise, rate):
    spread = g.SpaceToBatchND(floats(1, 5, 7, 2), [rate, rate], [[rate, rate + 1], [rate, 2 * rate - 1]])
    op = "FusedDepthwiseConv2dNative" if is_depthwise else "_FusedConv2D"
    plain = {"strides": [1] * 4, "dilations": [1] * 4, "padding": "VALID", "num_args": 1}
    bias = Stored(floats(4 if is_depthwise else 2))
    y = g.node(op, spread, Stored(floats(3, 3, 2, 2)), bias, fused_ops=["BiasAdd", "Relu"], **plain)
    return [g.BatchToSpaceND(y, [rate, rate], [[0, 1], [0, rate - 1]])]


@cases()
def placeholder_with_default(g):
    return [g.Mul(floats(3), g.PlaceholderWithDefault(2.0, dtype=FLOAT, shape=shape()))]
