"""Replays a plan: one submission and one wait a run."""

import math
import statistics
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from anygpu.dtypes import Array
from anygpu.errors import DeviceError, InputError, UnsupportedError
from anygpu.plan import Dispatch, Plan, Port, grid, resolve
from anygpu.runtime import native
from anygpu.runtime.gpu import Gpu, Layout
from anygpu.runtime.native import Call, Commands, Copy, Staging

_UNIFORM_ALIGNMENT = 256


@dataclass(frozen=True)
class _Span:
    """Where a port's data lies in a staging buffer."""

    port: Port
    shape: tuple[int, ...]
    start: int
    end: int

    def view(self, staged: Array) -> Array:
        return staged[self.start : self.end].view(self.port.stored).reshape(self.shape)


class Player:
    """`weights` holds the model's uploaded weights by key, and `weight_data` supplies those that it lacks."""

    def __init__(
        self, gpu: Gpu, plan: Plan, weights: MutableMapping[str, Any], weight_data: Mapping[str, Callable[[], Array]]
    ) -> None:
        self._gpu, self._plan = gpu, plan
        self._buffers: list[Any] = [None] * len(plan.buffers)
        self._symbols: Mapping[str, int] | None = None
        self._bindings: list[Any] = []
        self._upload: Staging | None = None
        self._download: Staging | None = None
        self._next: Commands | None = None
        # Each list of symbols that a step takes has a slice of one uniform buffer.
        self._uniforms = {names: i for i, names in enumerate(dict.fromkeys(s.symbols for s in plan.steps if s.symbols))}
        status = [i for i, buffer in enumerate(plan.buffers) if buffer.role == "status"]
        self._status = Port("status", "int32", "int32", (len(plan.checks), 2), status[0]) if status else None
        with gpu.session():
            self._uniform = gpu.allocate(_UNIFORM_ALIGNMENT * max(len(self._uniforms), 1), "UNIFORM")
            for number, buffer in enumerate(plan.buffers):
                if buffer.role == "weight":
                    if (found := weights.get(buffer.name)) is None:
                        size = self._checked(resolve(buffer.bytes, {}), "a weight")
                        found = weights[buffer.name] = gpu.upload(weight_data[buffer.name](), size)
                    self._buffers[number] = found
            self._pipelines = gpu.pipelines([(plan.shaders[step.shader], _layout(step)) for step in plan.steps])

    def run(self, feeds: Mapping[str, Array], symbols: Mapping[str, int]) -> dict[str, Array]:
        with self._gpu.session():
            try:
                results = self._run(feeds, symbols)
            except BaseException:
                # An interrupted run may leave the staging buffers half mapped, so the next one starts afresh.
                self._symbols = self._upload = self._download = self._next = None
                raise
        status = results.pop() if self._status else ()
        for check, (failed, index) in zip(self._plan.checks, status):
            if failed:
                size = resolve(check.size, symbols)
                raise InputError(f"{check.source} got index {index}, but its axis has {size} entries.")
        return {port.name: result for port, result in zip(self._plan.outputs, results)}

    def gpu_time(self, repeats: int, steps: slice = slice(None)) -> float:
        """Median seconds that the GPU takes for the steps, on the inputs of the last run."""
        gpu, device = self._gpu, self._gpu.device
        if "timestamp-query" not in gpu.description.features:
            raise DeviceError(f"{gpu.description} has no timestamp queries.")
        times = []
        with gpu.session():
            queries, ticks = device.create_query_set(type="timestamp", count=2), gpu.allocate(16, "QUERY_RESOLVE")
            stamps = {"query_set": queries, "beginning_of_pass_write_index": 0, "end_of_pass_write_index": 1}
            for _ in range(5):
                encoder = device.create_command_encoder()
                compute = encoder.begin_compute_pass(timestamp_writes=stamps)
                native.record(compute, self._calls[steps] * repeats)
                compute.end()
                encoder.resolve_query_set(queries, 0, 2, ticks, 0)
                device.queue.submit([encoder.finish()])
                start, end = np.frombuffer(device.queue.read_buffer(ticks), np.uint64).tolist()
                times.append((end - start) * native.timestamp_period(device) * 1e-9 / repeats)
        return float(statistics.median(times))

    def _run(self, feeds: Mapping[str, Array], symbols: Mapping[str, int]) -> list[Array]:
        repeated = symbols == self._symbols
        if not repeated:
            self._resize(symbols)
        upload, download = self._upload, self._download
        assert upload is not None and download is not None
        staged = upload.wait()
        for span in self._inputs:
            np.copyto(span.view(staged), 0 if span.port is self._status else feeds[span.port.name], "unsafe")
        upload.release()
        (self._next or self._record()).submit()
        upload.request()
        download.request()
        # Recording takes about as long as a small model's kernels, so the next run's is done meanwhile.
        self._next = self._record() if repeated or not symbols else None
        staged = download.wait()
        results = [span.view(staged).astype(span.port.dtype) for span in self._outputs]
        download.release()
        return results

    def _record(self) -> Commands:
        return Commands(self._gpu.device, self._copies_in, self._calls, self._copies_out)

    def _resize(self, symbols: Mapping[str, int]) -> None:
        gpu, plan = self._gpu, self._plan
        self._next = None
        for number, buffer in enumerate(plan.buffers):
            needed, present = resolve(buffer.bytes, symbols), self._buffers[number]
            if present is None or present.size < needed:
                self._bindings = []
                size = _grown(self._checked(needed, buffer.name), present, gpu.target.binding_bytes)
                self._buffers[number] = gpu.allocate(size)
        self._bindings = self._bindings or [self._bind(step) for step in plan.steps]
        if self._uniforms:
            values = np.zeros((len(self._uniforms), _UNIFORM_ALIGNMENT // 4), np.int32)
            for names, row in self._uniforms.items():
                values[row, : len(names)] = [symbols[name] for name in names]
            gpu.device.queue.write_buffer(self._uniform, 0, values)
        grids = [grid(resolve(step.workgroups, symbols)) for step in plan.steps]
        self._calls = list(map(Call, self._pipelines, self._bindings, grids))

        status = [self._status] if self._status else []
        self._inputs = _spans([*(port for port in plan.inputs if port.buffer is not None), *status], symbols)
        self._outputs = _spans([*plan.outputs, *status], symbols)
        upload, download = self._staging(self._upload, self._inputs, True), self._staging(self._download, self._outputs)
        self._copies_in = [Copy(upload.buffer, at, buffer, 0, size) for buffer, at, size in self._moves(self._inputs)]
        self._copies_out = [
            Copy(buffer, 0, download.buffer, at, size) for buffer, at, size in self._moves(self._outputs)
        ]
        self._symbols, self._upload, self._download = symbols, upload, download

    def _moves(self, spans: list[_Span]) -> list[tuple[Any, int, int]]:
        filled = [(span.port.buffer, span.start, span.end - span.start) for span in spans]
        return [
            (self._buffers[buffer], start, size + -size % 4) for buffer, start, size in filled if buffer is not None
        ]

    def _staging(self, present: Staging | None, spans: list[_Span], upload: bool = False) -> Staging:
        needed = (spans[-1].end if spans else 0) // 16 * 16 + 16
        if present is not None and present.size >= needed:
            return present
        limit = self._gpu.description.limits["max-buffer-size"] // 16 * 16
        if needed > limit:
            what = "inputs" if upload else "outputs"
            raise UnsupportedError(
                f"the {what} take {needed:,} bytes, but this device moves {limit:,} at most at once."
            )
        staging = Staging(self._gpu.device, _grown(needed, present, limit), upload)
        if upload:
            staging.request()
        return staging

    def _bind(self, step: Dispatch) -> Any:
        resources = [{"buffer": self._buffers[number]} for number in step.reads + step.writes]
        if step.symbols:
            offset = self._uniforms[step.symbols] * _UNIFORM_ALIGNMENT
            resources.append({"buffer": self._uniform, "offset": offset, "size": _UNIFORM_ALIGNMENT})
        return self._gpu.bind(_layout(step), resources)

    def _checked(self, size: int, name: str) -> int:
        if size > (limit := self._gpu.target.binding_bytes):
            raise UnsupportedError(f"{name} takes {size:,} bytes, but {self._gpu.description} binds {limit:,} at most.")
        return size


def _layout(step: Dispatch) -> Layout:
    return Layout(len(step.reads), len(step.writes), bool(step.symbols))


def _grown(needed: int, present: Any, limit: int) -> int:
    """Growing by half at least keeps a slowly rising size from allocating on every run."""
    return needed if present is None else max(needed, min(present.size * 3 // 2, limit) // 16 * 16)


def _spans(ports: list[Port], symbols: Mapping[str, int]) -> list[_Span]:
    spans, start = [], 0
    for port in ports:
        shape = tuple(resolve(size, symbols) for size in port.shape)
        end = start + math.prod(shape) * np.dtype(port.stored).itemsize
        spans.append(_Span(port, shape, start, end))
        start = end + -end % 16
    return spans
