"""Keeps the results of Dynamo's graph views of what they were views of.

After a break in the graph, Python may write through one and read the other. So such a view is not computed on the GPU:
its base is, and PyTorch takes the view again.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch


class Views:
    def __init__(self, module: Any) -> None:
        self._inputs = list(module.graph.find_nodes(op="placeholder"))
        self._outputs = list(module.graph.output_node().args[0])
        owners = Counter(map(_memory, {*self._inputs, *self._outputs}))
        # Each view's base, in the order in which they are taken.
        self._bases: dict[Any, Any] = {}
        computed: dict[Any, None] = {}

        def visit(node: Any, is_shared: bool) -> None:
            if not isinstance(node, torch.fx.Node) or node.op == "placeholder" or node in self._bases:
                return
            base = next((x for x in node.all_input_nodes if is_shared and _memory(x) == _memory(node)), None)
            if base is None:
                computed[node] = None
                return
            for operand in [base] if _is_same(node, base) else node.all_input_nodes:
                visit(operand, operand is base)
            self._bases[node] = base

        for node in self._outputs:
            visit(node, _memory(node) is not None and owners[_memory(node)] > 1)
        self._computed = list(computed)
        self.needs_gradient = [getattr(_example(node), "requires_grad", False) for node in computed]
        graph = torch.fx.Graph()
        graph.graph_copy(module.graph, copies := dict[Any, Any]())
        graph.output(tuple(copies[node] for node in computed))
        # It gives what the GPU computes.
        self.graph = torch.fx.GraphModule(module, graph)

    def restored(self, inputs: Sequence[Any], results: Sequence[Any]) -> tuple[Any, ...]:
        """The original graph's outputs."""
        values = dict(zip(self._inputs, inputs)) | dict(zip(self._computed, results))
        for node, base in self._bases.items():
            if _is_same(node, base):
                values[node] = values[base]
                continue
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
            is_method = node.op == "call_method"
            values[node] = (
                getattr(args[0], node.target)(*args[1:], **kwargs) if is_method else node.target(*args, **kwargs)
            )
        return tuple(values[x] if isinstance(x, torch.fx.Node) else x for x in self._outputs)


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, torch.fx.Node) else None


def _is_same(node: Any, base: Any) -> bool:
    """As after an operation in place, which must not be repeated."""
    return _example(node) is _example(base)


def _memory(node: Any) -> int | None:
    """Also that of the parts which `split` and the like give."""
    value = _example(node)
    parts = value if isinstance(value, tuple | list) else [value]
    is_plain = all(isinstance(x, torch.Tensor) and x.layout == torch.strided for x in parts)
    found = {id(x.untyped_storage()) for x in parts} if is_plain else set()
    return found.pop() if len(found) == 1 else None
