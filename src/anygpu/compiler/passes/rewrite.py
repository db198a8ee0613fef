"""The driver that every pass runs on, and helpers for matching patterns."""

from collections.abc import Callable, Iterable, Mapping

from anygpu.graph import Graph, Node, Primitive, ancestors, attribute, inherit
from anygpu.graph.ir import Elementwise, rebuild, scalar_of

Readers = Callable[[Node], int]
Rule = Callable[[Node, Readers], Node | None]

# How far back a rewrite is searched for the nodes that it replaced.
_SOURCE_SEARCH = 48
# How far back a pattern looks through repeats, so that a long chain is not walked again from each of its nodes.
LOOK_BACK = 16
_roots: dict[Rule, tuple[type[Primitive] | str, ...]] = {}


def replace(graph: Graph, substitute: Callable[[Node, Mapping[Node, Node]], Node | None]) -> Graph:
    """Visit each node once, inputs first. `substitute` sees it and what has become of the nodes before it."""
    replaced = _Replaced()
    for node in graph.live:
        if (result := substitute(node, replaced) or updated(node, replaced)) is not node:
            replaced[node] = result
    return replaced.graph(graph)


def matching(*roots: type[Primitive] | str) -> Callable[[Rule], Rule]:
    """Marks a rule that applies only to nodes of these primitives or elementwise functions, and is shown no others."""

    def mark(rule: Rule) -> Rule:
        _roots[rule] = roots
        return rule

    return mark


def rewrite(graph: Graph, *rules: Rule) -> Graph:
    """Replace each node by what the first rule that applies to it returns.

    A rule is also told how many readers a node has. New nodes inherit the sources of those that they replace.
    """
    replaced, taken_over = _Replaced(), dict[Node, int]()
    chosen: dict[object, list[Rule]] = {}

    def readers(other: Node) -> int:
        own = 0 if other is node or other.is_constant or other in replaced else graph.readers[other]
        return own + taken_over.get(other, 0) or 1

    for node in graph.live:
        current = updated(node, replaced) if replaced else node
        primitive = current.primitive
        if (kind := primitive.function if type(primitive) is Elementwise else type(primitive)) not in chosen:
            chosen[kind] = [rule for rule in rules if _may_apply(rule, primitive)]
        for rule in () if current.is_constant else chosen[kind]:
            if (result := rule(current, readers)) is not None:
                _hand_on_sources(current, result)
                current = result
                break
        if current is not node:
            replaced[node] = current
            taken_over[current] = taken_over.get(current, 0) + graph.readers[node]
    return replaced.graph(graph)


def _may_apply(rule: Rule, primitive: Primitive) -> bool:
    roots = _roots.get(rule, (Primitive,))
    return any(root == primitive.label if isinstance(root, str) else isinstance(primitive, root) for root in roots)


class _Replaced(dict[Node, Node]):
    """Holds only the nodes that have changed."""

    def __missing__(self, node: Node) -> Node:
        return node

    def graph(self, old: Graph) -> Graph:
        return Graph({name: self[node] for name, node in old.outputs.items()}) if self else old


def updated(node: Node, replaced: Mapping[Node, Node]) -> Node:
    if replaced.keys().isdisjoint(node.inputs):
        return node
    result = rebuild(node, [replaced.get(operand, operand) for operand in node.inputs])
    inherit([result], node)
    return result


def _hand_on_sources(old: Node, new: Node) -> None:
    """Give the nodes that a rule has made the sources of those that they replace."""
    reached = ancestors([new], stop=lambda node: node.sources is not None)
    absorbed = _absorbed(old, {node for node in reached if node.sources is not None})
    working = [node for node in absorbed if not node.primitive.is_layout or node is old]
    # A reader's own change of layout is no work of its node's once it has moved on. A Transpose of the file's is.
    moved = [name for node in absorbed if node not in working for name in _only_moving(node)]
    for node in reached:
        if node.primitive.is_layout:
            attribute([node], [*moved, *(old.sources or ())], moved[0] if moved and node is new else old.principal)
        else:
            attribute([node], (name for x in working for name in x.sources or ()), _forerunner(node, working).principal)


def _absorbed(old: Node, kept: set[Node]) -> list[Node]:
    """`old`, and the nodes between it and those that are kept, inputs first."""
    found = [old]
    for node in found:
        if len(found) < _SOURCE_SEARCH and node not in kept:
            found += [operand for operand in node.inputs if not operand.is_constant and operand not in found]
    between: list[Node] = []
    for node in sorted(found, key=lambda node: node.serial):
        # A branch that the rule has dropped may lead anywhere.
        if node is old or (node not in kept and any(x in between or _is_live(x, kept) for x in node.inputs)):
            between.append(node)
    return between


def _is_live(node: Node, kept: set[Node]) -> bool:
    return node in kept and not node.is_constant


def _only_moving(view: Node) -> list[str]:
    """The sources of a change of layout that did not also compute what it reads."""
    computed = view
    while computed.primitive.is_layout:
        computed = computed.inputs[0]
    return [name for name in view.sources or () if name not in (computed.sources or ())]


def _forerunner(node: Node, absorbed: list[Node]) -> Node:
    """The absorbed node that did the most of a new one's work. The last is the one that the rule replaced."""
    alike = (other for other in reversed(absorbed) if other.is_a(type(node.primitive)))
    cores = (other for other in absorbed if type(other.primitive) is node.primitive.core)
    return next(alike, None) or next(cores, absorbed[-1])


def applies(node: Node, *functions: str) -> bool:
    """Whether a node is one of these elementwise functions."""
    return isinstance(node.primitive, Elementwise) and node.primitive.function in functions and not node.is_constant


def either_way(node: Node, function: str) -> Iterable[tuple[Node, Node]]:
    """The operands of a commutative function in both orders, or nothing for another node."""
    if applies(node, function):
        yield node.inputs[0], node.inputs[1]
        yield node.inputs[1], node.inputs[0]


def without_scale(node: Node) -> tuple[Node, float]:
    """Peel off multiplications and divisions by numbers."""
    scale = 1.0
    for _ in range(LOOK_BACK):
        if node.dtype.kind != "f" or not applies(node, "multiply", "divide"):
            break
        first, last = map(scalar_of, node.inputs)
        if last:
            node, scale = node.inputs[0], scale * last if applies(node, "multiply") else scale / last
        elif first and applies(node, "multiply"):
            node, scale = node.inputs[1], scale * first
        else:
            break
    return node, scale
