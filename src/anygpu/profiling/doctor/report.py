"""What the doctor found. It is meant to be posted, so it holds no path, no name of a machine or user, and no UUID."""

import dataclasses
import platform
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any, NamedTuple

from anygpu.codegen.target import Target
from anygpu.profiling.ceilings import Ceilings
from anygpu.runtime import Device
from anygpu.runtime.calibration import Calibration
from anygpu.support.display import bytes_text, counted, flops_text, table, time_text
from anygpu.version import __version__

FORMAT, VERSION = "anygpu-doctor", 1

_PACKAGES = {"dawn": "wgpudawn", "wgpu": "wgpu"}
_LIMITS = {
    "max-storage-buffers-per-shader-stage": "buffers",
    "max-storage-buffer-binding-size": "bytes a binding",
    "max-compute-workgroup-storage-size": "bytes a workgroup",
    "max-compute-invocations-per-workgroup": "threads",
}
_FEATURES = ("shader-f16", "subgroups", "timestamp-query")


class Failure(NamedTuple):
    kernels: list[str]
    problem: str


@dataclass
class Outcome:
    """`error` is the largest that a float had, beside the size that its check measures by."""

    group: str
    name: str
    kernels: list[str] = field(default_factory=list)
    error: float = 0.0
    failures: list[Failure] = field(default_factory=list)


@dataclass(frozen=True)
class Diagnosis:
    """`untried` counts the forms of kernels for which there was no time."""

    device: Device
    outcomes: list[Outcome]
    ceilings: Ceilings | None
    calibration: Calibration | None
    untried: int
    seconds: float

    @property
    def ok(self) -> bool:
        return not any(outcome.failures for outcome in self.outcomes)

    def to_dict(self) -> dict[str, Any]:
        device, package = self.device, _PACKAGES[self.device.library]
        checks = [
            vars(x) | {"ok": not x.failures, "failures": [y._asdict() for y in x.failures]} for x in self.outcomes
        ]
        return {
            "format": FORMAT,
            "version": VERSION,
            "ok": self.ok,
            "system": f"{platform.system()} {platform.release()} {platform.machine()}",
            "versions": {"anygpu": __version__, "Python": platform.python_version(), package: version(package)},
            "device": {
                **{name: getattr(device, name) for name in ("name", "vendor", "driver", "backend", "is_hardware")},
                "features": sorted(device.features),
                "subgroup_sizes": device.subgroup_sizes,
                "matrix_shapes": [shape._asdict() for shape in device.matrix_shapes],
                "limits": dict(device.limits),
            },
            "ceilings": self.ceilings and dataclasses.asdict(self.ceilings),
            "calibration": self.calibration and _calibration(self.calibration),
            "checks": checks,
            "untried": self.untried,
            "seconds": self.seconds,
        }

    def __str__(self) -> str:
        rows = [
            [x.name, "FAILED" if x.failures else "ok", str(len(x.kernels) or "-"), f"{x.error:.1e}" if x.error else "-"]
            for x in self.outcomes
        ]
        lines = [*self._facts(), "", *table(["Check", "Result", "Kernels", "Error"], rows, ["Kernels", "Error"]), ""]
        for outcome in self.outcomes:
            for kernels, problem in outcome.failures:
                with_kernels = f", with {' and '.join(f'[{name}]' for name in kernels)}" if kernels else ""
                lines.append(f"FAILED {outcome.name}{with_kernels}: {problem.removesuffix('.')}.")
        if self.untried:
            lines.append(f"There was no time for {counted(self.untried, 'other form')} of these kernels.")
        checks, failed = counted(len(self.outcomes), "check"), sum(bool(x.failures) for x in self.outcomes)
        verdict = f"{failed} of {checks} failed" if failed else f"All {checks} passed"
        advice = " Results on this device may be wrong. Please put this report in a bug report." * bool(failed)
        return "\n".join([*lines, f"{verdict}, in {self.seconds:.0f} s.{advice}"])

    def _facts(self) -> list[str]:
        record, device = self.to_dict(), self.device
        features = [name for name in _FEATURES if name in device.features]
        features += ["subgroups of {} to {}".format(*device.subgroup_sizes)] * ("subgroups" in features)
        features += [f"{x.operands} matrices {x.rows}x{x.columns}x{x.depth}" for x in device.matrix_shapes]
        facts = {
            "Device": f"{device}, {'hardware' if device.is_hardware else 'software'}",
            "Driver": f"{device.vendor} {device.driver}".strip() or "unknown",
            "System": record["system"],
            "Versions": ", ".join(f"{name} {number}" for name, number in record["versions"].items()),
            "Features": ", ".join(name for name in features if name != "subgroups") or "none",
            "Limits": ", ".join(f"{device.limits[limit]:,} {what}" for limit, what in _LIMITS.items()),
        }
        if best := self.ceilings:
            rates = _rates(best.flops_per_s, best.bytes_per_s)
            facts["Ceilings"] = f"{rates} in anygpu's kernels, {time_text(best.dispatch_ms)} a dispatch"
        if found := record["calibration"]:
            rates = _rates(found["flops_per_s"], found["bytes_per_s"])
            facts["Calibration"] = f"{counted(found['units'], 'unit')}, {rates}, {found['origin']}"
            facts["Kernels for"] = "{units} units, a balance of {balance:g}, {registers} registers".format_map(
                found["kernels_for"]
            )
        return [f"{name:<13}{text}" for name, text in facts.items()]


def _rates(flops_per_s: float, bytes_per_s: float) -> str:
    return f"{flops_text(flops_per_s)} and {bytes_text(bytes_per_s)}/s"


def _calibration(found: Calibration) -> dict[str, Any]:
    target = Target().suited_to(found.gpu)
    chosen = {"units": target.units, "balance": target.balance, "registers": target.registers}
    return {**found.gpu.speed._asdict(), "origin": found.origin, "kernels_for": chosen}
