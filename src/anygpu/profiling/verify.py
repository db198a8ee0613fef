"""Finds the first of a model's nodes at which the GPU and NumPy part.

The tensors at which the plan's kernels end are fetched from the GPU, which leaves fusion as it is. NumPy evaluates the
graph as it was read, and goes on from the GPU's value at each of them, so that rounding cannot build up into a false
alarm. Where one differs, the tensors inside that kernel are fetched too.
"""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from anygpu.errors import DeviceError, InputError, printable, quoted
from anygpu.graph import Graph, Node, ancestors, ir
from anygpu.graph.dtypes import FLOAT16, Array
from anygpu.graph.expr import example
from anygpu.graph.precision import FULL
from anygpu.graph.reference import evaluate
from anygpu.runtime.engine import DeviceArray, GpuEngine, NumpyEngine
from anygpu.runtime.engine.tracing import examples_of
from anygpu.support.display import counted, shape_text, table

_TOLERANCE, _HALF_TOLERANCE = 1e-3, 2e-2
_FETCHED_AT_ONCE = 96 << 20
# Rounding can tip a result that jumps over, in a few elements.
_TIPPED_SHARE = 0.01


@dataclass(frozen=True)
class Verdict:
    """`node` is None if nothing is wrong. `outputs` has each one's largest difference, over its largest value."""

    node: str | None
    kind: Literal["differs", "nan", "infinite"] | None
    message: str
    tensors_compared: int
    outputs: dict[str, float]

    @property
    def ok(self) -> bool:
        return self.kind is None

    def to_dict(self) -> dict[str, Any]:
        errors = {name: error if math.isfinite(error) else None for name, error in self.outputs.items()}
        return {"ok": self.ok, **dataclasses.asdict(self), "outputs": errors}

    def __repr__(self) -> str:
        rows = [[name, f"{error:.1e}"] for name, error in self.outputs.items()]
        return "\n".join([printable(self.message), "", *table(["Output", "Difference"], rows, ["Difference"])])


class _FaultError(Exception):
    def __init__(self, node: Node, kind: Literal["differs", "nan", "infinite"], what: str) -> None:
        self.kind = kind
        source = node.sources[-1] if node.sources else node.primitive.name
        self.name = ir.Input.of(node).port if node.is_a(ir.Input) else source
        self.message = f"{'Input' if node.is_a(ir.Input) else 'Node'} {quoted(self.name)} {what}"


def verify(
    engine: GpuEngine | NumpyEngine,
    feeds: Mapping[str, Array | DeviceArray],
    outputs: tuple[str, ...],
    tolerance: float | None = None,
) -> Verdict:
    if isinstance(engine, NumpyEngine):
        raise DeviceError("the model runs on NumPy, so there is no GPU to compare with it.")
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InputError(f"tolerance must be a number of at least 0, not {tolerance}.")
    return _Verifier(engine, feeds, outputs, tolerance).run()


def _errors(got: Array, wanted: Array) -> Array:
    """Each element's difference over the largest value. Integers, NaN and infinity must be the same."""
    if got.shape != wanted.shape:
        return np.full(1, np.inf)
    if wanted.dtype.kind != "f":
        return np.where(got == wanted, 0, np.inf)
    got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    scale = max(np.abs(wanted).max(initial=0, where=np.isfinite(wanted)), 1e-6)
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(np.abs(got - wanted) / scale, nan=np.inf, posinf=np.inf)
    return np.where((got == wanted) | (np.isnan(got) & np.isnan(wanted)), 0, errors)


def _can_jump(node: Node) -> bool:
    from_floats = node.dtype.kind != "f" and any(operand.dtype.kind == "f" for operand in node.inputs)
    return from_floats or node.primitive.may_jump


class _Verifier:
    def __init__(
        self,
        engine: GpuEngine,
        feeds: Mapping[str, Array | DeviceArray],
        outputs: tuple[str, ...],
        tolerance: float | None,
    ) -> None:
        self._engine = engine
        self._feeds = {k: x.numpy() if isinstance(x, DeviceArray) else x for k, x in {**feeds, **engine.state}.items()}
        with engine.keeping_state():
            self._results = engine.run({name: self._feeds[name] for name in feeds}, outputs)
        self._trace = trace = engine.trace(examples_of(self._feeds), outputs)
        self._inputs: dict[Node, Array] = {trace.inputs[name]: array for name, array in self._feeds.items()}
        # What the trace read back is taken as NumPy found it, and is compared like any other tensor.
        self._roots: list[Node] = [*trace.signature.reads, *trace.graph.outputs.values()]
        nodes = ancestors(self._roots, stop=lambda node: node.is_constant)
        narrow = engine.precision != FULL or any(node.dtype == FLOAT16 for node in nodes)
        self._tolerance = (_HALF_TOLERANCE if narrow else _TOLERANCE) if tolerance is None else tolerance
        handed_on = {x for node in nodes for x in node.inputs if x.sources != node.sources} | set(self._roots)
        # The model's own tensors, as far as they can be fetched.
        self._named = [node for node in nodes if node in handed_on and self._can_fetch(node)]
        self._compared: set[Node] = set()
        self._tipped: list[str] = []
        # For each tensor that is not finite, where that began.
        self._origins: dict[Node, _FaultError] = {}

    def run(self) -> Verdict:
        assert self._engine.latest is not None
        graph = self._trace.graph
        wanted = evaluate([graph.outputs[name] for name in self._results], self._inputs)
        pairs = zip(self._results.items(), wanted)
        errors = {name: float(_errors(got, right).max(initial=0)) for (name, got), right in pairs}
        ends = {step.sources[-1] for step in self._engine.latest.plan.dispatches() if step.sources}
        watched = [x for x in self._named if x in self._roots or (x.sources and x.sources[-1] in ends)]
        try:
            for node, value in self._inputs.items():
                if value.dtype.kind == "f" and np.isnan(value).any():
                    raise _FaultError(node, "nan", f"holds {counted(int(np.isnan(value).sum()), 'NaN')} already.")
            fetched = self._fetch(watched)
            self._walk(self._roots, self._inputs, fetched, inside=False)
            self._check_outputs(fetched, errors)
        except _FaultError as fault:
            return Verdict(fault.name, fault.kind, fault.message, len(self._compared), errors)
        message = f"The GPU agrees with NumPy to {self._tolerance:g} at all {counted(len(self._compared), 'tensor')}."
        if self._tipped:
            message += f" Rounding tips a few choices the other way, first at node {quoted(self._tipped[0])}."
        if max(errors.values(), default=0) > self._tolerance:
            message += " The outputs differ by more, since the model magnifies small differences."
        return Verdict(None, None, message, len(self._compared), errors)

    def _can_fetch(self, node: Node) -> bool:
        computed = not node.is_constant and not node.is_a(ir.Input, ir.Control, ir.Copy)
        return computed and 4 * example(node.size) <= self._engine.target.binding_bytes

    def _fetch(self, nodes: Sequence[Node]) -> dict[Node, Array]:
        signature = self._trace.signature
        values: dict[Node, Array] = {}
        for batch in _batches(nodes):
            graph = Graph({str(place): node for place, node in enumerate(batch)})
            _, executor = self._engine.compile(graph, dataclasses.replace(signature, reads={}))
            values.update(zip(batch, executor.run(self._feeds, signature.examples()).values()))
        return values

    def _walk(
        self, roots: Sequence[Node], known: Mapping[Node, Array], fetched: Mapping[Node, Array], inside: bool
    ) -> None:
        """Raises at the first fault. `inside` is true among the tensors of one kernel."""

        def observe(node: Node, operands: Sequence[Array], wanted: Array) -> Array:
            if node.is_constant or not isinstance(wanted, np.ndarray):
                return wanted
            self._follow_not_finite(node, operands, wanted)
            if node not in fetched:
                return wanted
            self._compared.add(node)
            if self._differs(fetched[node], wanted):
                self._blame(node, wanted, {**known, **fetched}, inside)
            # Infinity has its uses, as in a mask. It counts once it reaches an output or turns NaN.
            elif node in self._origins and (node in self._roots or np.isnan(wanted).any()):
                raise self._origins[node]
            return fetched[node]

        evaluate(roots, known, observe)

    def _follow_not_finite(self, node: Node, operands: Sequence[Array], value: Array) -> None:
        if value.dtype.kind == "f" and not np.isfinite(value).all():
            inherited = next((self._origins[x] for x in node.inputs if x in self._origins), None)
            if origin := inherited or _turns_bad(node, operands, value):
                self._origins[node] = origin

    def _differs(self, got: Array, wanted: Array) -> bool:
        return bool(_errors(got, wanted).max(initial=0) > self._tolerance)

    def _blame(self, node: Node, wanted: Array, values: Mapping[Node, Array], inside: bool) -> None:
        """Raises, unless the difference is one that rounding explains."""
        got, before = values[node], {other: value for other, value in values.items() if other is not node}
        members = [x for x in ancestors([node], lambda x: x in before or x.is_constant) if x not in before]
        wrong = _errors(got, wanted) > self._tolerance
        inner = [] if inside else [other for other in self._named if other in members]
        if len(inner) > 1:
            apart = self._fetch(inner)
            self._walk([node], before, apart, inside=True)
            wrong = _errors(got, apart[node]) > self._tolerance
        # A node that was given the GPU's own operands has no rounding to blame.
        rounded = [
            x for x in members if not x.is_constant and any(not (y in before or y.is_constant) for y in x.inputs)
        ]
        if not wrong.any() or (any(map(_can_jump, rounded)) and wrong.sum() <= max(2, _TIPPED_SHARE * wrong.size)):
            self._tipped += node.sources or ()
            return
        fused = " It is right when it is not fused with the nodes before it." if len(inner) > 1 else ""
        raise _difference(node, got, wanted, self._tolerance, fused)

    def _check_outputs(self, fetched: Mapping[Node, Array], errors: Mapping[str, float]) -> None:
        """The run itself must agree with NumPy, or else with the runs that were followed."""
        for name, got in self._results.items():
            node = self._trace.graph.outputs[name]
            if errors[name] > self._tolerance and node in fetched and self._differs(got, fetched[node]):
                remark = " It is right when the tensors before it are kept."
                remark += " Rounding may have tipped a choice." * bool(self._tipped)
                raise _difference(node, got, fetched[node], self._tolerance, remark)


def _batches(nodes: Collection[Node]) -> Iterator[list[Node]]:
    batch: list[Node] = []
    for node in nodes:
        if batch and 4 * sum(example(x.size) for x in (*batch, node)) > _FETCHED_AT_ONCE:
            yield batch
            batch = []
        batch.append(node)
    if batch:
        yield batch


def _turns_bad(node: Node, operands: Sequence[Array], value: Array) -> _FaultError | None:
    """None where infinity comes from a constant."""
    floats = [x for x in operands if isinstance(x, np.ndarray) and x.dtype.kind == "f"]
    ending = "on the GPU and on NumPy alike, so the cause lies in the model or its inputs."
    if np.isnan(value).any():
        return _FaultError(node, "nan", f"is the first to turn NaN, in {_part(np.isnan(value))}, {ending}")
    if not node.is_a(ir.Pad) and all(np.isfinite(x).all() for x in floats):
        return _FaultError(node, "infinite", f"is the first to turn infinite, in {_part(np.isinf(value))}, {ending}")
    return None


def _part(marked: Array) -> str:
    return f"{int(marked.sum()):,} of {counted(marked.size, 'element')}"


def _difference(node: Node, got: Array, wanted: Array, tolerance: float, remark: str) -> _FaultError:
    if got.shape != wanted.shape:
        shapes = f"{shape_text(got.shape)} on the GPU, and {shape_text(wanted.shape)} on NumPy"
        return _FaultError(node, "differs", f"is the first that differs: its shape is {shapes}.{remark}")
    errors = _errors(got, wanted)
    worst = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
    kind: Literal["differs", "nan", "infinite"] = "differs"
    if got.dtype.kind == "f" and not np.isfinite(got[worst]):
        kind = "nan" if np.isnan(got[worst]) else "infinite"
    what = (
        f"is the first that differs, in {_part(errors > tolerance)} of shape {shape_text(got.shape)}. "
        f"At {list(worst)} the GPU gives {got[worst]!s}, and NumPy {wanted[worst]!s}.{remark}"
    )
    return _FaultError(node, kind, what)
