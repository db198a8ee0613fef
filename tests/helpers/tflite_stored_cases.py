"""Models whose tensors are quantised, sparse or float16."""

import itertools

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from tflite_models import NONE, RELU, RELU6, SAME, Case, Graph, Random, Value, case, fed, options, result, stored

random = Random(2)
floats, integers, quantised = random.floats, random.integers, random.quantised


def activation(dtype, *shape, span=4.0):
    """A fed tensor that covers about -span to span."""
    scale, zero = (
        span / {"int8": 128, "uint8": 128, "int16": 32768}[dtype],
        {"int8": -7, "uint8": 120, "int16": 0}[dtype],
    )
    return fed(quantised(*shape, dtype=dtype), scale=scale, zero=zero)


def like(x, factor=1.0):
    return result(x.type, scale=x.scale * factor, zero=x.zero)


def weighted(x, shape, axis, per_channel):
    """A filter and its bias."""
    channels = shape[axis]
    scale = floats(channels, low=0.002, high=0.006) if per_channel else 0.004
    dtype, zero = ("uint8", 131) if x.type == "uint8" else ("int8", 0)
    bias = integers(channels, low=-3000, high=3000, dtype=np.int64 if x.type == "int16" else np.int32)
    return stored(quantised(*shape, dtype=dtype), scale=scale, zero=zero, axis=axis), stored(
        bias, scale=scale * x.scale
    )


def layers():
    kinds = (("int8", True), ("int8", False), ("uint8", False), ("int16", True))
    for (dtype, per_channel), fused in itertools.product(kinds, (NONE, RELU6)):
        x = activation(dtype, 1, 5, 6, 4)
        window = {"padding": SAME, "strideH": 2, "strideW": 1, "activation": fused}
        # LiteRT's 16-bit kernels keep only 15 bits of the factor by which they rescale.
        settings = {"out": like(x, 2), "steps": 2 if dtype == "int16" else 1}
        gpu = (dtype, per_channel, fused) == ("int8", True, RELU6)
        inputs = [x, *weighted(x, (3, 3, 3, 4), 0, per_channel)]
        yield case("CONV_2D", inputs, options("Conv2D", **window), gpu=gpu, **settings)
        w, bias = weighted(x, (3, 3, 3, 4), 0, per_channel)
        yield case("TRANSPOSE_CONV", [[1, 10, 6, 3], w, x, bias], options("TransposeConv", **window), **settings)
        table = options("DepthwiseConv2D", depthMultiplier=2, **window)
        yield case("DEPTHWISE_CONV_2D", [x, *weighted(x, (1, 3, 3, 8), 3, per_channel)], table, **settings)
        table = options("FullyConnected", activation=fused)
        yield case("FULLY_CONNECTED", [x, *weighted(x, (5, 24), 0, per_channel)], table, **settings)


def pointwise():
    for dtype in ("int8", "uint8", "int16"):
        x, y = activation(dtype, 1, 4, 6, 3), activation(dtype, 1, 4, 6, 3, span=2.7)
        for name in ("Add", "Sub", "Mul"):
            extra = {} if name == "Mul" else {"potScaleInt16": False}
            yield case(name.upper(), [x, y], options(name, activation=RELU, **extra), like(x, 1.3), steps=1)
        pool = options("Pool2D", padding=SAME, filterHeight=2, filterWidth=3, strideH=2, strideW=2)
        yield case("AVERAGE_POOL_2D", [x], pool, like(x), steps=1)
        yield case("MAX_POOL_2D", [x], pool, like(x))
        yield case("MEAN", [x, [1, 2]], options("Reducer"), like(x, 0.4), steps=1)
        yield case("RELU6", [x], None, like(x, 1.1), steps=1)
        yield case("PAD", [x, [[0, 0], [1, 1], [0, 2], [0, 1]]], None, like(x))
        yield case("SPACE_TO_BATCH_ND", [x, [2, 2], [[1, 1], [0, 2]]], None, like(x))
        yield case(
            "CONCATENATION", [x, y if dtype == "uint8" else x], options("Concatenation", axis=3), like(x), steps=1
        )
        yield case("TRANSPOSE", [x, [0, 3, 1, 2]], None, like(x))
        yield case("DEQUANTIZE", [x], out="float32")
        yield case("QUANTIZE", [fed(floats(90, low=-5, high=5))], None, like(x), steps=dtype == "int16")
    for dtype, bottom in (("int8", -128), ("uint8", 0)):
        x = activation(dtype, 1, 4, 6, 3)
        yield case("LOGISTIC", [x], None, result(dtype, scale=1 / 256, zero=bottom), steps=1)
        yield case("TANH", [x], None, result(dtype, scale=1 / 128, zero=bottom + 128), steps=1)
        yield case("SOFTMAX", [x], options("Softmax", beta=1.0), result(dtype, scale=1 / 256, zero=bottom), steps=1)
        yield case("HARD_SWISH", [x], None, like(x), steps=1)
        yield case("RESIZE_BILINEAR", [x, [7, 9]], options("ResizeBilinear", halfPixelCenters=True), like(x), steps=1)
        yield case("LESS", [x, activation(dtype, 3, span=3.0)], out="bool")
        yield case("ARG_MAX", [x, 2], options("ArgMax", outputType=2), "int32")
        yield case("QUANTIZE", [x], None, result("uint8" if bottom else "int8", scale=x.scale, zero=-bottom))
    a, b = activation("int8", 2, 3, 4), activation("int8", 2, 4, 5, span=1.0)
    yield case("BATCH_MATMUL", [a, b], options("BatchMatMul"), like(a, 2), steps=1)


def hybrids():
    """LiteRT rounds the activations to 8 bits, which loses nothing of these."""
    x = quantised(1, 4, 4, 4).astype(np.float32)
    x[0, 0, 0, 0] = 127
    w = stored(quantised(3, 3, 3, 4), scale=0.01)
    yield case("CONV_2D", [fed(x), w, floats(3)], options("Conv2D", padding=SAME, strideH=1, strideW=1))
    for scale in (0.01, floats(5, low=0.01, high=0.02)):
        yield case(
            "FULLY_CONNECTED", [fed(x), stored(quantised(5, 64), scale=scale), floats(5)], options("FullyConnected")
        )
        yield case("EMBEDDING_LOOKUP", [fed(np.int32([4, 0])), stored(quantised(5, 4), scale=scale)], out="float32")


def added(operator, weights, **between):
    graph = Graph()
    dense = graph.add(operator, [weights], out=result(shape=weights.shape, **between))
    dense = dense if dense.type == "float32" else graph.add("DEQUANTIZE", [dense], out="float32")
    graph.add("ADD", [fed(floats(*weights.shape)), dense], options("Add"))
    return Case([graph])


def sparse(shape, values, order, blocks, levels):
    """A level is a dense size, or segments and indices."""
    vectors = itertools.cycle(("Int32Vector", "Uint8Vector", "Uint16Vector"))
    metadata = []
    for level in levels:
        entry = (
            schema.DimensionMetadataT(denseSize=level)
            if isinstance(level, int)
            else schema.DimensionMetadataT(format=1)
        )
        for name, numbers in zip(("arraySegments", "arrayIndices"), level if entry.format else ()):
            kind = next(vectors)
            setattr(entry, f"{name}Type", getattr(schema.SparseIndexVector, kind))
            setattr(entry, name, getattr(schema, f"{kind}T")(values=numbers))
        metadata.append(entry)
    sparsity = schema.SparsityParametersT(traversalOrder=order, blockMap=blocks, dimMetadata=metadata)
    return Value("constant", values.dtype.name, shape, values, extra={"sparsity": sparsity})


def weights():
    yield added("DEQUANTIZE", stored(floats(3, 4).astype(np.float16)))
    yield added("DEQUANTIZE", stored(quantised(3, 4), scale=floats(4, low=0.1), zero=[1, -2, 0, 5], axis=1))
    yield added("DEQUANTIZE", Value("constant", "int4", (3, 3), quantised(5, dtype=np.uint8), scale=0.5))
    rows = ([0, 2, 2, 3], [0, 3, 1])
    yield added("DENSIFY", sparse((3, 4), floats(3), [0, 1], [], [3, rows]))
    yield added("DENSIFY", sparse((3, 4), floats(3).astype(np.float16), [0, 1], [], [3, rows]), type="float16")
    yield added("DENSIFY", sparse((4, 3), floats(3), [1, 0], [], [3, rows]))
    yield added("DENSIFY", sparse((5, 4), floats(3), [0, 1], [], [([0, 3], [0, 2, 4]), rows]))
    yield added("DENSIFY", sparse((6, 12), floats(18), [0, 1, 2, 3], [0, 1], [3, rows, 2, 3]))
    blocks = sparse((3, 16), floats(12), [0, 1, 2], [1], [3, rows, 4])
    yield added("DENSIFY", blocks)


CASES = [entry for family in (layers, pointwise, hybrids, weights) for entry in family()]
