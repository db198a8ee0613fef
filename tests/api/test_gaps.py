"""Masked elements and nulls are never read as numbers."""

from collections import deque

import numpy as np
import onnx
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from command_line import HEADER
from coroutines import awaited
from decoder_model import model_bytes as model_bytes
from scipy import sparse

import anygpu
from anygpu import backend, ops

MEAN = onnx.parser.parse_model(HEADER + "mean (float[n, 3] x) => (float[n, 1] y) { y = ReduceMean<axes = [1]>(x) }")
ROW = np.ma.masked_equal(np.float32([1, 2, -9999]), -9999)


class Variable:
    """As in a netCDF file."""

    def __array__(self, dtype=None, copy=None):
        return ROW


def load():
    return anygpu.load(MEAN.SerializeToString(), "numpy")


def one():
    return anygpu.tensor([1.0], "numpy")


ENTRIES = {
    "call": lambda x: load()(x),
    "run": lambda x: load().run({"x": x})["y"],
    "run_async": lambda x: awaited(load().run_async({"x": x}))["y"],
    "map": lambda x: next(load().map([{"x": x}]))["y"],
    "session": lambda x: anygpu.InferenceSession(MEAN.SerializeToString(), device="numpy").run(None, {"x": x})[0],
    "backend": lambda x: backend.run_model(MEAN, [x], "numpy")[0],
    "tensor": lambda x: anygpu.tensor(x, "numpy").mean(),
    "operand": lambda x: ops.mean(one() * x),
    "jit constant": lambda x: anygpu.jit(lambda y: ops.mean(y * x), device="numpy")(1.0),
    "predictor": lambda x: anygpu.Predictor(MEAN.SerializeToString(), "numpy")({"x": x})["y"],
}
MASKED = {
    "array": ROW[None],
    "list of rows": [ROW],
    "deque of rows": deque([ROW]),
    "list of elements": [list(ROW)],
    "variable": [Variable()],
}


@pytest.mark.parametrize("form", MASKED)
@pytest.mark.parametrize("entry", ENTRIES)
def test_a_masked_element_is_refused(entry, form):
    with pytest.raises(anygpu.InputError, match=r"has 1 masked element\..*filled\(value\)"):
        ENTRIES[entry](MASKED[form])


@pytest.mark.parametrize("entry", ENTRIES)
def test_an_array_with_nothing_masked_is_taken(entry):
    assert np.asarray(ENTRIES[entry](np.ma.masked_equal(np.float32([[1, 2, 6]]), -9999))).item() == 3


def test_masked_arguments_indices_and_sizes_are_refused():
    function, zero = anygpu.jit(lambda x: ops.mean(ops.stack(x)), device="numpy"), np.ma.array(0, mask=True)
    assert function([ROW.filled(3)]) == 2
    for attempt in [
        lambda: function([ROW]),
        lambda: function(ROW[None]),
        lambda: function([1.0, np.ma.masked]),
        lambda: ops.concat([one(), ROW]),
        lambda: one()[zero[None]],
        lambda: one()[zero:],
        lambda: one().sum(axis=zero),
        lambda: backend.run_node(onnx.helper.make_node("Neg", ["x"], ["y"]), [[1, zero]], "numpy"),
    ]:
        with pytest.raises(anygpu.InputError, match="masked element"):
            attempt()


def test_a_decoder_refuses_masked_elements_and_goes_on(model_bytes):
    model, token = anygpu.load(model_bytes, "numpy"), np.ma.array([1], mask=True)
    decoder, context = anygpu.Decoder(model), {"context": np.zeros((1, 1, 16), np.float32)}
    decoder.start([[1]], context)
    for attempt in [
        lambda: decoder.start([token], context),
        lambda: decoder.start([[1]], context | {"attention_mask": token[None]}),
        lambda: decoder.start([[1]], {"context": np.ma.masked_equal(context["context"], 0)}),
        lambda: decoder.step(token),
        lambda: decoder.step([token.reshape(())]),
        lambda: anygpu.Decoder(model, suppress=token),
    ]:
        with pytest.raises(anygpu.InputError, match="masked element"):
            attempt()
    decoder.step([2])
    assert decoder.length == 2


COLUMNS = {
    "nullable floats": lambda last: pd.Series([1, last], dtype="Float32"),
    "nullable integers": lambda last: pd.array([1, last], dtype="Int32"),
    "categories": lambda last: pd.Series([1, last], dtype="category"),
    "Arrow in pandas": lambda last: pd.Series([1, last], dtype="float32[pyarrow]"),
    "Arrow": lambda last: pa.array([1, last], pa.float32()),
    "Arrow in chunks": lambda last: pa.chunked_array([[1], [last]], pa.int32()),
    "Polars": lambda last: pl.Series([1, last]),
    "Polars rows": lambda last: pl.Series([[1, last]], dtype=pl.Array(pl.Float32, 2)),
    "Polars frame": lambda last: pl.DataFrame({"a": [1, last]}),
    "data frame": lambda last: pd.DataFrame({"a": [1, last]}, dtype="Float32"),
    "Arrow table": lambda last: pa.table({"a": pa.array([1, last], pa.float32())}),
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_a_null_is_refused(kind):
    assert anygpu.tensor(COLUMNS[kind](2), "numpy").flatten().tolist() == [1, 2]
    with pytest.raises(anygpu.InputError, match=r"missing values.*fill"):
        anygpu.tensor(COLUMNS[kind](None), "numpy")


@pytest.mark.parametrize("kind", [pa.list_(pa.float32()), pa.list_(pa.float32(), 3)], ids=str)
@pytest.mark.parametrize("in_pandas", [False, True])
def test_a_null_inside_a_row_is_refused(kind, in_pandas):
    def predicted(row):
        column = pa.array([row], kind)
        batch = pd.DataFrame({"x": pd.arrays.ArrowExtensionArray(column)}) if in_pandas else {"x": column}
        return anygpu.Predictor(MEAN.SerializeToString(), "numpy")(batch)["y"].tolist()

    assert predicted([1, 2, 6]) == [[3]]
    with pytest.raises(anygpu.InputError, match='column "x" has missing values'):
        predicted([1, 2, None])


@pytest.mark.slow
@pytest.mark.parametrize("entry", ENTRIES)
def test_a_sparse_matrix_is_refused(entry):
    with pytest.raises(anygpu.InputError, match=r"sparse.*toarray"):
        ENTRIES[entry](sparse.csr_array(np.eye(3, dtype=np.float32)))


def test_nan_is_a_number():
    assert np.isnan(anygpu.tensor(pd.Series([1, np.nan]), "numpy").numpy()).tolist() == [False, True]


def test_a_predictor_passes_on_the_columns_that_it_does_not_feed():
    ids = pd.array([2**60 + 1, None], dtype="Int64")
    predictor = anygpu.Predictor(MEAN.SerializeToString(), "numpy")
    assert predictor(pd.DataFrame({"x": [ROW.data] * 2, "id": ids}))["id"].tolist() == [2**60 + 1, None]
    with pytest.raises(anygpu.InputError, match='column "x" has 1 masked element'):
        predictor(pd.DataFrame({"x": np.fromiter([ROW.data, ROW], object)}))
