"""What a page needs to know of inputs and outputs: their arrays, how pictures fit them, and the shaders for that."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from anygpu.export.assets import asset
from anygpu.plan import Port

# In the order of the shaders' numbers for them.
_PICTURE_DTYPES = ("float32", "int32", "uint8", "int8", "float64", "int64")
_LAYOUTS = ("nchw", "nhwc", "chw", "hwc", "hw")
# In the order in which they are looked for.
_CHANNELS = (3, 1, 4)


def array_name(dtype: str, stored: str | None = None) -> str:
    """The typed array. A 64-bit output that is known to fit 32 bits has those."""
    name = {"bool": "uint8", "float16": "float32"}.get(dtype, stored if stored and dtype.endswith("64") else dtype)
    return f"{'Big' * name.endswith('int64')}{name.capitalize()}Array"


def output_arrays(ports: Iterable[Port]) -> dict[str, str]:
    """One for each name. It is the whole one unless every plan proves that 32 bits are enough."""
    arrays: dict[str, str] = {}
    for port in ports:
        if port.name not in arrays or port.stored == port.dtype:
            arrays[port.name] = array_name(port.dtype, port.stored)
    return arrays


def picture_rules(dtype: str, shape: Sequence[int | str]) -> dict[str, Any] | None:
    """Those of the command line. None for an input that can hold no picture."""
    dtype = "float32" if dtype == "float16" else dtype
    if dtype not in _PICTURE_DTYPES:
        return None
    is_float = dtype.startswith("float")
    counts = {name: shape[name.index("c")] if "c" in name else 1 for name in _LAYOUTS if len(name) == len(shape)}
    channels = {name: 3 if isinstance(count, str) else count for name, count in counts.items()}
    channels = {name: count for name, count in channels.items() if count in _CHANNELS}
    # Token numbers have two axes too.
    if not channels or (len(shape) == 2 and dtype in ("int32", "int64")):
        return None
    # Two axes are more often a batch of vectors, so that layout must be asked for.
    found = (name for count in _CHANNELS for name in channels if counts[name] == count and name != "hw")
    # Shaders compute pixels in float32, and round them to int32 at most.
    limits = np.iinfo(dtype if dtype.endswith("8") else np.int32)
    return {
        "kind": _PICTURE_DTYPES.index(dtype),
        "layout": next(found, None),
        "channels": channels,
        "range": [0, 1] if is_float else [-128, 127] if dtype == "int8" else [0, 255],
        "limits": [-1e38, 1e38] if is_float else [limits.min - 0.5, limits.max + 0.5],
        "words": np.dtype(dtype).itemsize / 4,
    }


def own_shaders(inputs: Sequence[Mapping[str, Any]], backend: str) -> dict[str, str]:
    """Those that the runtime uses beside a plan's."""
    names = ["draw", *["picture"] * any(info["picture"] for info in inputs)]
    if backend == "webgpu":
        return {name: asset(f"shaders/{name}.wgsl").decode() for name in ("width", *names)}
    folded = asset("shaders/folded.glsl").decode()
    texts = {name: asset(f"shaders/{name}.glsl").decode() for name in ("copy", "move", *names)}
    return {name: text.replace('#include "folded.glsl"\n', folded) for name, text in texts.items()}
