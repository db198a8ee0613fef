"""A plan's numbered buffers and shaders, which all its blocks share."""

import functools
import json
from collections.abc import Callable, Hashable

from anygpu import plan
from anygpu.codegen.wgsl import Launch
from anygpu.codegen.wgsl.kernels import stored_dtype
from anygpu.compiler.memory import Slot, byte_size
from anygpu.compiler.weights import dtype_name, weight_data, weight_key
from anygpu.errors import quoted
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import Array, DType
from anygpu.graph.expr import Dim, Shape
from anygpu.plan import to_size

_NAMED_IN_HEADER = 12


class Buffers:
    """Numbers buffers as they are first used. `aliases` says which nodes live in another's buffer."""

    def __init__(self) -> None:
        self.slots: dict[Node, Slot] = {}
        self.aliases: dict[Node, Node] = {}
        # The dtypes of tensors as kernels have bound them.
        self.stored: dict[Node, DType] = {}
        self.buffers: list[plan.Buffer] = []
        self.numbers: dict[Hashable, int] = {}
        self.weights: dict[str, Callable[[], Array]] = {}

    def holder(self, node: Node) -> Node:
        while node in self.aliases:
            node = self.aliases[node]
        return node

    def size(self, node: Node) -> Dim:
        return byte_size(node, self.stored.get(node, stored_dtype(node)))

    def number(self, node: Node) -> int:
        node = self.holder(node)
        if node.is_constant:
            return self._weight(node, stored_dtype(node))
        if isinstance(node.primitive, ir.Input):
            name, size = node.primitive.port, to_size(byte_size(node, stored_dtype(node)))
            return self._add(("input", name), plan.Buffer("input", f"input {quoted(name)}", size))
        slot = self.slots[node]
        if slot not in self.numbers:
            self._add(slot, plan.Buffer("activation", f"the result of {label(slot.largest)}", to_size(slot.bytes)))
        return self.numbers[slot]

    def status(self, checks: int) -> int:
        """The status buffer, with room for the checks so far."""
        buffer = plan.Buffer("status", "status", 16 * -(-checks // 2))
        number = self._add("status", buffer)
        self.buffers[number] = buffer
        return number

    def output(self, name: str, node: Node) -> plan.Port:
        if not node.is_constant:
            return port(name, node.shape, node.dtype, self.stored.get(node, stored_dtype(node)), self.number(node))
        return port(name, node.shape, node.dtype, node.dtype, self._weight(node, node.dtype) if node.size else None)

    def _weight(self, node: Node, stored: DType) -> int:
        key = f"{weight_key(node)}.{dtype_name(stored)}"
        if key in self.numbers:
            return self.numbers[key]
        self.weights[key] = functools.partial(weight_data, node, stored)
        return self._add(key, plan.Buffer("weight", key, to_size(byte_size(node, stored))))

    def _add(self, key: Hashable, buffer: plan.Buffer) -> int:
        if key not in self.numbers:
            self.numbers[key] = len(self.buffers)
            self.buffers.append(buffer)
        return self.numbers[key]


class Shaders:
    """Each distinct shader once, under a header that names its kernel and the nodes that it serves."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[int, str, dict[str, None]]] = {}
        self.templates: dict[int, plan.ShaderTemplate | None] = {}

    def number(self, launch: Launch, kernel: str, sources: tuple[str, ...]) -> int:
        number, _, names = self._entries.setdefault(launch.code, (len(self._entries), kernel, {}))
        self.templates[number] = launch.template
        names.update(dict.fromkeys(sources))
        return number

    def texts(self) -> tuple[str, ...]:
        texts = []
        for code, (_, kernel, names) in self._entries.items():
            # JSON escapes every character that could end a comment.
            lines = [kernel, *(f"node {json.dumps(name)}" for name in list(names)[:_NAMED_IN_HEADER])]
            if len(names) > _NAMED_IN_HEADER:
                lines.append(f"and {len(names) - _NAMED_IN_HEADER} more nodes")
            texts.append("".join(f"// {line}\n" for line in lines) + "\n" + code)
        return tuple(texts)


def port(name: str, shape: Shape, dtype: DType, stored: DType, buffer: int | None) -> plan.Port:
    return plan.Port(name, dtype.name, stored.name, tuple(map(to_size, shape)), buffer)


def label(node: Node) -> str:
    return f"node {quoted(node.principal)}" if node.sources else f"a {node.primitive.name}"
