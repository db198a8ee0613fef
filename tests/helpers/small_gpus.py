"""Targets like GPUs that the tests do not have, and what a plan must keep to on them."""

import dataclasses
import re
from typing import NamedTuple

from anygpu.codegen.target import GPU_CLASSES, GpuClass, MatrixShape, Target
from anygpu.plan import Feature, resolve
from anygpu.plan.pacing import SUBMISSION_MICROSECONDS, Speed, microseconds, slice_length


class SmallGpu(NamedTuple):
    limits: Target
    gpu: GpuClass

    @property
    def target(self):
        return self.limits.suited_to(self.gpu)

    def target_on(self, device):
        """A plan counts on the sizes of subgroups and matrices. Where the adapter has others, it gets those."""
        target, (least, greatest) = self.target, device.subgroup_sizes
        if not target.subgroup_sizes[0] <= least <= greatest <= target.subgroup_sizes[1]:
            target = dataclasses.replace(target, subgroup_sizes=device.subgroup_sizes)
        return dataclasses.replace(target, matrix_shapes=device.matrix_shapes if target.matrix_shapes else ())


_USUAL = frozenset({Feature.F16, Feature.SUBGROUPS})
_ROOMY = {"binding_bytes": 1 << 30, "workgroup_bytes": 32 << 10, "workgroup_threads": 1024}
SMALL_GPUS = {
    "Intel": SmallGpu(
        Target(storage_buffers=16, **_ROOMY, features=_USUAL, subgroup_sizes=(8, 32), has_packed_dots=True),
        GpuClass(Speed(3, 0.4e12, 20e9), registers=128),
    ),
    "Apple": SmallGpu(
        Target(
            storage_buffers=10,
            **_ROOMY,
            features=_USUAL | {Feature.MATRICES},
            subgroup_sizes=(32, 32),
            matrix_shapes=(MatrixShape("f16", 8, 8, 8, threads=32),),
        ),
        GpuClass(Speed(8, 2.6e12, 60e9), registers=128),
    ),
    "phone": SmallGpu(Target(features=_USUAL, subgroup_sizes=(16, 16), has_packed_dots=True), GPU_CLASSES["phone"]),
}


def excesses(plan, symbols, target):
    """What a plan asks for beyond the target, read from its shaders' text."""
    found = [x.name for x in plan.buffers if resolve(x.bytes, symbols) > target.binding_bytes]
    for text in plan.shaders:
        shared = sum(-(-_bytes(kind) // 16) * 16 for kind in re.findall(r"var<workgroup> \w+: (.*?);", text))
        asked = {
            "storage_buffers": text.count("var<storage"),
            "workgroup_threads": int(re.search(r"@workgroup_size\((\d+)\)", text)[1]),
            "workgroup_bytes": shared,
        }
        found += [f"{text.splitlines()[0]}: {limit}" for limit, x in asked.items() if x > getattr(target, limit)]
    return found + [step.kernel for step in plan.dispatches() if not target.features.issuperset(step.features)]


def _bytes(kind):
    if array := re.fullmatch(r"array<(.*), (\d+)>", kind):
        return _bytes(array[1]) * int(array[2])
    lanes = {"vec2": 2, "vec3": 4, "vec4": 4}.get(kind[:4], 1)
    assert re.fullmatch(r"(vec\d|atomic)?<?(f16|[fiu](32)?)>?", kind), kind
    return lanes * (2 if "f16" in kind else 4)


def longest_submission(plan, symbols, speed):
    """In seconds, at most. A submission is within the budget, or else one slice."""
    longest = total = 0
    for step in plan.dispatches():
        time, workgroups = resolve(microseconds(step, speed), symbols), resolve(step.workgroups, symbols)
        longest = max(longest, time * slice_length(workgroups, time, speed.units) / max(workgroups, 1))
        total += time
    return max(longest, min(total, SUBMISSION_MICROSECONDS)) / 1e6
