"""Refuses arrays with gaps: masked elements, nulls and sparse matrices.

`np.asarray` would read whatever lies under a mask, and would turn a null into NaN. Only the caller knows what a gap
stands for. The libraries are looked up and never imported: nobody holds a value of one that is not loaded.
"""

import sys
from typing import Any

import numpy as np

from anygpu.errors import InputError
from anygpu.support.display import counted


def require_no_gaps(subject: str, value: Any) -> None:
    """`subject` begins the message. The items of a list are not looked at."""
    if isinstance(value, np.ndarray):
        if type(value) is not np.ndarray and value.dtype.names is None and np.ma.is_masked(value):
            masked = counted(int(np.count_nonzero(np.ma.getmask(value))), "masked element")
            raise InputError(f"{subject} has {masked}. Say what a masked element stands for, with array.filled(value).")
        return
    if (sparse := sys.modules.get("scipy.sparse")) and sparse.issparse(value):
        raise InputError(f"{subject} is sparse. If the elements that it leaves out are zeros, pass matrix.toarray().")
    for has_nulls, filling in (
        (pandas_has_nulls, "fillna"),
        (_arrow_has_nulls, "fill_null"),
        (_polars_has_nulls, "fill_null"),
    ):
        if has_nulls(value):
            raise InputError(f"{subject} has missing values. Drop them, or fill them with {filling}(value).")


def pandas_has_nulls(value: Any) -> bool:
    """NaN in a column of NumPy's floats is a number like any other."""
    if (pandas := sys.modules.get("pandas")) is None:
        return False
    if isinstance(value, pandas.DataFrame):
        return any(pandas_has_nulls(column) for _, column in value.items())
    if isinstance(value, pandas.Series | pandas.Index):
        value = value.array
    if isinstance(value, pandas.arrays.ArrowExtensionArray):
        return _arrow_has_nulls(sys.modules["pyarrow"].array(value))
    if isinstance(value, pandas.arrays.NumpyExtensionArray):
        return False
    return isinstance(value, pandas.api.extensions.ExtensionArray) and bool(value.isna().any())


def _arrow_has_nulls(value: Any) -> bool:
    if (arrow := sys.modules.get("pyarrow")) is None:
        return False
    if isinstance(value, arrow.Table | arrow.RecordBatch):
        return any(map(_arrow_has_nulls, value.columns))
    if isinstance(value, arrow.ChunkedArray):
        return any(map(_arrow_has_nulls, value.chunks))
    if isinstance(value, arrow.ExtensionArray):
        return _arrow_has_nulls(value.storage)
    if isinstance(value, arrow.DictionaryArray):
        return _arrow_has_nulls(value.dictionary_decode())
    if not isinstance(value, arrow.Array):
        return False
    # A list's count of nulls leaves out those inside its rows.
    is_lists = hasattr(value, "value_lengths")
    return bool(value.null_count) or (is_lists and _arrow_has_nulls(value.flatten()))


def _polars_has_nulls(value: Any) -> bool:
    if (polars := sys.modules.get("polars")) is None:
        return False
    if isinstance(value, polars.DataFrame):
        return any(map(_polars_has_nulls, value.get_columns()))
    if not isinstance(value, polars.Series):
        return False
    if value.null_count():
        return True
    if isinstance(value.dtype, polars.List):
        # An empty row would explode to a null.
        return _polars_has_nulls(value.filter(value.list.len() > 0).explode())
    return isinstance(value.dtype, polars.Array) and value.dtype.size > 0 and _polars_has_nulls(value.explode())
