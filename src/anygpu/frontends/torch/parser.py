"""Turns a functional FX graph into a Program, which holds none of PyTorch's tensors."""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from anygpu import limits
from anygpu.errors import UnsupportedError
from anygpu.frontends.program import Program, Scope, Step
from anygpu.frontends.reading import first_few
from anygpu.frontends.torch import layouts
from anygpu.frontends.torch.exporting import operator_name
from anygpu.frontends.torch.operators import OPERATORS
from anygpu.frontends.torch.registry import PLACEMENT, Operator
from anygpu.frontends.torch.scalars import as_number, as_size, function_named
from anygpu.frontends.torch.values import Complex, array_of, as_complex, computed, dtype_of, each, rounded, widened
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import DType
from anygpu.graph.ir.noise import NOISE, noise_key
from anygpu.graph.names import PrivateName
from anygpu.graph.primitives.quantised import plain

# The values of the program's symbols, by name.
SYMBOLS = PrivateName("symbols")
_SHARED = (SYMBOLS, NOISE)
_LOOPS = ("higher_order.while_loop", "higher_order.map_impl", "higher_order.scan")
_NUMBERS = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
_SETTINGS: dict[str, Callable[[Any], Any]] = {"int": as_size, "float": as_number, "bool": as_number}


@dataclass(frozen=True)
class Reference:
    """Stands for a node's value among the arguments of another."""

    key: str


@dataclass(frozen=True)
class Held:
    """Any value but a node, in the form that a Program keeps."""

    value: Any

    @property
    def tensors(self) -> Iterator[Node]:
        for item in _leaves(self.value):
            yield from (item.real, item.imag) if isinstance(item, Complex) else (item,) * isinstance(item, Node)


@dataclass(frozen=True)
class Function:
    """A graph. Its results may be references or constants."""

    parameters: Sequence[str]
    program: Program[str]
    results: Sequence[Any]

    def trace(self, given: Mapping[str, Any]) -> list[Any]:
        scope = Scope[str]()
        self.program.trace({key: _held(value) for key, value in given.items()}, scope)
        return [_resolved(result, scope) for result in self.results]


def taken_in(x: Node, is_complex: bool) -> Node | Complex:
    """An input or a weight, in the form that operators take."""
    return Complex.of_pairs(x) if is_complex else plain(x)


class Parser:
    def __init__(self) -> None:
        self.operators = Counter[str]()
        self.draws = 0
        self._refused: defaultdict[str, list[str]] = defaultdict(list)

    def unsupported(self) -> tuple[str, ...]:
        return tuple(f"{what}, in {first_few(names)}" for what, names in self._refused.items())

    def refuse(self, what: str, place: str) -> None:
        self._refused[what].append(place)

    def function(self, module: Any, results: Sequence[Any] | None = None) -> Function:
        """Only what the `results` need, which are by default all of the graph's."""
        nodes = list(module.graph.nodes)
        limits.require_nodes(len(nodes))
        results = list(_leaves(nodes[-1].args[0])) if results is None else results
        needed = {result for result in results if isinstance(result, torch.fx.Node)}
        for node in reversed(nodes[:-1]):
            if node in needed or ((meaning := OPERATORS.find(operator_name(node.target))) and meaning.is_check):
                needed.update([node, *node.all_input_nodes])
        steps, weights = [], {}
        for node in filter(needed.__contains__, nodes):
            try:
                _require_plain(node.meta.get("val"))
                if node.op == "call_function":
                    steps.append(self._step(node, module, needed))
                elif node.op == "get_attr" and isinstance(held := _attribute(node, module), torch.Tensor):
                    weights[node.name] = _held(taken_in(ir.constant(array_of(held).copy()), held.is_complex()))
            except UnsupportedError as lack:
                self.refuse(str(lack), _title(node))
        parameters = [node for node in nodes if node.op == "placeholder"]
        reads = [*_SHARED, *(node.name for node in parameters if node in needed)]
        return Function([node.name for node in parameters], Program(reads, weights, steps, ()), each(_stored, results))

    def _step(self, node: Any, module: Any, needed: set[Any]) -> Step[str]:
        name = operator_name(node.target)
        if node.target is operator.getitem:
            return _step(node, name, node.args, lambda values, scope: values[0][values[1]])
        self.operators[name] += 1
        if not hasattr(node.target, "namespace") and (function := function_named(name)):
            return _step(node, name, node.args, lambda values, scope: function(*values))
        if name in layouts.OPERATORS:
            arguments, with_layout = layouts.OPERATORS[name](node, *_arguments(node).values())
            return _step(node, name, arguments, lambda values, scope: with_layout(scope[SYMBOLS].value, *values))
        if (meaning := OPERATORS.find(name)) is None:
            raise UnsupportedError(f"operator {node.target if hasattr(node.target, '_schema') else name}")
        if not hasattr(node.target, "_schema"):
            return self._control(node, name, meaning, module)
        return _step(node, name, list(_arguments(node).values()), self._call(node, meaning, needed))

    def _control(self, node: Any, name: str, meaning: Operator, module: Any) -> Step[str]:
        draws = self.draws
        graphs = {
            place: self.function(held)
            for place, x in enumerate(node.args)
            if isinstance(x, torch.fx.Node) and x.op == "get_attr"
            if isinstance(held := _attribute(x, module), torch.fx.GraphModule)
        }
        if self.draws > draws and name in _LOOPS:
            raise UnsupportedError(f"random numbers inside {name}")

        def call(values: list[Any], scope: Scope[str]) -> Any:
            def bound(graph: Function) -> Callable[..., list[Any]]:
                shared = {key: _unheld(scope[key]) for key in _SHARED if key in scope}
                return lambda *given: graph.trace(shared | dict(zip(graph.parameters, given, strict=True)))

            return meaning.function(*(bound(graphs[at]) if at in graphs else x for at, x in enumerate(values)))

        return _step(node, name, [None if place in graphs else x for place, x in enumerate(node.args)], call)

    def _call(self, node: Any, meaning: Operator, needed: set[Any]) -> Callable[[list[Any], Scope[str]], Any]:
        given, made = _arguments(node), node.meta.get("val")
        examples = [each(_example, x) for x in given.values()]
        if given.pop("generator", None) is not None:
            raise UnsupportedError(f"operator {node.target} with a generator")
        has_complex = any(map(_is_complex, _leaves([made, *examples])))
        if has_complex and not meaning.moves and not meaning.takes_complex:
            raise UnsupportedError(f"operator {node.target} on complex numbers")
        dtypes = [dtype_of(x.dtype) if isinstance(x, torch.Tensor) else None for x in _leaves(made)]
        are_complex = list(map(_is_complex, _leaves(made)))
        known: dict[str, Any] = {}
        if "dtype" in meaning.attributes and dtypes[0] is not None:
            known["dtype"] = computed(dtypes[0])
        if "common" in meaning.attributes:
            known["common"] = dtype_of(torch.result_type(*examples[:2]))
        if "is_complex" in meaning.attributes:
            known["is_complex"] = are_complex[0]
        if "is_alone" in meaning.attributes:
            known["is_alone"] = all(user.args[1:] == (0,) for user in node.users if user in needed)
        self.draws += (is_random := "noise" in meaning.attributes)
        salt, is_several = self.draws, isinstance(made, list | tuple)
        kinds = {x.name: str(x.type).rstrip("]").rpartition("[")[2] for x in node.target._schema.arguments}
        prepare = [
            _SETTINGS.get(kinds[name], _same if meaning.moves or meaning.takes_half else widened) for name in given
        ]

        def settled(x: Any, dtype: DType | None, is_complex: bool) -> Any:
            if x is None or dtype is None:
                return x
            return as_complex(x, dtype) if is_complex else rounded(x, dtype)

        def call(values: list[Any], scope: Scope[str]) -> Any:
            values = [_on_nodes(function, value) for function, value in zip(prepare, values)]
            if meaning.moves:
                return _moved(meaning.function, values, is_several)
            noise = {"noise": noise_key(scope[NOISE], salt)} if is_random else {}
            results = meaning.function(*values, **known, **noise)
            if is_several:
                return list(map(settled, results, dtypes, are_complex))
            return settled(results, dtypes[0], are_complex[0])

        return call


def _step(node: Any, name: str, arguments: Any, call: Callable[[list[Any], Scope[str]], Any]) -> Step[str]:
    stored = each(_stored, arguments)

    def function(inputs: list[Any], scope: Scope[str]) -> list[Any]:
        return [_held(call(each(lambda x: _resolved(x, scope), stored), scope))]

    return Step(_title(node), name, [x.key for x in _leaves(stored) if isinstance(x, Reference)], [node.name], function)


def _arguments(node: Any) -> dict[str, Any]:
    """All of the schema's that the operator's function takes, with the defaults filled in."""
    found = {
        formal.name: node.args[place] if place < len(node.args) else node.kwargs.get(formal.name, formal.default_value)
        for place, formal in enumerate(node.target._schema.arguments)
    }
    return {name: x for name, x in found.items() if name not in PLACEMENT and (name != "generator" or x is not None)}


def _moved(function: Callable[..., Any], values: list[Any], is_several: bool) -> Any:
    first, *rest = values
    if not isinstance(first, Complex):
        return function(*values)
    parts = function(first.real, *rest), function(first.imag, *rest)
    return list(map(Complex, *parts)) if is_several else Complex(*parts)


def _require_plain(made: Any) -> None:
    for x in _leaves(made):
        if isinstance(x, torch.Tensor):
            dtype_of(x.dtype)
            if x.layout != torch.strided or x.is_nested:
                raise UnsupportedError("sparse and nested tensors")


def _title(node: Any) -> str:
    """With the path of the module that it is in."""
    path = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("",))[0]
    return f"{path}/{node.name}" if path else str(node.name)


def _attribute(node: Any, module: Any) -> Any:
    return operator.attrgetter(node.target)(module)


def _example(x: Any) -> Any:
    value = x.meta.get("val") if isinstance(x, torch.fx.Node) else x
    return _NUMBERS.get(type(value), value)


def _is_complex(x: Any) -> bool:
    return isinstance(x, complex) or (isinstance(x, torch.Tensor) and x.is_complex())


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _on_nodes(function: Callable[[Node], Any], value: Any) -> Any:
    return each(lambda x: function(x) if isinstance(x, Node) else x, value)


def _same(x: Node) -> Node:
    return x


def _stored(x: Any) -> Any:
    return Reference(x.name) if isinstance(x, torch.fx.Node) else x


def _resolved(x: Any, scope: Scope[str]) -> Any:
    return _unheld(scope[x.key]) if isinstance(x, Reference) else x


def _held(value: Any) -> Node | Held:
    return value if isinstance(value, Node) else Held(value)


def _unheld(value: Any) -> Any:
    return value.value if isinstance(value, Held) else value
