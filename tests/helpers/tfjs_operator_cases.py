"""Graphs of one operator each. CASES holds each with its reference, which is None where it is its own."""

import itertools

import numpy as np
from tfjs_graphs import BOOL, FLOAT, INT, Call, Graph, Stored, ports, shape

CASES = []
_random = np.random.default_rng(3)


def floats(*sizes, low=-3.0, high=3.0):
    return np.asarray(_random.uniform(low, high, sizes))


def ints(*sizes, low=-9, high=10):
    return np.asarray(_random.integers(low, high, sizes))


def bools(*sizes):
    return floats(*sizes) > 0


def single(op, *inputs, count=1, **attributes):
    graph = Graph()
    return graph.giving(*ports(graph.node(op, *inputs, **attributes), count))


def case(op, *inputs, like=None, **attributes):
    CASES.append((op, single(op, *inputs, **attributes), like))


def channels_first(op, x, *others, **attributes):
    """TensorFlow.js takes these attributes in channels-last order whatever the layout, so it gets transposes."""
    first, last = [0, x.ndim - 1, *range(1, x.ndim - 1)], [0, *range(2, x.ndim), 1]
    like = Graph()
    like.giving(like.Transpose(like.node(op, like.Transpose(x, last), *others, **attributes), first))
    moved = {
        key: [attributes[key][axis] for axis in first] for key in attributes.keys() & {"strides", "ksize", "dilations"}
    }
    case(op, x, *others, like=like, **attributes | moved | {"data_format": "NCHW"})


def _elementwise():
    anywhere = "Abs Asinh Atan Ceil Cos Cosh Elu Erf Exp Expm1 Floor Neg Reciprocal Relu Relu6 Round Selu Sigmoid Sign"
    for op in f"{anywhere} Sin Sinh Softplus Square Tanh Identity Snapshot StopGradient".split():
        case(op, np.append(floats(9, low=-8, high=8), [0.5, 1.5, -2.5]))
    for op in ("Acos", "Asin", "Atanh", "Log1p", "Tan"):
        case(op, floats(3, 5, low=-0.95, high=0.95))
    for op in ("Acosh", "Log", "Rsqrt", "Sqrt"):
        case(op, floats(3, 5, low=1.01, high=50))
    for op in ("Abs", "Neg", "Relu", "Relu6", "Square", "ZerosLike", "OnesLike"):
        case(op, ints(2, 5))
    for op in ("IsNan", "IsInf", "IsFinite"):
        case(op, np.array([0, np.nan, np.inf, -np.inf, 3e38]))
    arithmetic = "Add AddV2 Sub Mul Div RealDiv Maximum Minimum SquaredDifference Mod FloorMod"
    for op in f"{arithmetic} Equal NotEqual Less LessEqual Greater GreaterEqual".split():
        case(op, floats(2, 1, 5), floats(3, 1))
        case(op, ints(4, 6, low=-4, high=5), np.array([-3, -2, -1, 1, 2, 3]))
    case("FloorDiv", ints(4, 4), np.array([-3, -2, 2, 5]))
    # TensorFlow.js labels the result int32 even so.
    like, a, b = Graph(), floats(4, 4), np.array([-0.3, -2, 0.7, 5])
    case("FloorDiv", a, b, like=like.giving(like.Cast(like.FloorDiv(a, b), DstT=FLOAT)))
    case("DivNoNan", floats(2, 3), np.array([0, 2.0, -1]))
    case("Pow", floats(2, 3, low=0.1), floats(3))
    case("Pow", ints(2, 3), np.array([0, 2, 3]))
    case("Atan2", floats(4, 3), floats(3))
    case("Prelu", floats(2, 3, 4), Stored(floats(1, 4)))
    case("AddN", floats(2, 3), floats(2, 3), floats(2, 3), N=3)
    case("BiasAdd", floats(2, 3, 4), floats(4), data_format="NHWC")
    channels_first("BiasAdd", floats(2, 3, 4, 3), floats(3))
    a, b = ints(7), ints(7)
    case("BitwiseAnd", a, b, like=Call("bitwiseAnd", a, b))
    case("LogicalAnd", bools(3, 4), bools(4))
    case("LogicalOr", bools(3, 4), bools(3, 1))
    case("LogicalNot", bools(7))
    case("ClipByValue", floats(9), -1.0, 0.5)
    case("LeakyRelu", floats(9))
    case("LeakyRelu", floats(9), alpha=1.5)
    case("Select", bools(3, 4), floats(3, 4), floats(3, 4))
    rows, a, b = np.array([True, False, True]), floats(3, 3), floats(3, 3)
    case("Select", rows, a, b, like=single("SelectV2", rows[:, None], a, b))
    case("SelectV2", bools(4), ints(3, 1), ints(3, 4))
    for x, kind in itertools.product((np.append(floats(6), 0), ints(7, low=-1, high=3), bools(7)), (FLOAT, INT, BOOL)):
        case("Cast", x, DstT=kind, Truncate=False)
    case("Cast", floats(5), DstT={"type": "DT_INT64"})


def _creation():
    for op in ("Shape", "Size", "Rank", "ZerosLike", "OnesLike"):
        case(op, floats(2, 3, 4))
    a, b = floats(2, 3), ints(4)
    like = Graph()
    case("ShapeN", a, b, count=2, N=2, like=like.giving(like.Shape(a), like.Shape(b)))
    case("IdentityN", a, b, count=2)
    case("Print", a, 1, message="seen", summarize=0)
    case("FakeQuantWithMinMaxVars", a, -1.0, 1.0, num_bits=8, narrow_range=False)
    case("EnsureShape", a, [2, 3])
    case("EnsureShape", a, shape=shape(-1, 3), like=single("Identity", a))
    case("BroadcastArgs", np.array([3, 1, 2]), [4, 1])
    for op, kind in itertools.product(("Zeros", "Ones"), (FLOAT, INT)):
        case(op, np.array([2, 3]), T=kind)
    case("Fill", np.array([2, 3]), 1.5, T=FLOAT)
    case("Fill", [3], np.array(7), T=INT)
    for start, stop, step in ((0, 7, 1), (9, -4, -3), (2, 2, 1), (0.5, 2.6, 0.25)):
        case("Range", start, np.array(stop), step, Tidx=INT if isinstance(step, int) else FLOAT)
    case("LinSpace", np.array(-1.0), 2.0, 7)
    case("OneHot", ints(2, 3, low=-1, high=5), 4, 2.5, -1.0, T=FLOAT, axis=-1)
    case("OneHot", ints(5, low=0, high=3), 3, 1, 0, T=INT)
    like, indices = Graph(), ints(5, low=0, high=3)
    like.giving(like.Transpose(like.OneHot(indices, 3, 1, 0, T=INT), [1, 0]))
    case("OneHot", indices, 3, 1, 0, T=INT, axis=0, like=like)


def _movement():
    x = floats(2, 3, 4)
    case("Reshape", x, [4, -1])
    case("Reshape", x, np.array([6, 1, 4]))
    case("Transpose", x, [2, 0, 1])
    case("BroadcastTo", floats(3, 1), [2, 3, 4])
    case("Tile", x, [2, 1, 3])
    case("Reverse", x, [True, False, True])
    case("ReverseV2", x, [-1, 1])
    case("Squeeze", floats(1, 3, 1), squeeze_dims=[])
    case("Squeeze", floats(1, 3, 1), squeeze_dims=[-1])
    for axis in (0, 1, -1):
        case("ExpandDims", x, axis)
        case("Concat", axis, x, floats(2, 3, 4), N=2)
        case("ConcatV2", x, floats(2, 3, 4), x, axis, N=3)
        case("Pack", x, floats(2, 3, 4), axis=axis, N=2)
        case("Unpack", x, axis=axis, num=x.shape[axis], count=x.shape[axis])
        case("Split", axis, floats(4, 6, 2), num_split=2, count=2)
        case("SplitV", floats(5, 5, 5), [2, -1, 1], axis, num_split=3, count=3)
    case("SplitV", x, [-1, 1], 2, num_split=2, count=2, like=single("SplitV", x, [3, 1], 2, count=2))
    case("SplitV", x, [3, 0, 1], 2, num_split=3, count=3)
    case("Slice", x, [1, 0, 1], [1, -1, 2])
    case("Slice", x, np.array([0, 1, 3]), [2, 2, -1])
    masks = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
    for values in (
        (0, 0, 0, 0, 0),
        (5, 2, 0, 0, 0),
        (0, 4, 1, 0, 0),
        (0, 0, 0, 2, 0),
        (4, 4, 0, 0, 3),
        (0, 0, 2, 1, 0),
    ):
        # TensorFlow.js reads the wrong cells when it both steps and drops an axis.
        steps = [1, 1, 1 if values[-1] else -2]
        case("StridedSlice", floats(4, 5, 6), [1, -4, 4], [3, 9, 0], steps, **dict(zip(masks, values)))
    case("Pad", x, [[0, 1], [2, 0], [1, 1]])
    case("PadV2", x, [[0, 1], [2, 0], [1, 1]], -2.5)
    case("PadV2", ints(2, 2), [[0, 1], [2, 0]], np.array(7))
    for mode in ("REFLECT", "SYMMETRIC"):
        case("MirrorPad", x, [[0, 1], [2, 0], [1, 3]], mode=mode)
    case("SpaceToBatchND", floats(2, 5, 4, 3), [2, 3], [[1, 0], [1, 1]])
    case("SpaceToBatchND", floats(2, 6, 3), [3], [[0, 0]])
    case("BatchToSpaceND", floats(12, 3, 2, 2), [2, 3], [[1, 0], [1, 2]])
    case("DepthToSpace", floats(2, 2, 3, 18), block_size=3, data_format="NHWC")
    channels_first("DepthToSpace", floats(1, 8, 2, 3), block_size=2, data_format="NHWC")


def _indexing():
    x = floats(3, 4, 5)
    case("Gather", x, ints(2, 2, low=0, high=3), validate_indices=True)
    for axis, batch in ((0, 0), (-1, 0), (1, 1), (2, 1)):
        case("GatherV2", x, ints(3, 2, low=0, high=3), axis, batch_dims=batch)
    for depth in (1, 2, 3):
        case("GatherNd", x, ints(2, 4, depth, low=0, high=3))
    case("ScatterNd", np.array([[1], [3], [1]]), floats(3, 2), [4, 2])
    case("ScatterNd", ints(6, 2, low=0, high=2), ints(6), [2, 3])
    case("TensorScatterUpdate", x, np.array([[2, 1], [0, 3]]), floats(2, 5))
    case("SparseToDense", np.array([[2, 1], [0, 3]]), [3, 4], floats(2), -1.0)
    case("SparseToDense", np.array([4, 1]), [6], 5, 0)
    for mask in (bools(3, 4), ints(9, low=0, high=2), np.zeros((2, 2), bool)):
        case("Where", mask)
    for k in (0, 1, 4, 9):
        case("TopKV2", ints(3, 9, low=0, high=4) * 0.5, k, sorted=True, count=2)
    for op in ("LowerBound", "UpperBound"):
        case(op, np.sort(ints(2, 9)), ints(2, 7))
    for below, above in ((1, 0), (-1, 1), (0, -1), (0, 0)):
        case("MatrixBandPart", x, below, above, like=Call("linalg.bandPart", x, below, above))
    case("Unique", ints(12, low=0, high=5), count=2)
    for axis in (0, 1):
        case("UniqueV2", np.tile(ints(3, 3, low=0, high=2), (2, 2)), axis, count=2)
    case("ListDiff", ints(12, low=0, high=6), np.array([1, 4]), count=2)


def _reductions():
    for axes, keep in (([0, 2], False), (-1, True), ([], False)):
        for op in ("Sum", "Mean", "Prod", "Max", "Min"):
            case(op, floats(2, 3, 4), axes, keep_dims=keep)
        case("All", bools(2, 5, 2), axes, keep_dims=keep)
        case("Any", bools(2, 5, 2), axes, keep_dims=keep)
    for op in ("Sum", "Mean", "Prod", "Max"):
        case(op, ints(3, 4), [1])
    case("EuclideanNorm", floats(2, 3, 4), [1], keep_dims=True)
    case("EuclideanNorm", floats(2, 3, 4), [0, 2])
    for op, axis in itertools.product(("ArgMax", "ArgMin"), (0, -1)):
        case(op, ints(5, 6, low=0, high=3) * 1.0, axis, output_type={"type": "DT_INT64"})
    for op, exclusive, reverse in itertools.product(("Cumsum", "Cumprod"), (False, True), (False, True)):
        case(op, floats(3, 4, 2), int(reverse), exclusive=exclusive, reverse=reverse)
    nothing = Stored(np.zeros(0))
    case("Bincount", ints(12, low=0, high=6), 5, nothing)
    case("Bincount", ints(12, low=0, high=6), 7, floats(12))
    case("DenseBincount", ints(2, 9, low=0, high=6), 5, floats(2, 9))
    case("DenseBincount", ints(2, 9, low=0, high=6), 5, nothing, binary_output=True)
    for op in ("SparseSegmentSum", "SparseSegmentMean"):
        case(op, floats(4, 3), np.array([3, 0, 0, 2, 1]), np.array([0, 0, 2, 2, 2]))
    case("Softmax", floats(2, 3, 5))
    case("LogSoftmax", floats(3, 5))
    for op, epsilon in (("FusedBatchNorm", 1e-3), ("FusedBatchNormV2", 0.1), ("FusedBatchNormV3", 1e-5)):
        statistics = (floats(3), floats(3), floats(3), floats(3, low=0.1))
        case(op, floats(2, 2, 4, 3), *statistics, epsilon=epsilon, is_training=False)
        channels_first(op, floats(2, 3, 4, 3), *statistics, epsilon=epsilon)
    case("LRN", floats(1, 2, 3, 13))
    case("LRN", floats(2, 2, 3, 7), depth_radius=2, bias=2.0, alpha=0.3, beta=0.75)


def _fusions(channels):
    yield [Stored(floats(channels))], {"fused_ops": ["BiasAdd"], "num_args": 1}
    for activation in ("Relu", "Relu6", "Elu", "Sigmoid"):
        yield [Stored(floats(channels))], {"fused_ops": ["BiasAdd", activation], "num_args": 1}
    yield [Stored(floats(channels)), Stored(floats(channels))], {"fused_ops": ["BiasAdd", "Prelu"], "num_args": 2}


def _products():
    for a, b in itertools.product((False, True), repeat=2):
        case("MatMul", floats(4, 4), floats(4, 4), transpose_a=a, transpose_b=b)
        case("BatchMatMul", floats(2, 3, 3), floats(2, 3, 3), adj_x=a, adj_y=b)
        case("BatchMatMulV2", floats(2, 2, 3, 3), floats(3, 3), adj_x=a, adj_y=b)
    case("MatMul", ints(2, 3), ints(3, 4))
    for operands, fused in _fusions(4):
        case("_FusedMatMul", floats(2, 3), floats(4, 3), *operands, transpose_b=True, epsilon=0.0, **fused)
    leaky = {"fused_ops": ["BiasAdd", "LeakyRelu"], "num_args": 1, "leakyrelu_alpha": 0.3}
    case("_FusedMatMul", floats(2, 3), floats(3, 4), floats(4), **leaky)
    case("_FusedConv2D", floats(1, 4, 4, 3), floats(1, 1, 3, 4), floats(4), strides=[1] * 4, padding="SAME", **leaky)
    case("Einsum", floats(2, 3, 4), floats(4, 5), equation="abc,cd->adb", N=2)
    case("Einsum", floats(2, 3), equation="ab->b", N=1)


def _windows():
    x, w, volume = floats(2, 8, 7, 3), Stored(floats(3, 2, 3, 2, low=-1, high=1)), floats(1, 5, 4, 6, 2)
    explicit = {"padding": "EXPLICIT", "explicit_paddings": [0, 0, 1, 2, 0, 1, 0, 0]}
    moves = ({"strides": [1, 2, 3, 1], "dilations": [1] * 4}, {"strides": [1] * 4, "dilations": [1, 2, 3, 1]})
    for op, move in itertools.product(("Conv2D", "DepthwiseConv2d", "DepthwiseConv2dNative"), moves):
        for padding in ({"padding": "SAME"}, {"padding": "VALID", "explicit_paddings": []}, explicit):
            case(op, x, w, **move, **padding)
        channels_first(op, floats(1, 3, 7, 8), w, **move, padding="SAME")
    for op, channels in (("_FusedConv2D", 2), ("FusedDepthwiseConv2dNative", 6)):
        for operands, fused in _fusions(channels):
            case(op, x, w, *operands, **moves[0], padding="SAME", **fused)
    case("FusedDepthwiseConv2dNative", x, w, **moves[1], padding="VALID", fused_ops=["NoOp", "Relu"], num_args=0)
    for padding in ("SAME", "VALID"):
        case("Conv1D", floats(2, 9, 3), floats(3, 3, 2), stride=2, padding=padding)
        case("Conv1D", floats(2, 9, 3), floats(3, 3, 2), stride=1, dilation=2, padding=padding)
        solid = {"padding": padding, "data_format": "NDHWC"}
        case("Conv3D", volume, floats(2, 3, 2, 2, 3), strides=[1, 2, 1, 2, 1], dilations=[1] * 5, **solid)
        case("Conv3D", volume, floats(2, 1, 2, 2, 3), strides=[1] * 5, dilations=[1, 2, 1, 3, 1], **solid)
        pool = {"ksize": [1, 3, 2, 1], "strides": [1, 2, 1, 1], "padding": padding}
        for op in ("MaxPool", "AvgPool"):
            case(op, x, **pool)
            channels_first(op, x, **pool)
            case(f"{op}3D", volume, ksize=[1, 2, 3, 2, 1], strides=[1, 2, 3, 1, 1], **solid)
        for batch in (False, True):
            case("MaxPoolWithArgmax", np.round(x), **pool, include_batch_in_index=batch, count=2)
        case("Dilation2D", x, floats(3, 2, 3), strides=[1, 2, 1, 1], rates=[1, 1, 2, 1], padding=padding)
    for sizes, padding in (((8, 6), "SAME"), ((7, 4), "SAME"), ((9, 5), "VALID"), ((10, 7), "VALID")):
        case("Conv2DBackpropInput", [2, *sizes, 3], w, floats(2, 4, 2, 2), strides=[1, 2, 3, 1], padding=padding)
    case("Conv2DBackpropInput", [2, 7, 5, 3], w, floats(2, 4, 2, 2), strides=[1, 2, 3, 1], **explicit)


def _images():
    x = floats(2, 5, 7, 3)
    for op, size in itertools.product(("ResizeBilinear", "ResizeNearestNeighbor"), ([8, 4], [1, 14])):
        for corners, centres in ((False, False), (True, False), (False, True)):
            case(op, x, size, align_corners=corners, half_pixel_centers=centres)
    for method in ("bilinear", "nearest"):
        boxes = floats(3, 4, low=-0.2, high=1.2)
        case("CropAndResize", x, boxes, np.array([1, 0, 1]), [4, 3], method=method, extrapolation_value=9.0)
    matrices = np.array([[0.9, 0.21, -1.3, -0.17, 1.1, 0.6, 0.01, 0.02]])
    for how, mode in itertools.product(("NEAREST", "BILINEAR"), ("CONSTANT", "REFLECT", "WRAP", "NEAREST")):
        case("ImageProjectiveTransformV3", x[:1], matrices, [6, 8], 0.5, interpolation=how, fill_mode=mode)
    corners = floats(20, 2, low=0, high=1)
    chosen = (np.hstack([corners, corners + floats(20, 2, low=0.4, high=0.8)]), floats(20, low=0, high=1))
    for most, iou in ((3, 0.5), (15, 0.2)):
        case("NonMaxSuppressionV2", *chosen, most, iou)
        case("NonMaxSuppressionV3", *chosen, most, np.array(iou), 0.4)
        for padded in (False, True):
            case("NonMaxSuppressionV4", *chosen, most, iou, 0.3, pad_to_max_output_size=padded, count=2)
        for sigma in (0.0, 0.5):
            case("NonMaxSuppressionV5", *chosen, most, iou, 0.2, sigma, count=2)


for _add in (_elementwise, _creation, _movement, _indexing, _reductions, _products, _windows, _images):
    _add()
