"""A node computes one tensor, and its primitive says how. graph/primitives/ defines those, one family a file."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias, dataclass_transform

from anygpu.graph.dtypes import Array, DType
from anygpu.graph.expr import Dim, Shape, product
from anygpu.graph.ranges import Range

# A rectangular part of a tensor, in the sizes of the run being traced.
Box: TypeAlias = tuple[range, ...]

_serials = itertools.count()
# The functions behind a node's operators add themselves here, as they need this file.
OPERATORS: dict[str, Callable[..., Node]] = {}


class Slicing(NamedTuple):
    """`build` makes the box `computed`, which holds the one asked for, from the parts that it `needs`.

    `seams` are good places to cut, as (axis, position).
    """

    computed: Box
    needs: Sequence[tuple[Node, Box]]
    build: Callable[[list[Node]], Node]
    seams: Sequence[tuple[int, int]] = ()


class Accepts(IntEnum):
    """What may be computed inside a load. Products read an element many times, so they take little."""

    VIEWS = 0
    CHEAP = 1
    ANYTHING = 2


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(field,))
class Primitive:
    """All that the evaluator and the passes know of an operation. The defaults rule out what it does not provide for.

    A subclass is a frozen dataclass of its attributes. Instances compare by identity, since comparing symbolic sizes
    would record guards. The function beside each class checks the operands and gives the result's shape.
    """

    # The class's name in snake case. Stored tuning results depend on it.
    name: ClassVar[str]

    # An element is an expression on a few elements of the inputs, so another kernel can compute it as it loads.
    is_light: ClassVar[bool] = False
    # It only moves the elements of its one operand.
    is_view: ClassVar[bool] = False
    # A view that gives each element once: it reorders or regroups the axes.
    is_layout: ClassVar[bool] = False
    # It computes new values, which the number formats that are only stored cannot do.
    is_arithmetic: ClassVar[bool] = False
    # Most of its work is sums of products.
    is_product: ClassVar[bool] = False
    # Its first so many operands are only multiplied with each other, so half precision may round them.
    factors: ClassVar[int] = 0
    # Its value comes from outside the graph.
    is_given: ClassVar[bool] = False
    # It holds a model's inputs or weights, by whose size the limits grow.
    is_data: ClassVar[bool] = False
    # It is cheap enough for each trace to evaluate, where it leads from small inputs to a shape or a branch.
    is_pinnable: ClassVar[bool] = False
    # On constants it gives a constant.
    is_foldable: ClassVar[bool] = True
    # Its result can be far larger than its operands, and is then cheaper to compute than to store.
    may_expand: ClassVar[bool] = False
    # A shard of a constant result is folded from shards of the operands.
    folds_by_shard: ClassVar[bool] = False
    # It does the same in 32 bits as in 64, given operands and a result that fit.
    works_in_any_width: ClassVar[bool] = False
    # Its kernels have no float64, so such operands are rounded for them.
    computes_in_float32: ClassVar[bool] = False
    # Each element is one of the first operand's.
    keeps_values: ClassVar[bool] = False
    # Positions along an axis stay apart, whichever axis that is.
    keeps_all_rows: ClassVar[bool] = False
    # The operands from this place on may have any integer dtype.
    first_index: ClassVar[int | None] = None
    # The data decides where it writes, which no fragment shader can do.
    writes_anywhere: ClassVar[bool] = False
    # Its kernels store each element once, and no thread of theirs returns early. So they can gather the result's peaks.
    stores_once: ClassVar[bool] = False
    # False for what the plan itself does, and for what is only ever a constant.
    needs_kernel: ClassVar[bool] = True
    # The costliest step of a composite that is spelled out.
    core: ClassVar[type[Primitive] | None] = None

    # Roughly what an element costs NumPy, beside one of an addition. The limits count this.
    numpy_cost: ClassVar[int] = 1
    # Its name in profiles, by default the class's.
    title: ClassVar[str]
    # A kernel of light nodes takes the title of the most prominent, and the source of those that cost the most.
    prominence: ClassVar[int] = 0
    light_cost: ClassVar[int] = 0
    # It reads only as many elements of its first input as it gives.
    is_sparse: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        cls.name = re.sub(r"\B([A-Z])", r"_\1", cls.__name__).lower()
        cls.title = vars(cls).get("title", cls.__name__)
        # Most add no attribute, and making a dataclass slows the import.
        if cls.__annotations__ or len(cls.__bases__) > 1:
            dataclass(frozen=True, eq=False)(cls)

    @classmethod
    def of(cls, node: Node) -> Self:
        """The primitive of a node that is known to have this one."""
        assert isinstance(node.primitive, cls)
        return node.primitive

    @property
    def label(self) -> str:
        """What messages call it."""
        return self.name

    @property
    def is_composite(self) -> bool:
        return type(self).decompose is not Primitive.decompose

    @property
    def has_shards(self) -> bool:
        return type(self).shard is not Primitive.shard

    @property
    def is_checked(self) -> bool:
        """Whether a run may have to report one of its values as out of range."""
        return False

    @property
    def may_overflow(self) -> bool:
        """Whether a result can be far larger than any operand."""
        return False

    @property
    def may_jump(self) -> bool:
        """Whether an operand's last bit can change the result by a whole step."""
        return False

    def evaluate(self, node: Node, shape: tuple[int, ...], *operands: Any, **named: Any) -> Any:
        """Its meaning in NumPy. A composite needs none."""
        raise NotImplementedError

    def decompose(self, node: Node, *inputs: Any, **named: Any) -> Node:
        """A composite's meaning in simpler nodes, which also run where no kernel fits."""
        raise NotImplementedError

    def simplified(self, inputs: Sequence[Node], shape: Shape) -> Node | None:
        """What a new node comes to, if that is simpler."""
        return None

    def on_sizes(self, node: Node, values: Sequence[Array]) -> Any:
        """Its value on small integer tensors with symbolic elements, or None if that is left to the GPU."""
        return None

    def value_range(self, node: Node, operands: Sequence[Range]) -> Range | None:
        """The bounds of an integer result, were there no wrapping. None if they are unknown."""
        return operands[0] if self.keeps_values else None

    def before_transpose(self, order: Sequence[int]) -> Primitive | None:
        """Where its operands are transposed by `order`, the primitive that does the same before they are."""
        return None

    def keeps_rows(self, node: Node, axes: list[int], operand_axes: list[list[int]]) -> bool:
        """Whether each position along `axes` comes from the same position along the operands' axes."""
        return self.keeps_all_rows

    def shard(self, node: Node, box: Box) -> Slicing:
        """How a box of the result is computed. Most boxes are only weighed, so only `build` makes nodes or guards."""
        raise NotImplementedError

    def in_partial_results(self, node: Node, room: int) -> Node | None:
        """The same from smaller nodes, where one element reads more than the `room` elements that a binding holds."""
        return self.decompose(node, *node.inputs) if self.is_composite else None

    def accepts(self, node: Node, place: int) -> Accepts:
        """What its kernel may compute as it loads an operand."""
        return Accepts.ANYTHING

    def flops(self, node: Node) -> Dim:
        """What the definition takes, with a multiply-add as two and any scalar function as one."""
        return 0


class Parameter(Primitive):
    """Stands for a value inside a body, a formula or a decomposition."""

    is_given, needs_kernel = True, False


def _operator(function: str, swapped: bool = False) -> Callable[[Node, Any], Node]:
    def method(self: Node, other: Any) -> Node:
        return OPERATORS["elementwise"](function, *((other, self) if swapped else (self, other)))

    return method


class Node:
    """Immutable, apart from its sources. A node is always made after its inputs, so serials order a graph.

    It has NumPy's operators, but `==` stays identity, and `/` on integers rounds towards zero.
    """

    __slots__ = (
        "__weakref__",
        "_principal",
        "dtype",
        "inputs",
        "is_constant",
        "primitive",
        "serial",
        "shape",
        "sources",
        "unfolded",
    )

    def __init__(
        self, primitive: Primitive, inputs: Iterable[Node], shape: Shape, dtype: DType, is_constant: bool = False
    ) -> None:
        self.primitive, self.shape, self.dtype = primitive, shape, dtype
        self.inputs: tuple[Node, ...] = tuple(inputs)
        # Large constants are folded only when their bytes are needed, which on a second trace they are not.
        self.is_constant = is_constant
        # The longest chain of operations that folding it takes.
        self.unfolded: int = 1 + max(x.unfolded for x in self.inputs) if is_constant and self.inputs else 0
        # The model's own nodes that this one stands for; None until a reader or a pass has said.
        self.sources: tuple[str, ...] | None = None
        self._principal = ""
        self.serial = next(_serials)

    @property
    def principal(self) -> str:
        """The source whose work this is. A convolution with a batch norm folded in is still the convolution's."""
        return self._principal or (self.sources[-1] if self.sources else "")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    def is_a(self, *primitives: type[Primitive]) -> bool:
        return isinstance(self.primitive, primitives)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __pow__, __rpow__ = _operator("power"), _operator("power", True)
    __mod__, __and__, __or__, __xor__ = _operator("mod"), _operator("and"), _operator("or"), _operator("xor")
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", True)
    __array_ufunc__ = None

    def __neg__(self) -> Node:
        return OPERATORS["elementwise"]("negative", self)

    def __invert__(self) -> Node:
        return OPERATORS["elementwise"]("not", self)

    def __getitem__(self, key: Any) -> Node:
        return OPERATORS["subscript"](self, key)

    def __repr__(self) -> str:
        return f"{self.primitive.label}#{self.serial}:{self.dtype}{list(self.shape)}"
