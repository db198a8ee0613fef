"""Values on their way into float16, and the check that they fit it.

Each thread keeps the largest size that it has rounded, and reports it as it ends. Check n tells of an overflow. Check
n + 1 tells whether some value was tiny, and whether any was not. Sizes are compared as bits, shifted so that infinity
and NaN, which float16 holds as they are, come below zero.
"""

import struct
from collections.abc import Callable, Sequence

from anygpu.codegen.storage import load_offset
from anygpu.graph.dtypes import FLOAT16, FLOAT16_MAX
from anygpu.graph.expr import Expr, apply, const, intern, same

# A tensor whose largest value is this small would have much of itself in float16's subnormals.
_SMALLEST_PEAK = 2.0**-9
# Threads of a workgroup that report a size which fits. If all did, they would queue for the one word.
_WITNESSES = 32


def watched(value: Expr, check: int, counts: Expr | None = None) -> Expr:
    """The same value. Where it `counts`, which by default is always, it goes into a check of float16's range."""
    return intern("watched", "f32", (value, const(True, "bool") if counts is None else counts), check)


def words(lanes: Sequence[Expr], check: Callable[[], int]) -> list[Expr]:
    """Pairs of values as words of two float16s. A pair that is stored so already is only copied."""
    return [_word(low, high, check) for low, high in zip(lanes[::2], lanes[1::2])]


def _word(low: Expr, high: Expr, check: Callable[[], int]) -> Expr:
    if low is high is const(0, "f32"):
        return const(0, "u32")
    if low.op == high.op == "where" and low.args[0] is high.args[0]:
        return apply("where", low.args[0], *(_word(*arms, check) for arms in zip(low.args[1:], high.args[1:])))
    if low.op == high.op == "load" and low.payload is high.payload and low.payload.stored == FLOAT16:
        offset = load_offset(low)
        if same(offset % 2, 0) and same(load_offset(high), offset + 1):
            return intern("load", "u32", low.args, low.payload)
    return intern("call", "u32", [x if _is_half(x) else watched(x, check()) for x in (low, high)], "pack_halves")


def _is_half(value: Expr) -> bool:
    if value.op == "where":
        return all(map(_is_half, value.args[1:]))
    return value.payload.stored == FLOAT16 if value.op == "load" else value is const(0, "f32")


def _ranked(size: float) -> str:
    return f"{(struct.unpack('I', struct.pack('f', size))[0] << 1) + (1 << 24):#x}u"


def watcher(slot: int) -> str:
    """What a shader declares for its nth check of a range."""
    return f"""\
var<private> watched_peak{slot}: u32;

fn watched{slot}(x: f32, counts: bool) -> f32 {{
    let rank = (bitcast<u32>(x) << 1u) + {_ranked(0)};
    watched_peak{slot} = select(watched_peak{slot}, max(watched_peak{slot}, rank), counts);
    return x;
}}"""


REPORT = f"""\
fn report_range(peak: u32, check: i32, thread: i32) {{
    let fits = peak >= {_ranked(_SMALLEST_PEAK)};
    let word = ${{in_status}}(2 * check + select(2 + i32(fits), 0, peak > {_ranked(FLOAT16_MAX)}));
    if (peak > select({_ranked(0)}, {_ranked(FLOAT16_MAX)}, fits && thread >= {_WITNESSES})) {{
        if (status[word] == 0) {{ status[word] = 1; }}
    }}
}}"""
