"""One step of decoding as a model of its own: tokens in, the next ones out, and the caches as its state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from anygpu.api.decoding.caches import Cache
from anygpu.compiler.passes.rewrite import replace
from anygpu.errors import InputError, quoted
from anygpu.frontends import Source, TensorInfo
from anygpu.graph import Graph, Node, attribute, ir
from anygpu.graph.dtypes import BOOL, FLOAT32, INT32, INT64
from anygpu.graph.expr import Dim, Int, same_shape, walk
from anygpu.graph.ir import noise
from anygpu.graph.names import PrivateName

TOKENS, NEW_MASK, DRAW, NEXT = map(PrivateName, ("tokens", "mask", "draw", "next"))
MASK = "attention_mask"
# The inputs that follow from the tokens so far.
DERIVED = (MASK, "position_ids", "cache_position", "use_cache_branch")


@dataclass(frozen=True)
class Picking:
    temperature: float
    top_k: int
    suppress: tuple[int, ...]


@dataclass(eq=False)
class Step(Source):
    """Its state is the caches, the mask, the model's own state, and the inputs that hold for the whole sequence."""

    model: Source
    tokens: TensorInfo
    logits: str
    caches: Sequence[Cache]
    picking: Picking

    def trace(self, inputs: Mapping[str, Node]) -> dict[str, Node]:
        tokens = inputs[TOKENS]
        state = {name: inputs[name] for name in self.state}
        feeds = {name: x for name, x in state.items() if name != MASK} | {self.tokens.name: tokens}
        for cache in self.caches:
            stored = state[cache.past.name]
            feeds[cache.past.name] = cache.empty(tokens.shape[0]) if stored.size == 0 else cache.viewed(stored)
        feeds |= self._derived(inputs, state)
        attribute(feeds.values(), [])
        results = self.model.trace(feeds)
        state |= {name: results[name] for name in self.model.state}

        appended: dict[Node, tuple[Cache, Node]] = {}
        for cache in self.caches:
            name, present = cache.past.name, results[cache.output]
            # An encoder's keys and values come out once, and are then passed on or left empty.
            if present is not feeds[name] and present.size != 0:
                state[name] = cache.stored(present)
                if _appends(present, feeds[name], cache, inputs):
                    appended[present], state[name] = (cache, inputs[name]), present
        graph = Graph({**state, NEXT: self._picked(results[self.logits], inputs.get(DRAW))})
        grown: dict[str, Node] = {}

        def in_place(node: Node, replaced: Mapping[Node, Node]) -> Node | None:
            if node not in appended:
                return None
            cache, stored = appended[node]
            grown[cache.past.name] = ir.append(stored, cache.stored(replaced[node.inputs[1]]))
            attribute([view := cache.viewed(grown[cache.past.name])], node.sources or ())
            return view

        outputs = replace(graph, in_place).outputs | grown
        attribute(outputs.values(), ["the next token"])
        return outputs

    def _derived(self, inputs: Mapping[str, Node], state: dict[str, Node]) -> dict[str, Node]:
        """Also brings the mask in `state` up to date."""
        batch, count = inputs[TOKENS].shape
        before: Dim = inputs[MASK if MASK in state else self.caches[0].past.name].shape[1]
        places = ir.iota(count) + before
        derived = {"cache_position": places, "position_ids": ir.broadcast_to(places, (batch, count))}
        derived["use_cache_branch"] = ir.constant([before != 0], BOOL)
        if MASK in state:
            more = ir.cast(ir.transpose(inputs[NEW_MASK])[None], INT32)
            state[MASK] = more if before == 0 else ir.append(state[MASK], more)
            mask = derived[MASK] = ir.transpose(state[MASK][0])
            # Padding takes no position.
            derived["position_ids"] = ir.maximum(ir.scan("sum", mask, 1)[:, before:] - 1, 0)
        wanted = [info for info in self.model.inputs if info.name in derived]
        return {info.name: ir.cast(derived[info.name], INT64 if info.dtype is None else info.dtype) for info in wanted}

    def _picked(self, logits: Node, draw: Node | None) -> Node:
        if logits.ndim not in (2, 3):
            raise InputError(f"output {quoted(self.logits)} has shape {logits.shape}, and not (batch, tokens, words).")
        scores, picking = ir.cast(logits[:, -1] if logits.ndim == 3 else logits, FLOAT32), self.picking
        words = int(scores.shape[-1])
        if picking.suppress:
            if not 0 <= min(picking.suppress) <= max(picking.suppress) < words:
                raise InputError(f"suppress names a token outside the model's {words:,}.")
            scores = ir.where(ir.constant(np.isin(np.arange(words), picking.suppress)), -np.inf, scores)
        if draw is None:
            return ir.arg_reduce("max", scores, -1)
        best = None
        if 0 < picking.top_k < words:
            scores, best = ir.topk(scores, picking.top_k)
        # The largest score after Gumbel noise is a draw from the softmax, and needs no running sum.
        gumbel = -ir.elementwise("log", -ir.elementwise("log", noise.uniform(scores.shape, draw)))
        chosen = ir.arg_reduce("max", scores / picking.temperature + gumbel, -1, keepdims=True)
        return (chosen if best is None else ir.take_along_axis(best, chosen, -1, trusted=True))[:, 0]


def _appends(present: Node, past: Node, cache: Cache, inputs: Mapping[str, Node]) -> bool:
    """Whether `present` is `past` and more, of a size that the inputs tell before the run."""
    if not present.is_a(ir.Concat) or ir.Concat.of(present).axis != cache.axis or present.inputs[:-1] != (past,):
        return False
    known, needed = (
        {part for part in walk(size for x in side for size in x.shape if isinstance(size, Int)) if part.op == "symbol"}
        for side in (inputs.values(), [present])
    )
    return needed <= known and same_shape(present.shape[: cache.axis], past.shape[: cache.axis])
