"""The kinds of adapter that an export has variants for. A page takes the first that its adapter allows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from anygpu.codegen.target import MatrixShape, Target
from anygpu.compiler import Compiled
from anygpu.graph.dtypes import FLOAT16
from anygpu.graph.precision import Precision
from anygpu.plan import Feature
from anygpu.plan.encoding import Json

# Each of a Target's limits under WebGPU's name.
_LIMITS = {
    "storage_buffers": "maxStorageBuffersPerShaderStage",
    "workgroup_bytes": "maxComputeWorkgroupStorageSize",
    "workgroup_threads": "maxComputeInvocationsPerWorkgroup",
}


@dataclass(frozen=True)
class Tier:
    """What an adapter has beyond core WebGPU."""

    features: frozenset[Feature] = frozenset()
    matrix: MatrixShape | None = None
    subgroup_sizes: tuple[int, int] = Target.subgroup_sizes
    limits: tuple[tuple[str, int], ...] = ()

    def applied_to(self, plain: Target) -> Target:
        own: Json = {"features": self.features, "subgroup_sizes": self.subgroup_sizes, **dict(self.limits)}
        return replace(plain, **own, matrix_shapes=(self.matrix,) if self.matrix else (), compiles_slowly=True)

    def needs(self) -> Json:
        """As a page checks them."""
        needs: Json = {"features": sorted(self.features)}
        if self.matrix:
            needs["units"] = f"f16,f32,{self.matrix.rows},{self.matrix.columns},{self.matrix.depth}"
            needs["subgroups"] = self.subgroup_sizes
        return needs | ({"limits": [(_LIMITS[name], least) for name, least in self.limits]} if self.limits else {})


PLAIN = Tier()
_MANY_BUFFERS = (("storage_buffers", 16),)
_ROOMY = (*_MANY_BUFFERS, ("workgroup_bytes", 48 << 10), ("workgroup_threads", 1024))
TIERS = (
    # NVIDIA's cards.
    Tier(frozenset(Feature), MatrixShape("f16", 16, 16, 16, 32), (32, 32), _ROOMY),
    Tier(frozenset(Feature), MatrixShape("f16", 8, 8, 8, 32), (4, 32)),
    Tier(frozenset({Feature.F16, Feature.SUBGROUPS})),
    Tier(frozenset({Feature.F16})),
    Tier(frozenset({Feature.SUBGROUPS})),
)
# With more buffers, one kernel of a step rotates, appends and attends.
DECODER_TIERS = tuple(
    own
    for tier in TIERS
    for own in (replace(tier, limits=_MANY_BUFFERS), tier)
    if own is tier or (Feature.SUBGROUPS in tier.features and not tier.matrix)
)


def compile_tiers(
    compile: Callable[..., list[Compiled]], precision: Precision, tiers: Sequence[Tier] = TIERS
) -> dict[Tier, list[Compiled]]:
    """The plans of each tier that makes a difference, best first. `compile` takes a `tier`. The plain one is last."""
    plain, found = compile(tier=PLAIN), {}
    has_halves = any(group.root.dtype == FLOAT16 for compiled in plain for group in compiled.groups)
    for tier in tiers:
        if Feature.F16 in tier.features and precision.activations != FLOAT16 and not has_halves:
            continue
        plans = compile(tier=tier)
        used = {feature for compiled in plans for step in compiled.plan.dispatches() for feature in step.features}
        # A plan that leaves a feature unused is a later tier's.
        if used >= tier.features:
            found[tier] = plans
    return found | {PLAIN: plain}


def is_as_general(plans: Sequence[Compiled], plain: Sequence[Compiled]) -> bool:
    """Whether a tier's kernels have assumed no more of the inputs' sizes than the plain ones."""
    first, other = plans[0].plan, plain[0].plan
    return [x.shape for x in first.inputs] == [x.shape for x in other.inputs] and {*first.guards} <= {*other.guards}
