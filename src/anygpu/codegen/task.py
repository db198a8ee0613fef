"""A kernel's view of its work: one node, whose fused neighbours show only through `load` and `store`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from anygpu.codegen import arithmetic, halves, inline, peaks
from anygpu.codegen.arguments import NO_ARGUMENTS, Argument, Arguments, substituted
from anygpu.codegen.storage import Gathering, Storage, Write
from anygpu.graph import Node, ir, is_one
from anygpu.graph.dtypes import FLOAT16, FLOAT32, Array, DType, kind_of, packed, widened
from anygpu.graph.expr import Dim, Expr, Shape, apply, as_expr, const, convert, same, typical

_MOST_WIDENED = 1 << 16
# What all caches are called together, among the names that are exempt from float16.
CACHES = "the caches"


class Watch(NamedTuple):
    """Values that `products` take in float16: a slice of a stored `tensor`, or else all that a kernel rounds."""

    part: Node | None
    products: tuple[Node, ...]
    tensor: Node | None = None


class Watched(NamedTuple):
    """One of the two checks of a watch, in the kernel of `root`. `place` tells a kernel's operands apart."""

    root: Node
    place: int | None
    watch: Watch
    is_lower: bool


Checks = dict[tuple[Node, Expr | None] | Watched, int]


class Branch(NamedTuple):
    """`steps` follow a kernel's root element by element, up to a `result` that goes to `destination`."""

    result: Node
    steps: Sequence[Node]
    destination: Node
    offsets: Shape | None


class _Element(NamedTuple):
    """`exists` is false for one that a slice has left out."""

    place: Shape
    value: Expr
    exists: Expr


@dataclass(eq=False)
class Group:
    """The nodes that one kernel computes.

    `inlined` nodes are computed where they are read. `epilogue` nodes follow `root` element by element, and the
    last one's value goes to `destination`, shifted by `offsets` if that is a concatenation. Unless the group
    `is_heavy`, the root is only read, element by element, and `unfused` may say why no neighbour does that.

    If it `may_round`, the root's factors may be rounded to float16. The `halved` tensors are stored that way.
    `depthwise` is the one heavy node that may be among the inlined ones. `branches` lead to more destinations.
    """

    root: Node
    destination: Node
    is_heavy: bool = False
    inlined: set[Node] = field(default_factory=set)
    epilogue: list[Node] = field(default_factory=list)
    offsets: Shape | None = None
    unfused: str = ""
    may_round: bool = False
    halved: Mapping[Node, Sequence[Watch]] = field(default_factory=dict)
    gathering: Gathering | None = None
    depthwise: Node | None = None
    branches: list[Branch] = field(default_factory=list)

    @property
    def followers(self) -> list[Node]:
        return [*self.epilogue, *(node for branch in self.branches for node in branch.steps)]

    @property
    def computed(self) -> set[Node]:
        return {*self.inlined, *self.followers, *([self.root] if self.is_heavy else [])}

    @property
    def stores(self) -> list[Branch]:
        """The epilogue, and then the branches."""
        return [Branch([self.root, *self.epilogue][-1], self.epilogue, self.destination, self.offsets), *self.branches]

    @property
    def destinations(self) -> list[Node]:
        return [self.destination, *(branch.destination for branch in self.branches)]

    @property
    def watches(self) -> list[Watch]:
        return [watch for node in self.destinations for watch in self.halved.get(node, ())]


class Task:
    def __init__(self, group: Group, checks: Checks, arguments: Arguments = NO_ARGUMENTS) -> None:
        self.node, self.gathering = group.root, group.gathering
        self.is_costly = any(map(inline.is_costly, group.inlined))
        # Whether the shaders hold for this group alone, because they name its checks or follow its weights' values.
        self.is_particular = group.gathering is not None
        self.watches = group.watches
        self.range_checks: dict[tuple[int | None, Watch], int] = {}
        # The checks whose numbers are arguments.
        self.index_checks: dict[tuple[Node, Expr | None], Argument] = {}
        self._group, self._checks, self._arguments = group, checks, arguments
        self._storages: dict[Node, Storage] = {}
        self._loaded: dict[tuple[Node, tuple[Expr, ...]], Expr] = {}

    def load(self, node: Node, index: Sequence[Dim]) -> Expr:
        """An element of any node that the root or the epilogue reads, or of any constant."""
        key = (node, tuple(map(as_expr, index)))
        if key not in self._loaded:
            if node in self._group.inlined or inline.is_literal(node) or node.is_a(ir.Unpack):
                self._loaded[key] = self._element(node, tuple(index), self.load)
            else:
                self._loaded[key] = self._storage(node).load(index)
        return self._loaded[key]

    def store(self, index: Sequence[Dim], value: Expr, when: Expr | None = None) -> Write:
        """The write for one element of the root."""
        always = const(True, "bool")
        value = inline.wrapped(convert(value, kind_of(self.node.dtype)), self.node.dtype)
        found = {self.node: _Element(tuple(index), value, always)}
        for node in self._group.followers:
            found[node] = self._followed(node, found)
        main, *branches = self._group.stores
        main = main._replace(offsets=main.offsets and substituted(main.offsets, self._arguments.offsets))
        first, *others = (self._write(x, found[x.result], always if when is None else when) for x in (main, *branches))
        return replace(first, branches=tuple(others)) if others else first

    def _followed(self, node: Node, found: Mapping[Node, _Element]) -> _Element:
        place, value, exists = next(found[x] for x in node.inputs if x in found)
        if isinstance(node.primitive, ir.Slice):
            starts = substituted(node.primitive.starts, self._arguments.starts.get(node, {}))
            place = tuple(position - start for position, start in zip(place, starts))
            exists = apply("and", exists, inline.inside(place, node.shape))
            return _Element(inline.clamped(place, node.shape), value, exists)
        place = inline.carried(node, place)
        value = self._element(node, place, lambda x, at: found[x].value if x in found else self.load(x, at))
        return _Element(place, value, exists)

    def _write(self, branch: Branch, element: _Element, when: Expr) -> Write:
        place, value, when = element.place, arithmetic.unfenced(element.value), apply("and", when, element.exists)
        if branch.offsets is not None:
            place = tuple(position + offset for position, offset in zip(place, branch.offsets))
        for watch in self._group.halved.get(branch.destination, ()):
            counts = apply("and", element.exists, _lies_in(watch.part, place))
            value = halves.watched(value, self.range_check(None, watch), counts)
        value = peaks.gathered(value, when) if self.gathering else value
        return Write(self._storage(branch.destination), place, value, when, gathering=self.gathering)

    def scratch(self, shape: Sequence[Dim], dtype: DType = FLOAT32, stored: DType | None = None) -> Storage:
        """Memory that passes from one launch of this kernel to the next."""
        node = Node(ir.Scratch(), (), tuple(shape), dtype)
        node.sources = self.node.sources
        return self._storages.setdefault(
            node, Storage(node, node.shape, dtype, stored_dtype(node) if stored is None else stored)
        )

    def check(self, node: Node, size: Dim | None) -> int | Argument:
        """The number under which `node` reports an index that is not below `size`, or else too large a float64."""
        number = self._checks.setdefault(key := (node, None if size is None else as_expr(size)), len(self._checks))
        if self._arguments.has_checks:
            return self.index_checks.setdefault(key, Argument(f"check {len(self.index_checks)}"))
        self.is_particular = True
        return number

    def check_operand(self, place: int) -> int:
        """The number under which an operand that is rounded as it is loaded reports its range."""
        # What is appended to a cache is rounded for that cache's sake, so it is the cache that must give up float16.
        owner = self.node.inputs[place] if self.node.is_a(ir.CachedAttention) else self.node
        return self.range_check(place, Watch(None, (owner,)))

    def range_check(self, place: int | None, watch: Watch) -> int:
        keys = [Watched(self.node, place, watch, is_lower) for is_lower in (False, True)]
        number = self.range_checks[place, watch] = min(self._checks.setdefault(key, len(self._checks)) for key in keys)
        return number

    def value_of(self, constant: Node) -> Array:
        """Kernels get a constant's value only from here."""
        self.is_particular = True
        return ir.value_of(constant)

    def _element(self, node: Node, index: Shape, load: inline.Load) -> Expr:
        if scalars := self._arguments.operands.get(node):
            return inline.elementwise(node, index, load, scalars)
        if starts := self._arguments.starts.get(node):
            moved = replace(view := ir.Slice.of(node), starts=substituted(view.starts, starts))
            node = Node(moved, node.inputs, node.shape, node.dtype)
        return inline.element(node, index, load, self.check)

    def _storage(self, node: Node) -> Storage:
        if node not in self._storages:
            stored = FLOAT16 if node in self._group.halved else stored_dtype(node)
            self._storages[node] = Storage(node, node.shape, node.dtype, stored)
        return self._storages[node]


def _lies_in(part: Node | None, index: Shape) -> Expr:
    """Whether an element lies between the ends of a slice."""
    if part is None:
        return const(True, "bool")
    axes = zip(index, ir.Slice.of(part).starts, ir.Slice.of(part).steps, part.shape, part.inputs[0].shape)
    cut = [(at - start, size * step) for at, start, step, size, whole in axes if step > 0 and not same(size, whole)]
    return inline.inside((at for at, _ in cut), (span for _, span in cut))


def names_of(product: Node) -> tuple[str, str]:
    """What identifies a product in every trace of its model, and what it shares with the layers that are like it."""
    if isinstance(product.primitive, ir.Input):
        # A cache is checked as a product's operand is.
        return product.primitive.port, CACHES
    return product.principal, f"{product.primitive.name} by {[typical(size) for size in product.inputs[1].shape[-2:]]}"


def stored_dtype(node: Node) -> DType:
    if isinstance(primitive := node.primitive, ir.Input):
        return packed(node.dtype) if primitive.stored is None else primitive.stored
    if isinstance(primitive, ir.Append):
        return stored_dtype(node.inputs[0])
    return packed(node.dtype) if node.is_constant else widened(node.dtype)


def in_vectors(weights: Node, lanes: int = 4) -> Node:
    """Constant weights, padded once so that each row is whole vectors."""
    if not weights.is_constant or is_one(weights.size):
        return weights
    width = int(weights.shape[-1])
    if weights.is_a(ir.Unpack):
        # Its codes are padded already, to four lanes.
        return ir.rebuild(weights, weights.inputs, (*weights.shape[:-1], width + -width % 4))
    return ir.pad(weights, [(0, 0)] * (weights.ndim - 1) + [(0, -width % lanes)])


def widened_weights(weights: Node) -> Node:
    """For kernels that load a small filter again and again, where widening it each time would slow them."""
    is_small = weights.is_constant and weights.dtype == FLOAT16 and weights.size <= _MOST_WIDENED
    return ir.cast(weights, FLOAT32) if is_small else weights


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()
