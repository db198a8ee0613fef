"""Models of one stateless operator on plain tensors, with their options varied."""

import itertools
import struct

import numpy as np
from tflite_models import NONE, RELU, RELU6, RELU_N1_TO_1, SAME, VALID, Case, Graph, Random, case, fed, options, result

random = Random(1)
floats, integers, booleans = random.floats, random.integers, random.booleans
ACTIVATIONS = (NONE, RELU, RELU_N1_TO_1, RELU6)


def elementwise():
    unary = (
        "ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOGISTIC LOG_SOFTMAX NEG RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 SIGN SIN"
    )
    for name in (*unary.split(), "SQUARE", "TANH", "ZEROS_LIKE"):
        yield case(name, [fed(floats(2, 3, 5, low=-8, high=8))])
    for name in ("LOG", "SQRT", "RSQRT"):
        yield case(name, [fed(floats(7, low=0.1))])
    for name in ("ABS", "NEG", "SIGN", "ZEROS_LIKE"):
        yield case(name, [fed(integers(7))])
    yield case("ROUND", [fed(np.arange(-3, 3, 0.25, np.float32))])
    for name, activation, make in itertools.product(("Add", "Sub", "Mul", "Div"), ACTIVATIONS, (floats, integers)):
        yield case(name.upper(), [fed(make(2, 1, 5) * 3), fed(make(3, 1, low=1))], options(name, activation=activation))
    divisors = np.array([[3], [-2]])
    for name, make in itertools.product(
        ("MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "FLOOR_DIV", "FLOOR_MOD"), (floats, integers)
    ):
        x = make(2, 9) * 4
        yield case(name, [fed(x), fed(divisors.astype(x.dtype))])
    for name in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
        for dtype in (np.float32, np.int64):
            yield case(
                name, [fed(integers(*shape, low=0, high=3, dtype=dtype)) for shape in ((4, 5), (5,))], out="bool"
            )
    for name in ("LOGICAL_AND", "LOGICAL_OR"):
        yield case(name, [fed(booleans(4, 5)), fed(booleans(5))])
    yield case("LOGICAL_NOT", [fed(booleans(6))])
    yield case("POW", [fed(floats(3, 4, low=0.1)), fed(floats(4))])
    yield case("POW", [fed(integers(3, 4)), [0, 1, 2, 3]])
    yield case("ATAN2", [fed(floats(9)), fed(floats(9))])
    yield case("BITWISE_XOR", [fed(integers(3, 4)), fed(integers(4))])
    yield case("RIGHT_SHIFT", [fed(integers(3, 4) * 50), fed(integers(4, low=0))])
    yield case("ADD_N", [fed(floats(2, 3)) for _ in range(3)])
    yield case("PRELU", [fed(floats(1, 3, 3, 4)), floats(1, 1, 4)])
    for shape in ((3, 4), (3,), ()):
        yield case("SELECT", [fed(booleans(*shape)), fed(floats(3, 4)), fed(floats(3, 4))], out="float32")
    yield case("SELECT_V2", [fed(booleans(4)), fed(floats(3, 1)), fed(floats(3, 4))], out="float32")
    for number in (0.2, 1.7):
        yield case("LEAKY_RELU", [fed(floats(9))], options("LeakyRelu", alpha=number))
        yield case("SOFTMAX", [fed(floats(2, 3, 7))], options("Softmax", beta=number))
        yield case("GELU", [fed(floats(9))], options("Gelu", approximate=number > 1))
        table = options("LocalResponseNormalization", radius=int(number * 5), bias=number, alpha=0.3, beta=number / 2)
        yield case("LOCAL_RESPONSE_NORMALIZATION", [fed(floats(1, 2, 3, 6))], table)
    yield case("L2_NORMALIZATION", [fed(floats(3, 5) * np.float32([[1], [0], [1e-8]]))], options("L2Norm"))
    for boundaries in ([0.0], [-2.0, 0.5, 3.0]):
        yield case("BUCKETIZE", [fed(integers(3, 8))], options("Bucketize", boundaries=boundaries), "int32")
    for before, after in itertools.permutations(("float32", "int32", "int64", "uint8", "bool"), 2):
        yield case("CAST", [fed((floats(8, low=0, high=3) * booleans(8)).astype(before))], out=after)
    for low, high, bits in ((-1.0, 1.3, 8), (0.2, 1.5, 4), (-1.7, -0.1, 16)):
        yield case("FAKE_QUANT", [fed(floats(40))], options("FakeQuant", min=low, max=high, numBits=bits))


def reductions():
    for (axes, keep), name in itertools.product(
        (([1], False), ([-1, 0, 0], True), (2, False)),
        ("MEAN", "SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_ANY", "REDUCE_ALL"),
    ):
        x = booleans(2, 3, 4) if name in ("REDUCE_ANY", "REDUCE_ALL") else floats(2, 3, 4)
        yield case(name, [fed(x), axes], options("Reducer", keepDims=keep))
    yield case("MEAN", [fed(integers(5, 4)), [1]], options("Reducer"))
    yield case("SUM", [fed(floats(5, 4)), np.zeros(0, np.int32)], options("Reducer"))
    for name, (axis, out, code) in itertools.product(("Max", "Min"), ((0, "int32", 2), (-1, "int64", 4))):
        yield case(
            f"ARG_{name.upper()}", [fed(integers(5, 9, high=-5)), axis], options(f"Arg{name}", outputType=code), out
        )
    for x, k in ((floats(2, 3, 11), 4), (integers(2, 9, high=-5), 9)):
        yield case("TOPK_V2", [fed(x), k], out=[x.dtype.name, "int32"])
    for axis, exclusive, reverse in itertools.product((0, -1), (False, True), (False, True)):
        yield case("CUMSUM", [fed(floats(3, 5)), axis], options("Cumsum", exclusive=exclusive, reverse=reverse))
    yield case("SEGMENT_SUM", [fed(floats(5, 2)), [0, 0, 1, 2, 2]])
    yield case("SEGMENT_SUM", [fed(integers(4)), fed(np.int32([0, 1, 1, 2]))])
    for kind, make in itertools.product(("SUM", "PROD", "MAX", "MIN"), (floats, integers)):
        yield case(f"UNSORTED_SEGMENT_{kind}", [fed(make(5, 2)), fed(np.int32([2, 0, -1, 2, 0])), 4])
    for function, x in enumerate([floats(5, 7)] * 4 + [booleans(5, 7)] * 2, 1):
        window = [np.int64(sizes) for sizes in ([2, 2], [1, 2], [2, 3])]
        initial = x.dtype.type(function != 6)
        yield case("REDUCE_WINDOW", [fed(x), initial, *window], options("ReduceWindow", reduceFunction=function))


def movement():
    x = fed(floats(2, 3, 4))
    yield case("RESHAPE", [x, [4, -1]])
    yield case("RESHAPE", [x], options("Reshape", newShape=[-1, 2, 2]))
    yield case("RESHAPE", [x, fed(np.int32([6, 4]))], options("Reshape", newShape=[24]))
    yield case("RESHAPE", [fed(floats(1, 1))], options("Reshape", newShape=[0]))
    for axes in ([], [-1], [0, 2]):
        yield case("SQUEEZE", [fed(floats(1, 3, 1, 1))], options("Squeeze", squeezeDims=axes))
    for axis in (0, 1, -1):
        yield case("EXPAND_DIMS", [x, axis])
        yield case("CONCATENATION", [x, floats(2, 3, 4), x], options("Concatenation", axis=axis))
        yield case("PACK", [x, floats(2, 3, 4)], options("Pack", valuesCount=2, axis=axis))
        count = x.shape[axis]
        yield case("UNPACK", [x], options("Unpack", num=count, axis=axis), ["float32"] * count)
        yield case("SPLIT", [axis, x], options("Split", numSplits=count), ["float32"] * count)
        yield case("SPLIT_V", [x, [1, -1], axis], options("SplitV", numSplits=2), ["float32"] * 2)
        yield case("REVERSE_V2", [x, [axis]])
    yield case("TRANSPOSE", [x, [2, 0, 1]])
    yield case("BROADCAST_TO", [fed(floats(3, 1)), [2, 3, 4]])
    yield case("TILE", [x, [2, 1, 3]])
    yield case("SLICE", [x, [1, 0, 1], [1, -1, 2]])
    yield case("SLICE", [x, fed(np.int32([1, 0, 2])), [1, 3, 2]])
    for begin, end, strides, masks in (
        ([0, 1, -1], [2, 9, 0], [1, 1, -2], {}),
        ([1, 2, 1], [0, 0, 2], [1, -1, 1], {"beginMask": 1, "endMask": 3}),
        ([1, -1], [2, 0], [1, 1], {"shrinkAxisMask": 2}),
        ([0, 0, 1], [0, 0, 3], [1, 1, 1], {"ellipsisMask": 1, "newAxisMask": 2}),
        ([1, 1, 1], [1, 2, 2], [1, 1, 1], {"offset": True}),
    ):
        yield case("STRIDED_SLICE", [x, begin, end, strides], options("StridedSlice", **masks))
    widths = [[0, 1], [2, 0], [1, 3]]
    yield case("PAD", [x, widths])
    yield case("PADV2", [x, widths, 1.5])
    yield case("PADV2", [x, widths, fed(np.float32(-2))])
    for mode in (0, 1):
        yield case("MIRROR_PAD", [x, widths], options("MirrorPad", mode=mode))
    yield case("DILATE", [x, [1, 2, 3], 0.5])
    for block in (2, 3):
        yield case("DEPTH_TO_SPACE", [fed(floats(1, 2, 3, 36))], options("DepthToSpace", blockSize=block))
        yield case("SPACE_TO_DEPTH", [fed(floats(1, 6, 12, 2))], options("SpaceToDepth", blockSize=block))
        yield case("SPACE_TO_BATCH_ND", [fed(floats(2, 5, 3, 2)), [block, 2], [[0, 1], [2, 1]]])
        yield case("BATCH_TO_SPACE_ND", [fed(floats(12, 2, 3, 2)), [block, 2], [[0, 1], [2, 1]]])
    yield case("SHAPE", [x], options("Shape", outType=2), "int32")
    yield case("SHAPE", [x], options("Shape", outType=4), "int64")
    yield case("RANK", [x], out="int32")
    yield case("BROADCAST_ARGS", [fed(np.int32([3, 1])), [2, 1, 4]])
    yield case("FILL", [[2, 3], fed(np.float32(2.5))], out="float32")
    for start, *rest in ((2, 11, 3), (5, -3, -2), (0.5, 2.1, 0.25)):
        yield case("RANGE", [fed(np.float32(start) if isinstance(start, float) else np.int32(start)), *rest])


def indexing():
    x = fed(floats(2, 3, 4, 5))
    for axis, batch, shape in (
        (0, 0, (3,)),
        (-1, 0, (2, 2)),
        (2, 0, ()),
        (1, 1, (2, 4)),
        (3, 1, (2, 4)),
        (2, -1, (2, 3, 2)),
    ):
        indices = fed(integers(*shape, low=0, high=x.shape[axis]))
        yield case("GATHER", [x, indices], options("Gather", axis=axis, batchDims=batch))
    for depth in (1, 3):
        yield case("GATHER_ND", [x, fed(integers(2, 3, depth, low=0, high=2))])
    yield case("EMBEDDING_LOOKUP", [fed(np.int32([2, 0, 2])), floats(4, 3)], out="float32")
    yield case("SCATTER_ND", [fed(np.int32([[2], [0], [2]])), fed(floats(3, 2)), [4, 2]], out="float32")
    for indices, shape, values in (([[0, 1], [2, 0]], [3, 2], floats(2)), ([1, 3], [5], floats()), (2, [4], floats())):
        table = options("SparseToDense", validateIndices=len(shape) > 1)
        yield case("SPARSE_TO_DENSE", [fed(np.int32(indices)), shape, fed(values), 0.5], table, "float32")
    for starts in ([0, 1, 1, 2], [5, -1, 9, 0]):
        yield case("DYNAMIC_UPDATE_SLICE", [x, fed(floats(2, 1, 2, 3)), fed(np.int32(starts))])
    for axis in (-1, 0, 1):
        yield case(
            "ONE_HOT", [fed(integers(2, 5, low=-1, high=5)), 4, 2.0, -1.0], options("OneHot", axis=axis), "float32"
        )
    for along, batch, lengths in ((2, 0, [3, 4]), (0, 1, [2, 0, 1])):
        table = options("ReverseSequence", seqDim=along, batchDim=batch)
        yield case("REVERSE_SEQUENCE", [x, fed(np.int32(lengths))], table)
    yield case("MATRIX_DIAG", [fed(floats(2, 3))])
    for shape in ((2, 3, 4), (2, 4, 3)):
        yield case("MATRIX_SET_DIAG", [fed(floats(*shape)), fed(floats(2, 3))])
    for mask in (booleans(9, 11), integers(7, low=0, high=2), floats(2, 3, 2)):
        yield case("WHERE", [fed(mask)], out="int64")
    for values, out, code in ((integers(80), "int32", 2), (integers(9, dtype=np.float32, high=-5), "int64", 4)):
        yield case("UNIQUE", [fed(values)], options("Unique", idxOutType=code), [values.dtype.name, out])


def windows():
    x = fed(floats(2, 7, 8, 4))
    shapes = itertools.product((SAME, VALID), ((1, 1, 1, 1), (2, 3, 1, 1), (1, 1, 2, 3)))
    for activation, (padding, (down, across, tall, wide)) in zip(itertools.cycle(ACTIVATIONS), shapes):
        common = {"padding": padding, "strideH": down, "strideW": across, "activation": activation}
        dilated = common | {"dilationHFactor": tall, "dilationWFactor": wide}
        for depth in (4, 2):
            yield case("CONV_2D", [x, floats(6, 3, 2, depth), floats(6)], options("Conv2D", **dilated))
        for multiplier in (1, 3):
            table = options("DepthwiseConv2D", depthMultiplier=multiplier, **dilated)
            yield case("DEPTHWISE_CONV_2D", [x, floats(1, 3, 2, 4 * multiplier), floats(4 * multiplier)], table)
        for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D"):
            yield case(name, [x], options("Pool2D", filterHeight=3, filterWidth=wide + 1, **common))
        table = options("Conv3D", strideD=across, dilationDFactor=tall, **dilated)
        yield case("CONV_3D", [fed(floats(1, 5, 6, 7, 2)), floats(2, 3, 2, 2, 3), floats(3)], table)

        def shrunk(size, taps, stride, dilation=1, padding=padding):
            return -(-(size - (padding == VALID) * (taps - 1) * dilation) // stride)

        small = fed(floats(2, shrunk(7, 3, down), shrunk(9, 2, across), 4))
        inputs = [[2, 7, 9, 3], floats(3, 3, 2, 4), small, floats(3)][: 3 + (tall == 1)]
        yield case("TRANSPOSE_CONV", inputs, options("TransposeConv", **common), "float32")
        small = fed(floats(1, shrunk(5, 2, across, tall), shrunk(7, 3, down, tall), shrunk(6, 2, across, wide), 2))
        yield case("CONV_3D_TRANSPOSE", [[1, 5, 7, 6, 3], floats(2, 3, 2, 3, 2), small, floats(3)], table, "float32")
    yield case("AVERAGE_POOL_2D", [x], options("Pool2D", filterHeight=7, filterWidth=8, strideH=7, strideW=8))
    # Only LiteRT's XNNPACK delegate has this operator.
    for padding, taps, down, across in ((1, 2, 2, 2), (1, 3, 2, 1), (1, 4, 2, 2), (2, 3, 2, 3)):
        sizes = [size * stride + (padding == 2) * (taps - stride) for size, stride in ((7, down), (8, across))]
        inputs, out = [x, floats(3, taps, taps, 4), floats(3)], result(shape=(2, *sizes, 3))
        yield case("Convolution2DTransposeBias", inputs, struct.pack("<3i", padding, across, down), out, xnnpack=True)
    for size, (corners, centres) in itertools.product(([14, 16], [5, 11], [1, 3]), ((0, 0), (1, 0), (0, 1))):
        for name, kind in (("RESIZE_BILINEAR", "ResizeBilinear"), ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor")):
            yield case(name, [x, size], options(kind, alignCorners=corners, halfPixelCenters=centres))


def products():
    for activation, keep, bias in zip(ACTIVATIONS, (False, True, False, True), (floats(5), floats(5), None, None)):
        table = options("FullyConnected", activation=activation, keepNumDims=keep)
        yield case("FULLY_CONNECTED", [fed(floats(2, 3, 4)), floats(5, 4 if keep else 12), bias], table)
    for left, right in itertools.product((False, True), repeat=2):
        a, b = floats(2, 1, *((4, 3) if left else (3, 4))), floats(3, *((5, 4) if right else (4, 5)))
        yield case("BATCH_MATMUL", [fed(a), fed(b)], options("BatchMatMul", adjX=left, adjY=right))


def spectra():
    for shape, lengths in (((3, 1, 12), [1, 16]), ((2, 5, 6), [4, 8]), ((3, 9), [4, 4])):
        graph = Graph()
        spectrum = graph.add("RFFT2D", [fed(floats(*shape)), lengths], out="complex64")
        rows = graph.add("RESHAPE", [spectrum, [-1, lengths[1] // 2 + 1]])
        graph.returning(*(graph.add(name, [rows], out="float32") for name in ("REAL", "IMAG", "CAST", "COMPLEX_ABS")))
        yield Case([graph])


CASES = [
    entry for family in (elementwise, reductions, movement, indexing, windows, products, spectra) for entry in family()
]
for _name in ("CONV_2D", "Convolution2DTransposeBias", "DYNAMIC_UPDATE_SLICE", "WHERE", "CUMSUM", "RESIZE_BILINEAR"):
    next(entry for entry in CASES if _name in entry.operators).gpu = True
