"""anygpu, through its public interface."""

import time
from importlib.metadata import PackageNotFoundError, version

import anygpu
from benchmarks.cases import Detector, Network, Operator
from benchmarks.engines import Measurement, Settings
from benchmarks.graphs import operator_graph


def _load(source: bytes | str, settings: Settings, outputs: tuple[str, ...] | None = None) -> anygpu.Model:
    return anygpu.load(source, device=settings.device or ("webgpu" if settings.quick else "gpu"), outputs=outputs)


def has_native_gpu() -> bool:
    return any(device.is_hardware and device.backend != "OpenGL" for device in anygpu.devices())


def describe(settings: Settings) -> dict[str, str]:
    with _load(operator_graph(Operator("probe", "MatMul", (4, 4), (4, 4))), settings) as model:
        device = model.device
    facts = {"card": device.name, "backend": device.backend, "driver": device.driver, "anygpu": anygpu.__version__}
    try:
        return {**facts, "wgpu": version("wgpu")}
    except PackageNotFoundError:
        return facts


def measure_operator(case: Operator, settings: Settings) -> Measurement:
    feeds = {"x0": case.input()}
    with _load(operator_graph(case), settings) as model:
        model.run(feeds)
        seconds = settings.median(lambda: model.gpu_time(feeds, repeats=1 if settings.quick else 20))
        figures = {"seconds": seconds, "dispatches": model.statistics(feeds).dispatches}
        return Measurement(figures, [list(model.run(feeds).values())])


def measure_network(case: Network, settings: Settings, mode: str) -> Measurement:
    return _measure_model(case, settings)


def measure_detector(case: Detector, settings: Settings) -> Measurement:
    return _measure_model(case, settings, case.outputs)


def _measure_model(case: Network | Detector, settings: Settings, outputs: tuple[str, ...] | None = None) -> Measurement:
    x = case.input()
    start = time.perf_counter()
    with _load(str(case.path(settings.models)), settings, outputs) as model:
        feeds = {model.inputs[0].name: x}
        model.run(feeds)
        first_seconds = time.perf_counter() - start
        seconds = settings.median_seconds(lambda: model.run(feeds))
        statistics = model.statistics(feeds)
        figures = {
            "seconds": seconds,
            "first_seconds": first_seconds,
            "dispatches": statistics.dispatches,
            "shaders": statistics.shaders,
            "activation_bytes": statistics.activation_bytes,
        }
        measurement = Measurement(figures, [list(model.run(feeds).values())])
        try:
            figures["gpu_seconds"] = model.gpu_time(feeds, repeats=1 if settings.quick else 10)
        except anygpu.DeviceError as error:
            measurement.notes.append(f"no GPU time: {error}")
        return measurement
