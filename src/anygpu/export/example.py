"""The example that an export's page runs and checks."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from anygpu.export.assets import asset
from anygpu.graph.dtypes import Array, widened
from anygpu.plan.encoding import compact

_SAMPLED = 200


def page_files(script: str, expected: Mapping[str, Any], inputs: bytes) -> Iterator[tuple[str, bytes]]:
    """The export's own page, with the `script` for its kind of model."""
    yield "example/inputs.bin", inputs
    yield "example/expected.json", compact(expected)
    yield "example/page.js", asset(f"demo/{script}.js")
    yield "example/parts.js", asset("demo/parts.js")
    yield "example/page.css", asset("demo/page.css")
    yield "index.html", asset("demo/index.html")


def example_files(shown: Mapping[str, Array], results: Mapping[str, Array]) -> tuple[dict[str, Any], bytes]:
    """What the demonstration page runs: the inputs whole, and evenly spaced elements of each result."""
    inputs, data = [], bytearray()
    for name, array in shown.items():
        stored = array if array.dtype.itemsize == 1 else np.asarray(array, widened(array.dtype), order="C")
        kind = "uint8" if array.dtype == bool else stored.dtype.name
        inputs.append({"name": name, "shape": array.shape, "stored": kind, "offset": len(data), "length": array.size})
        # A typed array starts at a multiple of its element's size.
        data += stored.tobytes() + bytes(-stored.nbytes % 8)
    outputs = []
    for name, array in results.items():
        flat = array.reshape(-1).astype(np.float64)
        # Odd, so that it does not fall on one channel alone.
        step = flat.size // _SAMPLED | 1
        values = [float(f"{value:.10g}" if array.dtype.kind != "f" else f"{value:.6g}") for value in flat[::step]]
        outputs.append(
            {
                "name": name,
                "shape": array.shape,
                "step": step,
                "values": [value if np.isfinite(value) else str(value).replace("inf", "Infinity") for value in values],
                "largest": float(np.abs(flat).max(initial=0, where=np.isfinite(flat))),
            }
        )
    return {"inputs": inputs, "outputs": outputs}, bytes(data)
