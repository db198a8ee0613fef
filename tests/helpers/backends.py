"""Runs an ONNX model's bytes on each backend. A backend is a function from a model and feeds to a list of arrays."""

import numpy as np
import pytest
from plans import Runner

import anygpu

PAGES = [pytest.param(name, marks=pytest.mark.browser) for name in ("site", "webgl_site")]
# For models whose WebGL plans have JavaScript steps, which the OpenGL ES player lacks.
with_javascript = pytest.mark.parametrize("backend", ["webgpu", *PAGES], indirect=True)

# Bytes go both ways, since JSON has neither 64-bit integers nor NaN.
_RUN = """const model = await load();
    const typed = (array, bytes) => new globalThis[array](Uint8Array.from(bytes).buffer);
    const feeds = given.map(([name, array, bytes, shape]) => [name, { data: typed(array, bytes), shape }]);
    const running = model.run(Object.fromEntries(feeds));
    const bytes = ({ buffer, byteOffset, byteLength }) => Array.from(new Uint8Array(buffer, byteOffset, byteLength));
    const shown = ([name, x]) => [name, x.data.constructor.name, bytes(x.data), x.shape, x.dtype];
    return running.then((outputs) => Object.entries(outputs).map(shown), () => failure(running));"""


def on_webgpu(model, feeds):
    """With the kernels that a real GPU would be given."""
    return Runner(model).run(feeds)


def on_gles(model, feeds):
    # Windows has no EGL to import.
    from benchmarks.egl import exported

    with exported(model, feeds) as player:
        return list(player.run(feeds).values())


def in_page(site, model, feeds):
    return list(run_export(site, site.export(model, feeds), feeds).values())


def run_export(site, export, feeds):
    given = []
    for name, x in feeds.items():
        sent = x.astype({"bool": "uint8", "float16": "float32"}.get(x.dtype.name, x.dtype))
        array = f"{'Big' * sent.dtype.name.endswith('int64')}{sent.dtype.name.capitalize()}Array"
        given.append([name, array, list(sent.tobytes()), list(x.shape)])
    results = site.evaluate(export, _RUN, given)
    if isinstance(results, str):
        kind, message = results.split(": ", 1)
        raise getattr(anygpu, kind)(message)
    outputs = {}
    for name, array, data, shape, dtype in results:
        stored = array.removeprefix("Big").removesuffix("Array").lower()
        outputs[name] = np.frombuffer(bytes(data), stored).astype(dtype).reshape(shape)
    return outputs
