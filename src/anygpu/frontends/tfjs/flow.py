"""Recovers branches and loops from TensorFlow 1's dataflow.

There, a Switch sends its data down one of two outputs, a Merge takes whichever input arrives, and a loop is a cycle
of Enter, Merge, Switch and NextIteration inside a named frame. So each node gets a place: the frames around it, and the
outcomes of the predicates under which it runs.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from anygpu import limits
from anygpu.errors import ModelError
from anygpu.frontends.tfjs.graph import Edge, NodeDef, NodeDefs, in_order

# These hand on their first input. Once places are known, nothing else about them matters.
_TRANSPARENT = frozenset({"Identity", "Enter", "LoopCond", "NextIteration", "Switch"})

Outcome = tuple[Edge, bool]
Frames = tuple[str, ...]


@dataclass(frozen=True)
class Place:
    frames: Frames = ()
    outcomes: frozenset[Outcome] = frozenset()
    # For each predicate, how many branches on it have come before. Those that follow one another cannot be joined.
    joins: dict[Edge, int] = field(default_factory=dict)


@dataclass
class Branch:
    """Merges that choose between their inputs on one predicate."""

    predicate: Edge
    merges: list[NodeDef] = field(default_factory=list)
    sides: dict[bool, list[Edge]] = field(default_factory=lambda: {True: [], False: []})


@dataclass
class Loop:
    frames: Frames
    predicate: Edge | None = None
    variables: list[Edge] = field(default_factory=list)
    first: list[Edge] = field(default_factory=list)
    following: list[Edge] = field(default_factory=list)
    exits: list[NodeDef] = field(default_factory=list)


class Flow:
    """The branches and loops that `outputs` need."""

    def __init__(self, nodes: NodeDefs, outputs: Sequence[Edge]) -> None:
        self.nodes = nodes
        self.needed = self._needed(outputs)
        self.read = {*outputs, *(edge for name in self.needed for edge in nodes[name].inputs)}
        self._places: dict[str, Place] = {}
        self._choices: dict[str, Outcome] = {}
        for name in in_order(self.needed, self._earlier):
            place = self._places[name] = self._place_of(nodes[name])
            limits.require_nesting(max(len(place.frames), len(place.outcomes)))
        # The branch or the loop that gives each Merge or Exit its value.
        self.owners: dict[str, Branch | Loop] = {}
        self._gather()

    def source(self, edge: Edge) -> Edge:
        """Where an edge's value is really made."""
        while True:
            node = self.nodes[edge.node]
            first_always_arrives = node.op == "Merge" and node.name not in self._choices and not self._repeats(node)
            if not (node.op in _TRANSPARENT or first_always_arrives) or edge.port > (node.op == "Switch"):
                return edge
            edge = node.inputs[0]

    def place(self, name: str) -> Place:
        return self._places[name]

    def _needed(self, outputs: Iterable[Edge]) -> dict[str, None]:
        needed: dict[str, None] = {}
        stack = [edge.node for edge in outputs]
        while stack:
            if (name := stack.pop()) not in needed:
                needed[name] = None
                stack += [edge.node for edge in self.nodes[name].inputs]
        return needed

    def _repeats(self, node: NodeDef) -> bool:
        return node.op == "Merge" and any(self.nodes[edge.node].op == "NextIteration" for edge in node.inputs)

    def _forward_inputs(self, node: NodeDef) -> list[Edge]:
        return [edge for edge in node.inputs if node.op != "Merge" or self.nodes[edge.node].op != "NextIteration"]

    def _earlier(self, name: str) -> list[str]:
        node = self.nodes[name]
        inputs = self._forward_inputs(node)
        if len(inputs) < (2 if node.op == "Switch" else node.op in _TRANSPARENT or node.op in ("Merge", "Exit")):
            raise ModelError(f"{node} has too few inputs.")
        return [*(edge.node for edge in inputs), *node.after]

    def _ends_loop(self, switch: NodeDef) -> bool:
        return self.nodes[switch.inputs[1].node].op == "LoopCond"

    def _outcomes(self, edge: Edge) -> frozenset[Outcome]:
        node, outcomes = self.nodes[edge.node], self._places[edge.node].outcomes
        if node.op != "Switch" or self._ends_loop(node):
            return outcomes
        predicate = node.inputs[1]
        while self.nodes[predicate.node].op == "Identity":
            predicate = self.nodes[predicate.node].inputs[0]
        return outcomes | {(predicate, bool(edge.port))}

    def _place_of(self, node: NodeDef) -> Place:
        earlier = [self._places[name] for name in self._earlier(node.name)]
        frames = max((place.frames for place in earlier), key=len, default=())
        if node.op == "Enter":
            frames = (*frames, str(node.attributes.get("frame_name")))
        elif node.op == "Exit":
            frames = frames[:-1]
        joins = {key: max(other.joins.get(key, 0) for other in earlier) for place in earlier for key in place.joins}
        arriving = [self._outcomes(edge) for edge in self._forward_inputs(node)]
        if node.op != "Merge":
            controls = [self._places[name].outcomes for name in node.after]
            return Place(frames, frozenset[Outcome]().union(*arriving, *controls), joins)
        if own := arriving[0] - arriving[-1]:
            opposed = {(predicate, side) for predicate, side in own if (predicate, not side) in arriving[-1]}
            predicate, _ = self._choices[node.name] = min(opposed or own)
            joins[predicate] = joins.get(predicate, 0) + 1
        return Place(frames, frozenset.intersection(*arriving), joins)

    def _gather(self) -> None:
        branches: dict[object, Branch] = {}
        members: dict[Frames, list[NodeDef]] = defaultdict(list)
        for name in self.needed:
            node, place = self.nodes[name], self._places[name]
            if name in self._choices:
                predicate, side = self._choices[name]
                key = (predicate, place.frames, place.outcomes, place.joins[predicate])
                branch = self.owners[name] = branches.setdefault(key, Branch(predicate))
                branch.merges.append(node)
                branch.sides[side].append(node.inputs[0])
                branch.sides[not side].append(node.inputs[-1])
            elif node.op == "Exit":
                members[self._places[node.inputs[0].node].frames].append(node)
            elif node.op == "LoopCond" or self._repeats(node):
                members[place.frames].append(node)
        for frames, nodes in members.items():
            loop = Loop(frames)
            for node in nodes:
                if node.op == "LoopCond":
                    loop.predicate = node.inputs[0]
                elif node.op == "Exit":
                    loop.exits.append(node)
                    self.owners[node.name] = loop
                else:
                    first = self._forward_inputs(node)[0]
                    loop.variables.append(Edge(node.name))
                    loop.first.append(first)
                    loop.following.append(next(edge for edge in node.inputs if edge != first))
