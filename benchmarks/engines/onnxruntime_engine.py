"""ONNX Runtime's WebGPU provider, as a plug-in."""

import json
import os
import tempfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import onnxruntime_ep_webgpu as plugin

from benchmarks.cases import Array, Network, Operator
from benchmarks.engines import Measurement, Settings
from benchmarks.graphs import operator_graph

# Opening the device again for each session would take longer than the measurements.
_UNCHECKED = {"validationMode": "disabled", "enableInt64": "1", "preserveDevice": "1"}
_CAPTURED = {**_UNCHECKED, "enableGraphCapture": "1"}


@cache
def _device(settings: Settings) -> Any:
    if settings.has_native_gpu or settings.quick:
        # Without this, the plug-in also refuses a real GPU that a container hides from ONNX Runtime's own search.
        os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
    ort.disable_telemetry_events()
    ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    for device in ort.get_ep_devices():
        if device.ep_name == plugin.get_ep_name():
            return device
    raise RuntimeError("ONNX Runtime's WebGPU provider finds no GPU")


def session_of(model: bytes | str, settings: Settings, options: Mapping[str, str], profile: Path | None = None) -> Any:
    session_options = ort.SessionOptions()
    session_options.add_provider_for_devices([_device(settings)], dict(options))
    if profile:
        session_options.enable_profiling, session_options.profile_file_prefix = True, str(profile)
    session = ort.InferenceSession(model, session_options)
    if plugin.get_ep_name() not in session.get_providers():
        raise RuntimeError("ONNX Runtime found no usable WebGPU adapter, and dropped to the CPU")
    session.disable_fallback()
    return session


def _trace(
    model: bytes | str, feeds: Mapping[str, Array], settings: Settings, options: Mapping[str, str]
) -> tuple[list[Array], Counter[str], list[str]]:
    """Run once under the profiler. Returns the outputs, the operators that ran on the GPU, and notes on the rest."""
    with tempfile.TemporaryDirectory() as scratch:
        session = session_of(model, settings, options, Path(scratch, "profile"))
        outputs = session.run(None, feeds)
        events = json.loads(Path(session.end_profiling()).read_text(encoding="utf-8"))
    nodes = [event["args"] for event in events if event["name"].endswith("_kernel_time")]
    nodes = [node for node in nodes if not node["op_name"].startswith("Memcpy")]
    on_gpu = Counter(node["op_name"] for node in nodes if node["provider"] == plugin.get_ep_name())
    on_cpu = Counter(node["op_name"] for node in nodes) - on_gpu
    if not on_gpu:
        raise RuntimeError("ONNX Runtime ran every node on the CPU")
    listed = ", ".join(f"{count} {name}" for name, count in on_cpu.most_common())
    return outputs, on_gpu, [f"ran on the CPU: {listed}"] if on_cpu else []


class _Capture:
    """A captured graph with its buffers. Copies of an operator share them, so that they run one after another."""

    def __init__(self, model: bytes | str, x: Array, examples: Sequence[Array], settings: Settings) -> None:
        self._session = session_of(model, settings, _CAPTURED)
        self._binding = self._session.io_binding()
        self._input = self._buffer_like(x)
        self._outputs = [self._buffer_like(example) for example in examples]
        self._fence = self._buffer_like(np.zeros(4, np.float32))
        for argument in self._session.get_inputs():
            self._binding.bind_ortvalue_input(argument.name, self._input)
        for index, argument in enumerate(self._session.get_outputs()):
            self._binding.bind_ortvalue_output(argument.name, self._outputs[index % len(examples)])
        self._input.update_inplace(x)

    def _buffer_like(self, array: Array) -> Any:
        return self._session.create_ortvalue_from_shape_and_type(list(array.shape), array.dtype.type, "webgpu")

    def run(self, x: Array) -> list[Array]:
        self._input.update_inplace(x)
        self._session.run_with_iobinding(self._binding)
        return list(self._binding.copy_outputs_to_cpu())

    def replay(self) -> None:
        """Run without moving data, and wait by reading a few bytes from the same queue."""
        self._session.run_with_iobinding(self._binding)
        ort.copy_tensors([self._fence], [ort.OrtValue.ortvalue_from_numpy(np.zeros(4, np.float32))])


def describe(settings: Settings) -> dict[str, str]:
    return {"onnxruntime": ort.__version__, "onnxruntime-ep-webgpu": _device(settings).ep_metadata["version"]}


def measure_operator(case: Operator, settings: Settings) -> Measurement:
    """The plug-in's profiler has no GPU timestamps, so this measures what further copies of the operator add."""
    x, single, extra_copies = case.input(), operator_graph(case), 20
    examples, on_gpu, notes = _trace(single, {"x0": x}, settings, _UNCHECKED)
    if case.op_type not in on_gpu:
        raise RuntimeError(f"ONNX Runtime ran {case.op_type} on the CPU")
    if on_gpu["Transpose"]:
        notes.append(f"includes {on_gpu['Transpose']} Transpose that it did not cancel")
    one = _Capture(single, x, examples, settings)
    many = _Capture(operator_graph(case, 1 + extra_copies), x, examples, settings)
    added = settings.median_seconds(many.replay) - settings.median_seconds(one.replay)
    return Measurement({"seconds": added / extra_copies}, [one.run(x)], notes)


def first_result(case: Network, settings: Settings) -> Measurement:
    x, path = case.input(), str(case.path(settings.models))
    start = time.perf_counter()
    session = session_of(path, settings, {})
    outputs = session.run(None, {"x": x})
    return Measurement({"second_process_seconds": time.perf_counter() - start}, [outputs])


def measure_network(case: Network, settings: Settings, mode: str) -> Measurement:
    x, path = case.input(), str(case.path(settings.models))
    if mode == "ort-captured":
        examples, on_gpu, notes = _trace(path, {"x": x}, settings, _UNCHECKED)
        capture = _Capture(path, x, examples, settings)
        # Captured on other data, so that a replay that ignored its input would fail the check.
        capture.run(np.zeros_like(x))
        figures = {"seconds": settings.median_seconds(lambda: capture.run(x))}
        outputs = capture.run(x)
    else:
        start = time.perf_counter()
        session = session_of(path, settings, {})
        session.run(None, {"x": x})
        figures = {"first_seconds": time.perf_counter() - start}
        figures["seconds"] = settings.median_seconds(lambda: session.run(None, {"x": x}))
        outputs = session.run(None, {"x": x})
        _, on_gpu, notes = _trace(path, {"x": x}, settings, {})
    return Measurement({**figures, "gpu_nodes": on_gpu.total()}, [outputs], notes)
