"""Reads an ExportedProgram into a Source."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.export.graph_signature import InputKind, OutputKind

from anygpu.errors import InputError, ModelError, UnsupportedError, quoted
from anygpu.frontends.reading import FileSource, metadata, output_list, unknown_tensor
from anygpu.frontends.source import TensorInfo
from anygpu.frontends.torch import names
from anygpu.frontends.torch.conditions import Conditions, Sizes
from anygpu.frontends.torch.exporting import functional
from anygpu.frontends.torch.layouts import spelled
from anygpu.frontends.torch.parser import SYMBOLS, Function, Parser, taken_in
from anygpu.frontends.torch.values import Complex, array_of, dtype_of, operand, port_array, port_dtype, rounded
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import Array
from anygpu.graph.ir.noise import NOISE, first_noise

_NUMBERS = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}
_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_CHANGES = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION, OutputKind.USER_INPUT_MUTATION)


class Port(NamedTuple):
    """A tensor or a number that goes in or comes out. One that has no `dtype` is the `constant`."""

    name: str
    dtype: Any = None
    # None for a number.
    shape: tuple[int | str, ...] | None = None
    device: Any = None
    constant: Any = None

    @property
    def sizes(self) -> tuple[int | str, ...]:
        """An open integer's `constant` is its formula."""
        return () if self.dtype is None else (self.constant,) if self.shape is None else self.shape

    @property
    def open_axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.sizes) if isinstance(size, str)]

    def info(self, labels: Mapping[str, str]) -> TensorInfo:
        shape = [size if isinstance(size, int) else labels.get(size, "?") for size in self.shape or ()]
        return TensorInfo(self.name, port_dtype(self.dtype), (*shape, *[2] * self.dtype.is_complex))


@dataclass(frozen=True)
class Description:
    """What a program has lost by being exported with flat arguments: its names, and the conditions in its file."""

    inputs: Sequence[str] | None = None
    outputs: Sequence[str] | None = None
    conditions: Sequence[Conditions] = ()


@dataclass(frozen=True, eq=False)
class ParsedProgram:
    """A program without the values of its weights."""

    function: Function
    # The module's tensors that are read, by their placeholders, with each one's path in the module.
    weights: Mapping[str, tuple[Port, str]]
    # The leaves of the arguments, likewise, and those of the result.
    arguments: Mapping[str, Port]
    results: Sequence[Port]
    # The new values of what the program changes in place, by the name of the weight or the argument.
    changes: Mapping[str, Port]
    # What the function gives.
    computed: Sequence[Port]
    conditions: Sequence[Conditions]
    is_random: bool
    operators: Mapping[str, int]
    unsupported: tuple[str, ...]

    @property
    def ports(self) -> dict[str, Port]:
        """All that goes in, by placeholder."""
        weights = {key: port for key, (port, _) in self.weights.items()}
        return {key: port for key, port in self.arguments.items() if port.dtype is not None} | weights

    def holds_for(self, sizes: Sizes) -> bool:
        """Stricter than PyTorch, which traces as if no open size were 0 or 1, and then hopes for the best."""
        for port in self.arguments.values():
            if port.shape is not None and any(sizes[port.name][axis] < 2 for axis in port.open_axes):
                return False
        try:
            symbols = _checked(self.conditions, sizes)
        except InputError:
            return False
        return all(value >= (self.conditions[-1].ranges.get(name, (0,))[0] or 0) for name, value in symbols.items())

    def source(
        self,
        constants: Mapping[str, Node],
        state: Mapping[str, Array] | None = None,
        labels: Mapping[tuple[str, int], str] | None = None,
    ) -> "TorchSource":
        """What is neither among the `constants` nor `state` is an input. `labels` names open axes of those."""
        state = state or {}
        fed = [port for port in self.ports.values() if port.name not in constants and port.name not in state]
        axes = {(port.name, axis): size for port in fed for axis, size in enumerate(port.shape or ())}
        spellings = {size: f"{name}[{axis}]" for (name, axis), size in reversed(axes.items()) if isinstance(size, str)}
        spellings |= {size: label for at, label in (labels or {}).items() if isinstance(size := axes.get(at), str)}
        kept = {self.changes[name].name for name in state}
        inputs = () if self.unsupported else tuple(port.info(spellings) for port in fed)
        outputs = [port for port in self.computed if port.name not in kept and not self.unsupported]
        return TorchSource(
            format="pytorch",
            inputs=inputs,
            signature=inputs,
            outputs=tuple(port.info(spellings) for port in outputs),
            state={**state, **({NOISE: first_noise()} if self.is_random else {})},
            operators=self.operators,
            unsupported=self.unsupported,
            metadata=metadata(producer_name="pytorch"),
            stored_bytes=sum(int(x.size) * x.dtype.itemsize for x in set(constants.values())),
            parsed=self,
            constants=constants,
        )


@dataclass(eq=False, kw_only=True)
class TorchSource(FileSource):
    parsed: ParsedProgram
    constants: Mapping[str, Node]
    # Widened or split once, so that they are the same nodes in every trace.
    _taken: dict[Node, Node | Complex] = field(default_factory=dict)

    def _results(self, inputs: Mapping[str, Node]) -> dict[str, Node]:
        parsed, ports = self.parsed, self.parsed.ports
        given: dict[str, Any] = {NOISE: inputs[NOISE]} if NOISE in self.state else {}
        sizes: dict[str, Any] = {}
        with self._budget(inputs):
            for key, port in ports.items():
                if (x := self.constants.get(port.name)) is None:
                    x = rounded(inputs[port.name], dtype_of(port.dtype))
                    given[key] = taken_in(x, port.dtype.is_complex)
                else:
                    given[key] = self._taken.setdefault(x, taken_in(x, port.dtype.is_complex))
                sizes[port.name] = x if port.shape is None else x.shape[: len(port.shape)]
            values = parsed.function.trace(given | {SYMBOLS: _checked(parsed.conditions, sizes)})
            found = {port.name: _given_out(value, port) for port, value in zip(parsed.computed, values)}
        return found | {name: found[port.name] for name, port in parsed.changes.items() if name in self.state}


def read_program(program: Any, outputs: Sequence[str] | None = None, stored: Description | None = None) -> TorchSource:
    """The weights are copied. Those that the program changes are state."""
    parsed, tensors = parse(program, stored, outputs)
    state = {name: port_array(tensors.pop(name)).copy() for name in parsed.changes if name in tensors}
    source = parsed.source({} if parsed.unsupported else constants_of(tensors), state)
    if outputs is None or parsed.unsupported:
        return source
    infos = {info.name: info for info in source.outputs}
    return dataclasses.replace(source, outputs=tuple(infos[name] for name in _chosen(outputs, infos)))


def require_plain(weights: Mapping[str, Any]) -> None:
    for name, x in weights.items():
        if x.is_meta or type(x) not in (torch.Tensor, torch.nn.Parameter):
            kind = "on the meta device" if x.is_meta else f"a {type(x).__name__}"
            raise UnsupportedError(f"weight {quoted(name)} is {kind}, and has no plain values to read.")


def constants_of(tensors: Mapping[str, Any]) -> dict[str, Node]:
    """Copies. Tied weights share one."""
    require_plain(tensors)
    copies: dict[object, Node] = {}
    found = {}
    for name, x in tensors.items():
        if (key := (x.data_ptr(), x.shape, x.stride(), x.dtype, x.is_conj())) not in copies:
            copies[key] = ir.constant(array_of(x).copy())
        found[name] = copies[key]
    return found


def parse(
    exported: Any, described: Description | None = None, outputs: Sequence[str] | None = None
) -> tuple[ParsedProgram, dict[str, Any]]:
    """Also gives the weights, by name. With `outputs`, the other results are left out."""
    described = described or Description()
    input_names, output_names = _names(exported, described)
    program = functional(exported)
    parser, signature = Parser(), program.graph_signature
    nodes = {node.name: node for node in program.graph.nodes if node.op == "placeholder"}
    users = [spec.arg.name for spec in signature.input_specs if spec.kind == InputKind.USER_INPUT]
    arguments = {key: _port(name, nodes[key]) for key, name in zip(users, input_names, strict=True)}
    paths = {spec.arg.name: spec.target for spec in signature.input_specs if spec.kind in _WEIGHTS}
    own_names = names.distinct([*input_names, *paths.values()])[len(arguments) :]
    weights = {key: (_port(name, nodes[key]), path) for (key, path), name in zip(paths.items(), own_names)}
    for spec in signature.input_specs:
        if spec.kind not in (*_WEIGHTS, InputKind.USER_INPUT):
            parser.refuse(f"an input of the kind {spec.kind.name}", spec.arg.name)

    made = list(zip(signature.output_specs, program.graph.output_node().args[0], strict=True))
    own = [value for spec, value in made if spec.kind == OutputKind.USER_OUTPUT]
    results = [(_port(name, value), value) for name, value in zip(output_names, own, strict=True)]
    changed = {}
    for spec, value in made:
        if spec.kind == OutputKind.USER_INPUT_MUTATION:
            changed[arguments[spec.target].name] = value
        elif spec.kind in _CHANGES:
            changed[next(port.name for port, path in weights.values() if path == spec.target)] = value
        elif spec.kind != OutputKind.USER_OUTPUT:
            parser.refuse(f"an output of the kind {spec.kind.name}", spec.arg.name)
    ports = {port.name: port for port in (*arguments.values(), *(port for port, _ in weights.values()))}
    new_names = names.distinct([*input_names, *output_names, *(f"{name}.updated" for name in changed)])
    changes = {name: ports[name]._replace(name=new) for name, new in zip(changed, new_names[-len(changed) :])}

    computed = [(port, value) for port, value in results if port.dtype is not None]
    if outputs is not None:
        chosen = _chosen(outputs, [*(port.name for port, _ in computed), *(port.name for port in changes.values())])
        computed = [(port, value) for port, value in computed if port.name in chosen]
    computed += zip(changes.values(), changed.values())
    function = parser.function(program.graph_module, [value for _, value in computed])
    weights = {key: x for key, x in weights.items() if key in function.program.reads or x[0].name in changes}
    for port in arguments.values():
        try:
            if port.dtype is not None:
                dtype_of(port.dtype)
        except UnsupportedError as lack:
            parser.refuse(str(lack), port.name)
    held = {**program.state_dict, **program.constants}
    parsed = ParsedProgram(
        function,
        weights,
        arguments,
        [port for port, _ in results],
        changes,
        [port for port, _ in computed],
        [*described.conditions, _conditions(exported, program, arguments.values())],
        parser.draws > 0,
        dict(parser.operators.most_common()),
        parser.unsupported(),
    )
    return parsed, {port.name: held[path] for port, path in weights.values()}


def _names(program: Any, described: Description) -> tuple[Sequence[str], Sequence[str]]:
    signature = program.module_call_graph[0].signature
    if signature is None:
        raise ModelError("the program does not say how it is called.")
    inputs = described.inputs or names.input_names(names.Tree.of_spec(signature.in_spec), signature.forward_arg_names)
    return inputs, described.outputs or names.output_names(names.Tree.of_spec(signature.out_spec))


def _conditions(exported: Any, program: Any, arguments: Iterable[Port]) -> Conditions:
    def bound(value: Any) -> int | None:
        return int(value) if value.is_Integer else None

    sizes = {port.name: port.sizes for port in arguments}
    ranges = {str(size): (bound(x.lower), bound(x.upper)) for size, x in program.range_constraints.items()}
    # No public attribute has the guards, though `program.module()` enforces them.
    return Conditions.of(sizes, ranges, list(dict.fromkeys([*exported._guards_code, *program._guards_code])))


def _checked(conditions: Sequence[Conditions], sizes: Sizes) -> dict[str, Any]:
    """The last of the conditions are the graph's own, and give its symbols."""
    symbols: dict[str, Any] = {}
    for each in conditions:
        symbols = each.symbols(sizes)
        if guard := each.broken_guard(sizes):
            shapes = ", ".join(f"{quoted(name)}: {size}" for name, size in sizes.items() if name in each.sizes)
            raise InputError(f"the program was exported for sizes with {guard}, but the inputs have {shapes}.")
    return symbols


def _port(name: str, node: Any) -> Port:
    value = node.meta.get("val") if isinstance(node, torch.fx.Node) else node
    if isinstance(value, torch.Tensor):
        return Port(name, value.dtype, tuple(map(spelled, value.shape)), value.device)
    if type(value) in _NUMBERS:
        return Port(name, _NUMBERS[type(value)], constant=spelled(value))
    return Port(name, constant=value)


def _given_out(value: Any, port: Port) -> Node:
    return operand(value.pairs if isinstance(value, Complex) else value, port_dtype(port.dtype))


def _chosen(outputs: Sequence[str], known: Iterable[str]) -> list[str]:
    declared = list(known)
    for name in (chosen := list(dict.fromkeys(output_list(outputs, declared)))):
        if name not in declared:
            raise unknown_tensor(name, declared, declared)
    return chosen
