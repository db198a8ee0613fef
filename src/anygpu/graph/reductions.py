"""What each kind of reduction means, for passes and kernels alike."""

import numpy as np

from anygpu.graph.dtypes import DType, highest, lowest

# The scalar operation that joins two partial results. A mean is a sum until its end.
JOINS = {"sum": "add", "mean": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def neutral(kind: str, dtype: DType) -> float:
    """The value that changes no other when joined to it."""
    return {"sum": 0, "mean": 0, "prod": 1, "max": lowest(dtype), "min": highest(dtype)}[kind]
