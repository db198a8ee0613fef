"""One step of decoding as a model of its own: tokens in, the next ones out, and the caches as its state."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from anygpu.api.decoding.caches import Cache
from anygpu.api.decoding.last_position import last_position
from anygpu.compiler.passes.rewrite import replace, updated
from anygpu.errors import InputError, quoted
from anygpu.frontends import Source, TensorInfo
from anygpu.frontends.source import IS_LONG
from anygpu.graph import Graph, Node, ancestors, attribute, ir
from anygpu.graph.dtypes import BOOL, FLOAT16, FLOAT32, INT32, INT64, DType, widened
from anygpu.graph.expr import Expr, Int, same_shape, walk
from anygpu.graph.names import PrivateName
from anygpu.graph.precision import Precision

TOKENS, NEW_MASK, SETTINGS, SEED = map(PrivateName, ("tokens", "mask", "settings", "draw"))
HISTORY, NEXT, LOGITS = map(PrivateName, ("history", "next", "all logits"))
MASK = "attention_mask"
# Kernels for a step are chosen for at least this many keys. They adapt to fewer.
TYPICAL_DEPTH = 4096
# The inputs that follow from the tokens so far.
DERIVED = (MASK, "position_ids", "cache_position", "use_cache_branch")


@dataclass(eq=False)
class Step(Source):
    """Its state is the tokens so far, their mask, the caches, the model's own state, and the inputs that last.

    `formats` has the dtype in which each part that grows lies on the GPU.
    """

    model: Source
    tokens: TensorInfo
    logits: str
    caches: Sequence[Cache]
    suppress: tuple[int, ...]
    formats: dict[str, DType] = field(default_factory=dict)

    def choose_formats(self, growing: Iterable[str], precision: Precision, has_f16: bool) -> dict[str, DType]:
        """Fills in `formats`. Gives the dtype of each part that it has taken in."""
        known = {cache.past.name: cache.past.dtype for cache in self.caches}
        dtypes = {name: dtype for name in growing if (dtype := known.get(name, INT32)) is not None}
        dtypes = {name: dtype for name, dtype in dtypes.items() if dtype in (FLOAT16, FLOAT32, INT32)}
        for name, dtype in dtypes.items():
            is_half = has_f16 and dtype != INT32 and FLOAT16 in (dtype, precision.activations)
            self.formats[name] = FLOAT16 if is_half else widened(dtype)
        return dtypes

    def trace(self, inputs: Mapping[str, Node]) -> dict[str, Node]:
        tokens = inputs[TOKENS]
        state = {name: inputs[name] for name in self.state}
        feeds = {name: x for name, x in state.items() if name not in (HISTORY, MASK)}
        feeds[self.tokens.name] = _typed(tokens, self.tokens)
        for cache in self.caches:
            stored = state[cache.past.name]
            feeds[cache.past.name] = cache.empty(tokens.shape[0]) if stored.size == 0 else cache.viewed(stored)
        state[HISTORY] = self._extended(HISTORY, state[HISTORY], tokens)
        feeds |= self._derived(inputs, state)
        if IS_LONG in inputs:
            feeds[IS_LONG] = inputs[IS_LONG]
        attribute(feeds.values(), [])
        results = self.model.trace(feeds)
        state |= {name: results[name] for name in self.model.state}

        # A cache grows in place only by a size that the inputs tell before the run.
        known = _symbols(inputs.values())
        # What the model gives for a cache, with that cache, what it holds, and whether the model has joined the two.
        appended: dict[Node, tuple[Cache, Node, bool]] = {}
        for cache in self.caches:
            name, present = cache.past.name, results[cache.output]
            # An encoder's keys and values come out once, and are then passed on or left empty.
            if present is feeds[name] or present.size == 0:
                continue
            state[name] = cache.stored(present)
            if present in appended or present.is_constant or not _symbols([present]) <= known:
                continue
            if name in self.formats and inputs[name].size == 0:
                appended[present] = cache, self._empty(name, state[name]), False
            elif _appends(present, feeds[name], cache):
                appended[present] = cache, inputs[name], True
        state |= {cache.past.name: present for present, (cache, *_) in appended.items()}
        grown: dict[str, Node] = {}

        def in_place(node: Node, replaced: Mapping[Node, Node]) -> Node | None:
            if node not in appended:
                return None
            cache, stored, is_joined = appended[node]
            more = replaced[node.inputs[1]] if is_joined else updated(node, replaced)
            grown[cache.past.name] = ir.append(stored, cache.stored(more))
            attribute([view := cache.viewed(grown[cache.past.name])], node.sources or ())
            return view

        outputs = replace(Graph({**state, LOGITS: results[self.logits]}), in_place).outputs | grown
        logits = outputs[LOGITS] = ir.cast(outputs[LOGITS], FLOAT32)
        if logits.ndim not in (2, 3):
            raise InputError(f"output {quoted(self.logits)} has shape {logits.shape}, and not (batch, tokens, words).")
        if logits.ndim == 3:
            needed = ancestors((outputs[name] for name in state), stop=lambda node: node.is_constant)
            logits = last_position(logits, set(needed))[:, 0]
        picked = ir.pick(self._allowed(logits), outputs[HISTORY][0], inputs[SETTINGS], inputs[SEED])
        outputs[NEXT] = picked[:, None]
        attribute(outputs.values(), ["the next token"])
        return outputs

    def _derived(self, inputs: Mapping[str, Node], state: dict[str, Node]) -> dict[str, Node]:
        """Also brings the mask in `state` up to date."""
        (batch, count), before = inputs[TOKENS].shape, inputs[HISTORY].shape[1]
        places = ir.iota(count) + before
        derived = {"cache_position": places, "position_ids": ir.broadcast_to(places, (batch, count))}
        derived["use_cache_branch"] = ir.constant([before != 0], BOOL)
        derived[MASK] = ir.full((batch, before + count), 1, INT32)
        if MASK in state:
            state[MASK] = self._extended(MASK, state[MASK], inputs[NEW_MASK])
            mask = derived[MASK] = ir.transpose(state[MASK][0])
            # Padding takes no position.
            derived["position_ids"] = ir.maximum(ir.scan("sum", mask, 1)[:, before:] - 1, 0)
        for info in self.model.inputs:
            if info.name == "position_ids" and len(info.shape or ()) == 3:
                # A model for pictures too counts time, rows and columns, which for text are all the same.
                derived[info.name] = ir.broadcast_to(derived[info.name], (3, batch, count))
        return {info.name: _typed(derived[info.name], info) for info in self.model.inputs if info.name in derived}

    def _extended(self, name: str, stored: Node, more: Node) -> Node:
        """From (1, positions, batch) and (batch, positions)."""
        turned = ir.transpose(more)[None]
        if stored.size != 0:
            return ir.append(stored, turned)
        return ir.append(self._empty(name, turned), turned) if name in self.formats else turned

    def _empty(self, name: str, more: Node) -> Node:
        """An input to append to. An empty one is otherwise a constant, which has no buffer."""
        return Node(ir.Input(name, ir.Pin(None), self.formats[name]), (), (1, 0, *more.shape[2:]), more.dtype)

    def _allowed(self, scores: Node) -> Node:
        if not self.suppress:
            return scores
        words = int(scores.shape[-1])
        if not 0 <= min(self.suppress) <= max(self.suppress) < words:
            raise InputError(f"suppress names a token outside the model's {words:,}.")
        return ir.where(ir.constant(np.isin(np.arange(words), self.suppress)), -np.inf, scores)


def _typed(x: Node, info: TensorInfo) -> Node:
    return ir.cast(x, INT64 if info.dtype is None else info.dtype)


def _appends(present: Node, past: Node, cache: Cache) -> bool:
    """Whether `present` is `past` and more."""
    if not present.is_a(ir.Concat) or ir.Concat.of(present).axis != cache.axis or present.inputs[:-1] != (past,):
        return False
    return same_shape(present.shape[: cache.axis], past.shape[: cache.axis])


def _symbols(nodes: Iterable[Node]) -> set[Expr]:
    return {
        part for part in walk(size for x in nodes for size in x.shape if isinstance(size, Int)) if part.op == "symbol"
    }
