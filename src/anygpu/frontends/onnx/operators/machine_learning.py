"""The plain operators of `ai.onnx.ml`, which converters of scikit-learn's pipelines put around networks.

Features lie along the last axis. Where the specification leaves a result open, it is ONNX Runtime's.
"""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from anygpu.errors import InputError, ModelError, UnsupportedError
from anygpu.frontends.onnx.operators.operands import at_least_rank
from anygpu.frontends.onnx.registry import operator
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT32, FLOAT64, INT64, DType

_Transform = Literal["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT"]
# SOFTMAX_ZERO leaves out the scores up to this size.
_NEARLY_ZERO = 1e-7
_WINITZKI = 0.147


@operator("ai.onnx.ml.Scaler")
def scaler(x: Node, *, offset: Sequence[float] = (0.0,), scale: Sequence[float] = (1.0,)) -> Node:
    x = x if x.dtype == FLOAT64 else ir.cast(x, FLOAT32)
    return ir.cast((x - _by_feature(x, offset, "offset")) * _by_feature(x, scale, "scale"), FLOAT32)


@operator("ai.onnx.ml.Normalizer")
def normalizer(x: Node, *, norm: Literal["MAX", "L1", "L2"] = "MAX") -> Node:
    _require_rows(x)
    x = ir.cast(x, FLOAT32)
    if norm == "L2":
        divisor = ir.elementwise("sqrt", ir.reduce("sum", x * x, -1, keepdims=True))
    elif norm == "L1":
        divisor = ir.reduce("sum", ir.elementwise("abs", x), -1, keepdims=True)
    else:
        divisor = ir.reduce("max", x, -1, keepdims=True)
    return x / ir.where(ir.equal(divisor, 0), 1, divisor)


@operator("ai.onnx.ml.Binarizer")
def binarizer(x: Node, *, threshold: float = 0.0) -> Node:
    if x.dtype.kind == "f" or not math.isfinite(threshold):
        return ir.cast(x > threshold, x.dtype)
    # Integers of over 24 bits would be rounded in a comparison of floats.
    least, limits = math.floor(threshold) + 1, np.iinfo(x.dtype)
    return ir.cast(x >= max(least, limits.min), x.dtype) if least <= limits.max else ir.full(x.shape, 0, x.dtype)


@operator("ai.onnx.ml.Imputer")
def imputer(
    x: Node,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Node:
    if x.dtype.kind != "f":
        imputed = _by_feature(x, imputed_value_int64s, "imputed_value_int64s")
        return ir.where(ir.equal(x, replaced_value_int64), imputed, x)
    is_missing = ir.elementwise("isnan", x) if math.isnan(replaced_value_float) else ir.equal(x, replaced_value_float)
    return ir.where(is_missing, _by_feature(x, imputed_value_floats, "imputed_value_floats"), x)


@operator("ai.onnx.ml.ArrayFeatureExtractor")
def array_feature_extractor(x: Node, indices: Node) -> Node:
    at_least_rank(x, 1)
    return ir.take(x[None] if x.ndim == 1 else x, ir.reshape(indices, (indices.size,)), -1)


@operator("ai.onnx.ml.LinearRegressor")
def linear_regressor(
    x: Node,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    targets: int = 1,
    post_transform: _Transform = "NONE",
) -> Node:
    if targets == 1 and post_transform not in ("NONE", "PROBIT"):
        raise _disputed(post_transform)
    return _transformed(_scores(x, coefficients, intercepts, targets), post_transform)


@operator("ai.onnx.ml.LinearClassifier")
def linear_classifier(
    x: Node,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    multi_class: int = 0,
    post_transform: _Transform = "NONE",
) -> tuple[Node, Node]:
    """`multi_class` says how the model was trained, which `post_transform` already reflects."""
    rows = len(intercepts) or len(coefficients) // max(int(x.shape[-1]) if x.ndim else 1, 1)
    if len(classlabels_ints) != max(rows, 2):
        raise ModelError(f"has {len(classlabels_ints)} class label(s) for {rows} row(s) of coefficients.")
    scores, labels = _scores(x, coefficients, intercepts, rows), ir.constant(classlabels_ints, INT64)
    if rows > 1:
        return ir.take(labels, ir.arg_reduce("max", scores, -1), trusted=True), _transformed(scores, post_transform)
    if post_transform not in ("NONE", "LOGISTIC"):
        raise _disputed(post_transform)
    both = ir.concat([1 - scores if post_transform == "NONE" else -scores, scores], -1)
    return ir.where(scores[:, 0] > 0, labels[1], labels[0]), _transformed(both, post_transform)


def _disputed(transform: str) -> UnsupportedError:
    return UnsupportedError(f"runtimes disagree on what {transform} makes of a single score.")


def _require_rows(x: Node) -> None:
    if x.ndim not in (1, 2):
        raise InputError(f"needs one row of features or a matrix of them, but got shape {x.shape}.")


def _by_feature(x: Node, values: Sequence[float], name: str) -> Node:
    if len(values) != 1 and (not x.ndim or x.shape[-1] != len(values)):
        raise InputError(f"{name} has {len(values)} values, which does not fit an input of shape {x.shape}.")
    return _constant(values, x.dtype, () if len(values) == 1 else (len(values),))


def _constant(values: Sequence[float], dtype: DType, shape: tuple[int, ...]) -> Node:
    return ir.constant(np.reshape(values, shape), dtype)


def _scores(x: Node, coefficients: Sequence[float], intercepts: Sequence[float], rows: int) -> Node:
    _require_rows(x)
    if rows < 1 or len(coefficients) % rows or len(intercepts) not in (0, rows):
        raise ModelError(f"has {len(coefficients)} coefficient(s) and {len(intercepts)} intercept(s) for {rows} rows.")
    weights = _constant(coefficients, FLOAT32, (rows, len(coefficients) // rows))
    scores = ir.matmul(ir.cast(x[None] if x.ndim == 1 else x, FLOAT32), ir.transpose(weights))
    return scores + _constant(intercepts, FLOAT32, (rows,)) if intercepts else scores


def _transformed(scores: Node, transform: _Transform) -> Node:
    match transform:
        case "LOGISTIC":
            return ir.elementwise("sigmoid", scores)
        case "SOFTMAX":
            return ir.softmax(scores)
        case "SOFTMAX_ZERO":
            return ir.softmax(ir.where(ir.elementwise("abs", scores) > _NEARLY_ZERO, scores, -math.inf))
        case "PROBIT":
            return math.sqrt(2) * _inverse_erf(2 * scores - 1)
    return scores


def _inverse_erf(x: Node) -> Node:
    """Winitzki's approximation, which both ONNX's reference and ONNX Runtime use."""
    log = ir.elementwise("log1p", -x * x)
    middle, rest = 2 / (math.pi * _WINITZKI) + log / 2, -log / _WINITZKI
    root = ir.elementwise("sqrt", middle * middle + rest)
    # The plain difference cancels near zero.
    square = ir.where(middle > 0, rest / (root + middle), root - middle)
    return ir.elementwise("sign", x) * ir.elementwise("sqrt", square)
