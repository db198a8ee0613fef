"""Gathering a tensor's peaks in the kernel that stores it.

Each thread keeps its own. They are joined in workgroup memory as the shader ends, and each workgroup raises the two
words of the result atomically. Sizes are compared as bits, in which NaN is the largest. The words must start at zero,
so each such kernel also clears those of the next.
"""

from anygpu.graph.expr import Expr, intern

# What the join takes of a workgroup's memory.
WORKGROUP_BYTES = 32

DECLARATIONS = """\
var<private> own_peaks: vec2u;
var<workgroup> joint_peaks: array<atomic<u32>, 2>;

fn gathered(x: f32, counts: bool) -> f32 {
    let bits = select(0u, bitcast<u32>(x), counts);
    let size = bits & 0x7fffffffu;
    let sides = vec2(bits == size || size > 0x7f800000u, bits > 0x7f800000u);
    own_peaks = max(own_peaks, select(vec2u(), vec2u(size), sides));
    return x;
}"""


def gathered(value: Expr, counts: Expr) -> Expr:
    """The same value, which raises the peaks where it `counts`."""
    return intern("call", "f32", (value, counts), "gathered")


def joining(has_subgroups: bool) -> list[str]:
    """The end of the shader's body."""
    joint = [f"&joint_peaks[{side}]" for side in range(2)]
    if has_subgroups:
        raising = ["own_peaks = subgroupMax(own_peaks);", "if (subgroupElect()) {"]
    else:
        raising = [f"if (own_peaks.x > atomicLoad({joint[0]}) || own_peaks.y > atomicLoad({joint[1]})) {{"]
    return [
        f"if (thread == 0) {{ {' '.join(f'atomicStore({word}, 0u);' for word in joint)} }}",
        "workgroupBarrier();",
        *raising,
        *(f"    atomicMax({word}, own_peaks[{side}]);" for side, word in enumerate(joint)),
        "}",
        "workgroupBarrier();",
        f"if (thread == 0) {{ {' '.join(f'raise_peak({i}, atomicLoad({x}));' for i, x in enumerate(joint))} }}",
        "if (thread == 0 && group == 0) { clear_peaks(); }",
    ]
