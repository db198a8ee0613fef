"""The layers that architectures share. Each holds its weights, and builds its nodes when it is called."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from anygpu.errors import InputError
from anygpu.frontends.language.rope import Rope
from anygpu.frontends.source import IS_LONG
from anygpu.graph import Node, attribute, ir
from anygpu.graph.expr import Dim

Layer = Callable[[Node], Node]


def cache_names(when: str, layer: int) -> tuple[str, str]:
    return f"{when}.{layer}.key", f"{when}.{layer}.value"


def named(x: Node, name: str) -> Node:
    """Profiles and errors call the nodes that are new by this name."""
    attribute([x], [name])
    return x


@dataclass
class Trace:
    """One trace's inputs and outputs, and the angles and masks that its layers share."""

    inputs: Mapping[str, Node]
    outputs: dict[str, Node] = field(default_factory=dict)
    _angles: dict[Rope, tuple[Node, Node]] = field(default_factory=dict)
    _masks: dict[int | None, list[Node]] = field(default_factory=dict)

    @property
    def length(self) -> Dim:
        return self.inputs["input_ids"].shape[1]

    @property
    def past(self) -> Dim:
        return self.inputs["past_key_values.0.key"].shape[2]

    def angles(self, rope: Rope) -> tuple[Node, Node]:
        if rope not in self._angles:
            self._angles[rope] = rope.angles(
                self.inputs["position_ids"], self.past + self.length, self.inputs.get(IS_LONG)
            )
            attribute(self._angles[rope], ["rotary_emb"])
        return self._angles[rope]

    def masks(self, window: int | None) -> list[Node]:
        """A window counts the query's own position."""
        if window not in self._masks:
            behind = -1 if window is None else window - 1
            self._masks[window] = ir.causal_masks(self.length, self.past + self.length, self.past, behind)
            attribute(self._masks[window], ["causal_mask"])
        return self._masks[window]

    def extended(self, layer: int, key: Node, value: Node) -> list[Node]:
        """The past keys and values with the new ones, which are outputs too."""
        for past, present, new in zip(
            cache_names("past_key_values", layer), cache_names("present", layer), (key, value)
        ):
            if (held := self.inputs[past]).shape[2] != self.past:
                raise InputError(f'input "{past}" has {held.shape[2]} positions, but the first cache has {self.past}.')
            self.outputs[present] = named(ir.concat([held, new], 2), present)
        return [self.outputs[present] for present in cache_names("present", layer)]


@dataclass(frozen=True)
class Linear:
    name: str
    weights: Node
    bias: Node | None = None

    def __call__(self, x: Node) -> Node:
        y = ir.matmul(x, ir.transpose(self.weights))
        return named(y if self.bias is None else y + self.bias, self.name)


@dataclass(frozen=True)
class Norm:
    name: str
    weights: Node
    epsilon: float

    def __call__(self, x: Node) -> Node:
        return named(ir.normalize(x, -1, self.epsilon, centred=False) * self.weights, self.name)


@dataclass(frozen=True)
class Attention:
    layer: int
    heads: int
    key_heads: int
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    rope: Rope
    interleaved: bool
    window: int | None
    scale: float | None
    query_norm: Norm | None
    key_norm: Norm | None

    def __call__(self, x: Node, trace: Trace) -> Node:
        name, (cos, sin) = f"layers.{self.layer}.self_attn", trace.angles(self.rope)

        def turned(y: Node, heads: int, norm: Norm | None) -> Node:
            y = ir.split_heads(y, heads)
            y = ir.rotary_embedding(norm(y) if norm else y, cos, sin, self.rope.width, self.interleaved)
            return named(y, f"{name}.rotary")

        query = turned(self.query(x), self.heads, self.query_norm)
        key = turned(self.key(x), self.key_heads, self.key_norm)
        key, value = trace.extended(self.layer, key, ir.split_heads(self.value(x), self.key_heads))
        y = ir.grouped_attention(query, key, value, self.scale, trace.masks(self.window))
        return self.output(named(ir.join_heads(y), name))


@dataclass(frozen=True)
class FeedForward:
    name: str
    gate: Linear
    up: Linear
    down: Linear
    activation: Layer

    def __call__(self, x: Node) -> Node:
        return self.down(named(self.activation(self.gate(x)) * self.up(x), self.name))


@dataclass(frozen=True)
class Experts:
    """Each token goes through the `chosen` experts that the router scores highest."""

    name: str
    router: Linear
    gate: Node
    up: Node
    down: Node
    activation: Layer
    chosen: int
    shares_add_to_one: bool

    def __call__(self, x: Node) -> Node:
        scores = self.router(x)
        best, experts = ir.topk(scores if self.shares_add_to_one else ir.softmax(scores), self.chosen)
        shares = named(ir.softmax(best) if self.shares_add_to_one else best, f"{self.name}.routing")
        gate, up = (ir.expert_product(x[..., None, :], weights, experts) for weights in (self.gate, self.up))
        y = ir.expert_product(self.activation(gate) * up, self.down, experts)
        return named(ir.reduce("sum", y * shares[..., None], -2), f"{self.name}.experts")


@dataclass(frozen=True)
class Block:
    attention_norm: Norm
    attention: Attention
    feed_forward_norm: Norm
    feed_forward: Layer
    after_attention: Norm | None = None
    after_feed_forward: Norm | None = None

    def __call__(self, x: Node, trace: Trace) -> Node:
        name = f"layers.{self.attention.layer}"
        y = self.attention(self.attention_norm(x), trace)
        x = named(x + (self.after_attention(y) if self.after_attention else y), name)
        y = self.feed_forward(self.feed_forward_norm(x))
        return named(x + (self.after_feed_forward(y) if self.after_feed_forward else y), name)


@dataclass(frozen=True)
class Transformer:
    embedding: Node
    blocks: Sequence[Block]
    norm: Norm
    head: Linear
    embedding_scale: float | None
    logit_cap: float | None

    def __call__(self, inputs: Mapping[str, Node]) -> dict[str, Node]:
        tokens, positions, trace = inputs["input_ids"], inputs["position_ids"], Trace(inputs)
        if positions.shape[1] != tokens.shape[1]:
            raise InputError(f'input "position_ids" has shape {positions.shape}, but "input_ids" has {tokens.shape}.')
        x = ir.take(self.embedding, tokens)
        x = named(x * self.embedding_scale if self.embedding_scale else x, "embed_tokens")
        for block in self.blocks:
            x = block(x, trace)
        logits = self.head(self.norm(x))
        if self.logit_cap:
            logits = named(self.logit_cap * ir.elementwise("tanh", logits / self.logit_cap), self.head.name)
        return {"logits": logits, **trace.outputs}
