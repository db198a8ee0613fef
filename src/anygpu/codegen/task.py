"""A kernel's view of its work: one node, whose fused neighbours show only through `load` and `store`."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from anygpu.codegen import arithmetic, inline
from anygpu.codegen.storage import Storage, Write
from anygpu.graph import Node, ir, is_one
from anygpu.graph.dtypes import FLOAT32, DType, kind_of, packed, widened
from anygpu.graph.expr import Dim, Expr, Shape, as_expr, const, convert

Checks = dict[tuple[Node, Expr | None], int]


@dataclass(eq=False)
class Group:
    """The nodes that one kernel computes.

    `inlined` nodes are computed where they are read. `epilogue` nodes follow `root` element by element, and the
    last one's value goes to `destination`, shifted by `offsets` if that is a concatenation. Unless the group
    `is_heavy`, the root is only read, element by element, and `unfused` may say why no neighbour does that.
    """

    root: Node
    destination: Node
    is_heavy: bool = False
    inlined: set[Node] = field(default_factory=set)
    epilogue: list[Node] = field(default_factory=list)
    offsets: Shape | None = None
    unfused: str = ""

    @property
    def computed(self) -> set[Node]:
        return {*self.inlined, *self.epilogue, *([self.root] if self.is_heavy else [])}


class Task:
    def __init__(self, group: Group, checks: Checks) -> None:
        self.node = group.root
        self.is_costly = any(map(inline.is_costly, group.inlined))
        self._group, self._checks = group, checks
        self._storages: dict[Node, Storage] = {}
        self._loaded: dict[tuple[Node, tuple[Expr, ...]], Expr] = {}

    def load(self, node: Node, index: Sequence[Dim]) -> Expr:
        """An element of any node that the root or the epilogue reads, or of any constant."""
        key = (node, tuple(map(as_expr, index)))
        if key not in self._loaded:
            if node in self._group.inlined or inline.is_literal(node) or node.is_a(ir.Unpack):
                self._loaded[key] = inline.element(node, tuple(index), self.load, self.check)
            else:
                self._loaded[key] = self._storage(node).load(index)
        return self._loaded[key]

    def store(self, index: Sequence[Dim], value: Expr, when: Expr | None = None) -> Write:
        """The write for one element of the root."""
        positions = {self.node: tuple(index)}
        values = {self.node: inline.wrapped(convert(value, kind_of(self.node.dtype)), self.node.dtype)}

        def operand(node: Node, place: Shape) -> Expr:
            return values[node] if node in values else self.load(node, place)

        last = self.node
        for last in self._group.epilogue:
            positions[last] = inline.carried(last, next(positions[x] for x in last.inputs if x in positions))
            values[last] = inline.element(last, positions[last], operand, self.check)
        place = positions[last]
        if self._group.offsets is not None:
            place = tuple(position + offset for position, offset in zip(place, self._group.offsets))
        storage = self._storage(self._group.destination)
        return Write(storage, place, arithmetic.unfenced(values[last]), const(True, "bool") if when is None else when)

    def scratch(self, shape: Sequence[Dim], dtype: DType = FLOAT32) -> Storage:
        """Memory that passes from one launch of this kernel to the next."""
        node = Node(ir.Scratch(), (), tuple(shape), dtype)
        node.sources = self.node.sources
        return self._storage(node)

    def check(self, node: Node, size: Dim | None) -> int:
        """The number under which `node` reports an index that is not below `size`, or else too large a float64."""
        return self._checks.setdefault((node, None if size is None else as_expr(size)), len(self._checks))

    def _storage(self, node: Node) -> Storage:
        if node not in self._storages:
            self._storages[node] = Storage(node, node.shape, node.dtype, stored_dtype(node))
        return self._storages[node]


def stored_dtype(node: Node) -> DType:
    if isinstance(node.primitive, ir.Input) and node.primitive.stored is not None:
        return node.primitive.stored
    return packed(node.dtype) if node.is_constant or node.is_a(ir.Input) else widened(node.dtype)


def in_quads(weights: Node) -> Node:
    """Constant weights, padded once so that each row is whole vectors."""
    if not weights.is_constant or is_one(weights.size):
        return weights
    tensor, more = weights, -int(weights.shape[-1]) % 4
    if tensor.is_a(ir.Unpack):
        # Its codes are padded already.
        return ir.rebuild(tensor, tensor.inputs, (*tensor.shape[:-1], tensor.shape[-1] + more))
    return ir.pad(tensor, [(0, 0)] * (weights.ndim - 1) + [(0, more)])


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()
