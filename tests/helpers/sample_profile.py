"""Invented profiles, for testing the outputs without a device."""

import random

_CEILINGS = {"flops_per_s": 8e12, "bytes_per_s": 4e11}
_KINDS = [
    ("Conv", "implicit GEMM", 40.0),
    ("Conv", "depthwise", 2.0),
    ("MaxPool", "window", 0.5),
    ("Transpose", "pointwise", 0.0),
]


def _stage(spans, unattributed_ms=0.02):
    timeline, clock = [], 0.0
    for phase, ms in spans.items():
        if ms:
            timeline.append({"phase": phase, "start_ms": clock, "ms": ms})
        clock += ms
    phases = {**spans, "unattributed": unattributed_ms}
    return {"wall_ms": clock + unattributed_ms, "phases": phases, "timeline": timeline}


def _kernel(index, ms, gpu_ms):
    operator, algorithm, intensity = _KINDS[index % len(_KINDS)]
    size = 200_000 * (1 + index % 7)
    flops = int(size * intensity * (1 + index % 3))
    rates = {"flops_per_s": flops / ms * 1000, "bytes_per_s": size / ms * 1000}
    return {
        "name": f"{operator} | {algorithm}",
        "operator": operator,
        "algorithm": algorithm,
        "variant": "64x64 tiles" if intensity > 10 else "",
        "nodes": [f"layer{index}/{operator}", f"layer{index}/Relu"],
        "gpu_ms": ms,
        "percent": 100 * ms / gpu_ms,
        "calls": 1,
        "inputs": [[1, 52, 52, 16 + index], []],
        "outputs": [[1, 26, 26, 16 + index]],
        "flops": flops,
        "bytes": size,
        **rates,
        "ceiling_share": max(rates[rate] / _CEILINGS[rate] for rate in rates),
        "unfused": None if flops else "its result has two readers",
        "shader": index % len(_KINDS),
    }


def _totals(kernels):
    totals = {}
    for kernel in kernels:
        total = totals.setdefault(kernel["name"], {"name": kernel["name"], "dispatches": 0, "gpu_ms": 0, "percent": 0})
        total["dispatches"] += 1
        total["gpu_ms"] += kernel["gpu_ms"]
        total["percent"] += kernel["percent"]
    return sorted(totals.values(), key=lambda total: -total["gpu_ms"])


def gpu_profile(kernel_count=12):
    """Every fourth kernel does no arithmetic. The GPU's timeline ends after the run, as a reconstructed one may."""
    generator = random.Random(0)
    times = [generator.uniform(0.01, 0.2) for _ in range(kernel_count)]
    gpu_ms = sum(times)
    kernels = [_kernel(index, ms, gpu_ms) for index, ms in enumerate(times)]
    steady = _stage(
        {
            "checking inputs": 0.03,
            "tracing": 0.0,
            "upload": 0.2,
            "submitting": 0.07,
            'read-back for "nms"': 0.1 * gpu_ms,
            "waiting for the GPU": 0.8 * gpu_ms,
            "download": 0.05,
        }
    )
    return {
        "format": "anygpu-profile",
        "version": 1,
        "anygpu": "0.1.0",
        "title": "detector.onnx",
        "device": {"name": "Example GPU", "backend": "Vulkan", "driver": "1.0", "is_hardware": True},
        "inputs": [{"name": "image", "dtype": "float32", "shape": [1, 3, 416, 416]}],
        "notes": ["The inputs were random."],
        **steady,
        "runs": 20,
        "fastest_ms": 0.9 * steady["wall_ms"],
        "slowest_ms": 1.3 * steady["wall_ms"],
        "gpu_timeline": [{"kernel": i, "start_ms": 0.3 + sum(times[:i]), "ms": ms} for i, ms in enumerate(times)],
        "load": _stage({"reading the model": 41.0, "opening the device": 120.0}),
        "first_run": _stage({"tracing": 300.0, "compiling": 520.0, "compiling shaders": 1400.0, "download": 1.0}),
        "syncs": 1,
        "read_backs": [{"node": "nms", "count": 1, "ms": 0.1 * gpu_ms}],
        "gpu_ms": gpu_ms,
        "dispatches": kernel_count,
        "gpu_timing": {
            "method": "timestamp queries",
            "one_pass_ms": gpu_ms / 1.1,
            "separate_ms": gpu_ms,
            "summary": "Each kernel was timed in a pass of its own, which added 10%.",
        },
        "ceilings": dict(_CEILINGS),
        "kernels": kernels,
        "totals": _totals(kernels),
        "shaders": [f"// {algorithm}\nvar<private> tile: array<f32, 4>;\nfn main() {{}}" for _, algorithm, _ in _KINDS],
        "memory": {"weight_bytes": 3_800_000, "activation_bytes": 9_000_000, "input_bytes": 2048, "staging_bytes": 0},
        "findings": [{"kind": "read-back", "text": 'The node "nms" makes the host wait for the GPU in each run.'}],
    }


def numpy_profile():
    """No kernels, and no record of the load or the first run."""
    return {
        **gpu_profile(),
        **_stage({"checking inputs": 0.03, "computing on NumPy": 1.2}),
        **dict.fromkeys(["load", "first_run", "gpu_timing", "ceilings"]),
        **dict.fromkeys(["syncs", "gpu_ms", "dispatches"], 0),
        **{key: [] for key in ["gpu_timeline", "read_backs", "kernels", "totals", "shaders", "findings"]},
        "device": {"name": "NumPy", "backend": "numpy", "driver": "", "is_hardware": False},
        "memory": dict.fromkeys(["weight_bytes", "activation_bytes", "input_bytes", "staging_bytes"], 0),
    }
