"""What float64 needs of the graph: the functions that shaders lack for it, and the check of its range."""

import functools
import math
from collections.abc import Callable, Mapping

from anygpu.compiler.passes.rewrite import replace, updated
from anygpu.graph import Graph, Node, inherit, ir, readers_of
from anygpu.graph.dtypes import FLOAT32, FLOAT64
from anygpu.graph.expr import SCALARS

# Below this, an odd function is its first term.
_TINY = 1e-20

_abs, _exp, _expm1, _log, _log1p, _sign, _sqrt, _arctan2 = (
    functools.partial(ir.elementwise, name)
    for name in ("abs", "exp", "expm1", "log", "log1p", "sign", "sqrt", "arctan2")
)


def check_range(graph: Graph) -> Graph:
    """Reports the float64 results of the model's own nodes that are beyond float32's range, but no step inside one."""
    if FLOAT64 not in graph.dtypes:
        return graph
    nodes, outputs = graph.live, set(graph.outputs.values())
    # A bound or a mask may be the largest float64, and passes through what only selects.
    computed = {x for x in nodes if x.dtype == FLOAT64 and x.primitive.may_overflow}
    if not computed:
        return graph
    readers = readers_of(nodes)

    @functools.cache
    def is_result(node: Node) -> bool:
        passing = [x for x in readers[node] if x.dtype == FLOAT64 and x.is_a(ir.Reshape, ir.Transpose, ir.Slice)]
        return node in outputs or any(x.sources != node.sources for x in readers[node]) or any(map(is_result, passing))

    def substitute(node: Node, replaced: Mapping[Node, Node]) -> Node | None:
        if node not in computed or not is_result(node):
            return None
        inherit([checked := ir.emit(ir.Bounded(), [updated(node, replaced)], node.shape, FLOAT64)], node)
        return checked

    return replace(graph, substitute)


def spelled_out(node: Node) -> Node | None:
    """An elementwise node in terms of the functions that shaders have for its dtype, if it is not one of them."""
    name = ir.Elementwise.of(node).function
    if node.dtype != FLOAT64 or SCALARS[name].doubles or SCALARS[name].reinterprets:
        return None
    return _FORMULAS[name](*node.inputs)


def _in_float32(function: str, x: Node) -> Node:
    return ir.cast(ir.elementwise(function, ir.cast(x, FLOAT32)), FLOAT64)


def _tanh(x: Node) -> Node:
    e = _expm1(-2 * _abs(x))
    return _sign(x) * -e / (2 + e)


def _sigmoid(x: Node) -> Node:
    e = _exp(-_abs(x))
    return ir.where(x < 0, e, 1) / (1 + e)


def _arcsinh(x: Node) -> Node:
    a = _abs(x)
    return _sign(x) * _log1p(a + ir.where(a > 1e9, a - 1, a * a / (1 + _sqrt(1 + a * a))))


def _arccosh(x: Node) -> Node:
    return _log1p((x - 1) + _sqrt(x - 1) * _sqrt(x + 1))


_FORMULAS: dict[str, Callable[[Node], Node]] = {
    "sign": lambda x: ir.where(ir.elementwise("isnan", x), x, ir.cast(x > 0, FLOAT64) - ir.cast(x < 0, FLOAT64)),
    "rsqrt": lambda x: 1 / _sqrt(x),
    "log2": lambda x: _log(x) / math.log(2),
    "log10": lambda x: _log(x) / math.log(10),
    "tan": lambda x: ir.elementwise("sin", x) / ir.elementwise("cos", x),
    "arcsin": lambda x: _arctan2(x, _sqrt((1 - x) * (1 + x))),
    "arccos": lambda x: _arctan2(_sqrt((1 - x) * (1 + x)), x),
    "arctan": lambda x: _arctan2(x, 1),
    "sinh": lambda x: 0.5 * (_expm1(x) - _expm1(-x)),
    "cosh": lambda x: 0.5 * (_exp(x) + _exp(-x)),
    "tanh": _tanh,
    "arcsinh": _arcsinh,
    "arccosh": _arccosh,
    "arctanh": lambda x: 0.5 * (_log1p(x) - _log1p(-x)),
    "sigmoid": _sigmoid,
    "softplus": lambda x: ir.maximum(x, 0) + _log1p(_exp(-_abs(x))),
    "erf": lambda x: ir.where(_abs(x) < _TINY, x * (2 / math.sqrt(math.pi)), _in_float32("erf", x)),
    "gelu": lambda x: x * ir.where(_abs(x) > 10, ir.cast(x > 0, FLOAT64), 0.5 + 0.5 * _in_float32("erf", x * 0.5**0.5)),
}
