"""Turns nodes into programs, and notes all that anygpu lacks on the way."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from anygpu import limits
from anygpu.errors import ModelError, UnsupportedError, quoted
from anygpu.frontends.program import Program, Step
from anygpu.frontends.reading import first_few
from anygpu.frontends.tfjs import control
from anygpu.frontends.tfjs.dilation import as_dilated
from anygpu.frontends.tfjs.flow import Branch, Flow, Loop
from anygpu.frontends.tfjs.graph import ARGUMENT, Edge, Function, NodeDef, NodeDefs, in_order, parse_function
from anygpu.frontends.tfjs.operators.noise import noise_key
from anygpu.frontends.tfjs.program import step_of, traced
from anygpu.frontends.tfjs.registry import OPERATORS, REFUSED, TfjsOperator
from anygpu.frontends.tfjs.values import Value
from anygpu.frontends.tfjs.weights import Weights
from anygpu.graph import ir
from anygpu.graph.dtypes import INT32
from anygpu.graph.ir.noise import NOISE

# The state that random operators read.
RUN_COUNT = Edge(NOISE)


class Builder:
    def __init__(self, weights: Weights, library: Sequence[Mapping[str, Any]]) -> None:
        self.operators: Counter[str] = Counter()
        self._weights = weights
        self._library = {entry["signature"]["name"]: entry for entry in library}
        self._refusals: dict[str, dict[str, None]] = defaultdict(dict)
        self._calling: list[str] = []
        self._functions: dict[str, tuple[Function, Program[Edge]]] = {}
        self._random_nodes = itertools.count()

    def program(self, nodes: NodeDefs, outputs: Sequence[Edge]) -> Program[Edge]:
        flow = Flow(nodes, outputs)
        self.operators.update(nodes[name].op for name in flow.needed if nodes[name].op != ARGUMENT)
        limits.require_nodes(self.operators.total())
        for name in flow.needed:
            if nodes[name].op == "Merge" and len(nodes[name].inputs) > 2:
                self.refuse("Merge of more than two inputs", name)
        for edge in outputs:
            if flow.place(edge.node).frames:
                self.refuse("an output from inside a loop", edge.node)
        return self._region(flow, outputs, lambda name: not flow.place(name).frames)

    def refuse(self, lack: str, name: str) -> None:
        self._refusals[lack][name] = None

    def unsupported(self) -> tuple[str, ...]:
        refusals = self._refusals.items()
        return tuple(f"{lack} (node{'s' * (len(names) > 1)} {first_few(names)})" for lack, names in refusals)

    def _region(self, flow: Flow, outputs: Sequence[Edge], inside: Callable[[str], bool]) -> Program[Edge]:
        """The steps for the nodes that are `inside`. What they need of the others is read."""
        weights: dict[Edge, Value] = {}
        steps: dict[str, Step[Edge]] = {}
        reads: dict[Edge, None] = {}

        def makers(edges: Sequence[Edge]) -> list[str]:
            names = []
            for edge in edges:
                op = "Placeholder" if edge == RUN_COUNT else flow.nodes[edge.node].op
                if op == "Const":
                    weights[Edge(edge.node)] = self._constant(edge.node)
                elif op in ("Placeholder", ARGUMENT) or not inside(edge.node):
                    reads[edge] = None
                elif (owner := flow.owners.get(edge.node)) is not None:
                    names.append((owner.merges if isinstance(owner, Branch) else owner.exits)[0].name)
                else:
                    names.append(edge.node)
            return names

        def needs(name: str) -> list[str]:
            steps[name] = self._step(flow, flow.nodes[name])
            return makers([edge for edge in steps[name].inputs if isinstance(edge, Edge)])

        sources = [flow.source(edge) for edge in outputs]
        order = in_order(makers(sources), needs)
        return Program(list(reads), weights, [steps[name] for name in order], sources)

    def _constant(self, name: str) -> Value:
        try:
            return self._weights[name]
        except UnsupportedError as lack:
            self.refuse(str(lack), name)
            return ir.constant(0)

    def _step(self, flow: Flow, node: NodeDef) -> Step[Edge]:
        owner = flow.owners.get(node.name)
        if isinstance(owner, Branch):
            return self._branch(flow, owner)
        if isinstance(owner, Loop):
            return self._loop(flow, owner)
        inputs = [flow.source(edge) for edge in node.inputs]
        if node.op in ("If", "StatelessIf"):
            return self._if(node, inputs)
        if node.op in ("While", "StatelessWhile"):
            return self._while(node, inputs)
        if node.op == "NoOp":
            return step_of(node, (), lambda _: [ir.as_tensor(1.0)])
        if (dilated := as_dilated(flow, node)) is not None:
            return dilated
        try:
            if (operator := OPERATORS.find(node.op)) is None:
                if node.op in OPERATORS:
                    raise ModelError(f"{node} is read in a way that fits no branch or loop.")
                name = node.op if node.op.isidentifier() else quoted(node.op)
                raise UnsupportedError(f"{name}, as {REFUSED[name]}" if name in REFUSED else name)
            return self._call(node, operator, inputs)
        except UnsupportedError as lack:
            self.refuse(str(lack), node.name)
            return step_of(node, inputs, list)

    def _call(self, node: NodeDef, operator: TfjsOperator, inputs: list[Edge]) -> Step[Edge]:
        keywords = operator.bind(node)
        if "noise" not in operator.attributes:
            return step_of(node, inputs, lambda values: operator.apply(values, keywords))
        salt = next(self._random_nodes)
        return step_of(
            node,
            [*inputs, RUN_COUNT],
            lambda values: operator.apply(values[:-1], keywords | {"noise": noise_key(values[-1], salt)}),
        )

    def _branch(self, flow: Flow, branch: Branch) -> Step[Edge]:
        def side(outcome: bool) -> Program[Edge]:
            inside = (branch.predicate, outcome)
            program = self._region(flow, branch.sides[outcome], lambda name: inside in flow.place(name).outcomes)
            # A Merge's second output says which of its inputs arrived.
            which = {
                Edge(merge.name, 1): ir.constant(merge.inputs.index(edge), INT32)
                for merge, edge in zip(branch.merges, branch.sides[outcome])
                if Edge(merge.name, 1) in flow.read
            }
            return Program(program.reads, {**program.weights, **which}, program.steps, [*program.outputs, *which])

        then, otherwise = side(True), side(False)
        reads = list(dict.fromkeys([*then.reads, *otherwise.reads]))

        def trace(values: list[Value]) -> list[Value]:
            given = dict(zip(reads, values[1:]))
            return control.branch(values[0], lambda: traced(then, given), lambda: traced(otherwise, given), values)

        outputs = [*(Edge(merge.name) for merge in branch.merges), *then.outputs[len(branch.merges) :]]
        return step_of(branch.merges[0], [flow.source(branch.predicate), *reads], trace, outputs)

    def _loop(self, flow: Flow, loop: Loop) -> Step[Edge]:
        def inside(name: str) -> bool:
            return flow.place(name).frames == loop.frames and Edge(name) not in loop.variables

        ends = [flow.source(node.inputs[0]) for node in loop.exits]
        if loop.predicate is None or not set(ends) <= set(loop.variables):
            raise ModelError(f"{loop.exits[0]} does not end a loop of Enter, Merge, LoopCond and Switch.")
        condition, body = self._region(flow, [loop.predicate], inside), self._region(flow, loop.following, inside)
        reads = [edge for edge in dict.fromkeys([*condition.reads, *body.reads]) if edge not in loop.variables]
        iterate = self._iteration(loop.exits[0], condition, loop.variables, body, loop.variables)

        def trace(values: list[Value]) -> list[Value]:
            final = iterate(values[len(reads) :], dict(zip(reads, values)))
            return [final[loop.variables.index(edge)] for edge in ends]

        inputs = [*reads, *map(flow.source, loop.first)]
        return step_of(loop.exits[0], inputs, trace, [Edge(node.name) for node in loop.exits])

    def _iteration(
        self,
        node: NodeDef,
        condition: Program[Edge],
        tested: Sequence[Edge],
        body: Program[Edge],
        carried: Sequence[Edge],
    ) -> Callable[[list[Value], dict[Edge, Value]], list[Value]]:
        """A function from the first state to the last. `tested` and `carried` are the two programs' names for it."""
        if RUN_COUNT in (*condition.reads, *body.reads):
            self.refuse("random numbers inside a loop", node.name)
        # What the body only hands on stays outside the loop, where a constant remains one.
        changing = [position for position, edge in enumerate(carried) if body.outputs[position] != edge]

        def iterate(first: list[Value], outer: dict[Edge, Value]) -> list[Value]:
            def whole(state: list[Value]) -> list[Value]:
                return list((dict(enumerate(first)) | dict(zip(changing, state))).values())

            def trip(state: list[Value]) -> list[Value]:
                results = traced(body, outer | dict(zip(carried, whole(state))))
                return [results[position] for position in changing]

            def goes_on(state: list[Value]) -> Value:
                return traced(condition, outer | dict(zip(tested, whole(state))))[0]

            return whole(control.loop(goes_on, trip, [first[position] for position in changing]))

        return iterate

    def _function(self, node: NodeDef, attribute: str, argument_count: int) -> tuple[Function, Program[Edge]]:
        name = str(node.attributes.get(attribute))
        if name not in self._library:
            raise ModelError(f"{node} has {attribute} {quoted(name)}, which is not in the model's library.")
        if name in self._calling:
            raise UnsupportedError(f"function {quoted(name)} calls itself, which is unsupported.")
        limits.require_nesting(len(self._calling) + 1)
        function, program = self._functions.get(name) or (parse_function(self._library[name]), None)
        if len(function.arguments) != argument_count:
            raise ModelError(f"{node} gives {argument_count} arguments, but {quoted(name)} takes another number.")
        if program is None:
            self._calling.append(name)
            program = self.program(function.nodes, function.results)
            self._calling.pop()
            # Each call of a function that draws random numbers draws its own.
            if RUN_COUNT not in program.reads:
                self._functions[name] = function, program
        return function, program

    def _if(self, node: NodeDef, inputs: list[Edge]) -> Step[Edge]:
        sides = [self._function(node, name, len(inputs) - 1) for name in ("then_branch", "else_branch")]
        if len(sides[0][0].results) != len(sides[1][0].results):
            raise ModelError(f"the branches of {node} differ in their number of results.")
        noise = [RUN_COUNT] if any(RUN_COUNT in program.reads for _, program in sides) else []

        def trace(values: list[Value]) -> list[Value]:
            def side(function: Function, program: Program[Edge]) -> Callable[[], list[Value]]:
                return lambda: traced(program, dict(zip([*function.arguments, *noise], values[1:])))

            return control.branch(values[0], side(*sides[0]), side(*sides[1]), values)

        return step_of(node, [*inputs, *noise], trace)

    def _while(self, node: NodeDef, inputs: list[Edge]) -> Step[Edge]:
        (test, condition), (trip, body) = (self._function(node, name, len(inputs)) for name in ("cond", "body"))
        if len(test.results) != 1 or len(trip.results) != len(inputs):
            raise ModelError(f"{node} needs one result from its condition, and {len(inputs)} from its body.")
        iterate = self._iteration(node, condition, test.arguments, body, trip.arguments)
        return step_of(node, inputs, lambda values: iterate(values, {}))
