"""Operands for every row of the scalar table, in each dtype."""

import itertools

import numpy as np

from anygpu.graph.dtypes import kind_of
from anygpu.graph.expr import SCALARS

VALUES = {
    "float32": [
        0,
        1e-7,
        1e-3,
        0.3,
        0.5,
        0.999,
        1,
        1.001,
        1.5,
        2,
        2.5,
        3,
        7,
        20,
        50,
        1000,
        12345.678,
        3e9,
        np.inf,
        np.nan,
    ],
    "int32": [0, 1, 2, 3, 7, 31, 100, 2**31 - 1],
    "uint32": [0, 1, 2, 7, 33, 2**31, 2**32 - 1],
    "int64": [0, 1, 2, 3, 7, 32, 63, 64, 2**31, 2**32 - 1, 2**32, 10**10 + 3, 3**39, 2**63 - 1],
    "uint64": [0, 1, 2, 7, 33, 64, 2**31, 2**32 + 1, 10**10, 2**63, 3**40, 2**64 - 1],
    "int8": [0, 1, 3, 100, 127],
    "bool": [False, True],
}
VALUES["float64"] = [*VALUES["float32"][:-4], 1e-60, 1 + 1e-12, np.pi, 0.1, 1.7e9 + 0.25, np.inf, np.nan]
BINARY = {"add", "subtract", "multiply", "divide", "mod", "fmod", "power", "maximum", "minimum", "arctan2", "equal"}
BINARY |= {"floor_divide", "less", "less_equal", "and", "or", "xor", "left_shift", "right_shift"}


def operands(function, dtype):
    values = VALUES[dtype] + [-value for value in VALUES[dtype] if value and np.dtype(dtype).kind in "fi"]
    columns = np.array(list(itertools.product(values, repeat=2)), dtype).T
    if function == "where":
        return [columns[0] > columns[1], *columns]
    arrays = list(columns) if function in BINARY else [np.array(values, dtype)]
    if dtype == "float64":
        # A result beyond float32's range is an error.
        with np.errstate(all="ignore"):
            size = np.abs(SCALARS[function].numpy(*arrays))
        return [x[~((size > 3e38) & np.isfinite(size))] for x in arrays]
    return arrays


def cases(dtype):
    rows = [name for name, scalar in SCALARS.items() if scalar.takes(kind_of(np.dtype(dtype)))]
    # Bit casts have no meaning in double precision. They are tested through ONNX's BitCast.
    return {name: operands(name, dtype) for name in rows if not SCALARS[name].reinterprets}
