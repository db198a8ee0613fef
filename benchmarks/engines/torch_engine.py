"""PyTorch on CUDA, in strict float32."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks import twins
from benchmarks.cases import Array, Network, Operator
from benchmarks.engines import Measurement, Settings, calls_in_a_pass

_REDUCTIONS = {"ReduceSum": torch.sum, "ReduceMean": torch.mean, "ReduceMax": torch.amax}
_CONVOLUTIONS = {
    ("Conv", 3): torch.conv1d,
    ("Conv", 4): torch.conv2d,
    ("ConvTranspose", 3): torch.conv_transpose1d,
    ("ConvTranspose", 4): torch.conv_transpose2d,
}

torch.backends.cuda.matmul.allow_tf32 = False
torch.backends.cudnn.allow_tf32 = False
torch.backends.cudnn.benchmark = True
torch.set_grad_enabled(False)


def device_of(settings: Settings) -> str:
    if torch.cuda.is_available():
        return "cuda"
    if settings.quick:
        return "cpu"
    raise RuntimeError("PyTorch finds no CUDA device")


def describe(settings: Settings) -> dict[str, str]:
    facts = {"torch": str(torch.__version__)}
    if device_of(settings) == "cpu":
        return facts | {"torch device": "CPU"}
    return facts | {"cuDNN": str(torch.backends.cudnn.version()), "torch device": torch.cuda.get_device_name()}


def capture(work: Callable[[], Any], calls: int) -> tuple[Any, Any]:
    """A CUDA graph of `work`, and the result that each replay overwrites."""
    for _ in range(3):
        work()
    # A capture that fails spoils the process, so first have any wait for the host raise harmlessly.
    torch.cuda.set_sync_debug_mode("error")
    try:
        work()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls - 1):
            work()
        result = work()
    return graph, result


def _seconds_for_one(work: Callable[[], Any]) -> float:
    """Roughly. The first call is left out, since cuDNN tries its algorithms in it."""
    work()
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _seconds_and_result(work: Callable[[], Any], settings: Settings) -> tuple[float, Any]:
    if device_of(settings) == "cpu":
        return settings.median_seconds(work), work()
    calls = calls_in_a_pass(_seconds_for_one(work))
    graph, result = capture(work, calls)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def seconds_for_a_call() -> float:
        # This keeps the GPU busy while the next is launched, or the launch would count against a short kernel.
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / calls

    return settings.median(seconds_for_a_call), result


def _variants(case: Operator, device: str) -> list[Callable[[], Any]]:
    """The operator in each layout that PyTorch has for it."""
    x = torch.from_numpy(case.input()).to(device)
    if case.op_type == "TopK":
        return [partial(torch.topk, x, case.k)]
    if case.op_type == "Softmax":
        return [partial(torch.softmax, x, case.axes[0])]
    if case.axes:
        return [partial(_REDUCTIONS[case.op_type], x, case.axes, keepdim=True)]
    weight = torch.from_numpy(case.weight()).to(device)
    if case.op_type == "MatMul":
        # The second is how `nn.Linear` keeps a constant.
        layouts = [weight] if case.weight_is_input else [weight, weight.mT.contiguous().mT]
        return [partial(torch.matmul, x, layout) for layout in layouts]
    x = x.movedim(-1, 1).contiguous()
    options = {"stride": case.stride, "padding": case.padding, "dilation": case.dilation, "groups": case.groups}
    options |= {"output_padding": case.output_padding} if case.output_padding else {}
    convolve = partial(_CONVOLUTIONS[case.op_type, x.ndim], **options)
    if x.ndim == 3:
        return [partial(convolve, x, weight)]
    return [
        partial(convolve, x.contiguous(memory_format=layout), weight.contiguous(memory_format=layout))
        for layout in (torch.contiguous_format, torch.channels_last)
    ]


def measure_operator(case: Operator, settings: Settings) -> Measurement:
    best = math.inf
    outputs: list[list[Array]] = []
    for work in _variants(case, device_of(settings)):
        seconds, result = _seconds_and_result(work, settings)
        best = min(best, seconds)
        tensors = result if case.op_type == "TopK" else [result.movedim(1, -1) if case.is_convolution else result]
        outputs.append([tensor.cpu().numpy() for tensor in tensors])
    return Measurement({"seconds": best}, outputs)


def measure_network(case: Network, settings: Settings, mode: str) -> Measurement:
    device, x = device_of(settings), torch.from_numpy(case.input())
    module = twins.load(case, settings.models).to(device)

    def run_eagerly() -> list[Array]:
        return [module(x.to(device)).cpu().numpy()]

    eager_seconds = settings.median_seconds(run_eagerly)
    measurement = Measurement({"seconds": eager_seconds, "eager_seconds": eager_seconds}, [run_eagerly()])
    if device == "cpu":
        return measurement
    graph_input = torch.zeros_like(x, device=device)
    try:
        graph, graph_output = capture(lambda: module(graph_input), 1)
    except RuntimeError as error:
        measurement.notes.append(f"no CUDA graph: {error}")
        return measurement

    def run_graph() -> list[Array]:
        graph_input.copy_(x)
        graph.replay()
        return [graph_output.cpu().numpy()]

    graph_seconds = settings.median_seconds(run_graph)
    measurement.figures.update(graph_seconds=graph_seconds, seconds=min(eager_seconds, graph_seconds))
    measurement.outputs.append(run_graph())
    return measurement
