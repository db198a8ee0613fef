"""Makes layers from a model's settings and weights, and checks that the two agree."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from anygpu.frontends.language.layers import Attention, Block, Experts, FeedForward, Layer, Linear, Norm, Transformer
from anygpu.frontends.language.rope import Rope, read_rope, rope_parameters
from anygpu.frontends.language.settings import Settings
from anygpu.frontends.language.weights import StoredTensor, Weights
from anygpu.graph import Node, ir

SLIDING, FULL = "sliding_attention", "full_attention"

_COMPARED_BYTES = 4096


def _silu(x: Node) -> Node:
    return x * ir.elementwise("sigmoid", x)


_tanh_gelu = functools.partial(ir.gelu, approximate=True)
_ACTIVATIONS: dict[str, Layer] = {
    "silu": _silu,
    "swish": _silu,
    "gelu": ir.gelu,
    "gelu_pytorch_tanh": _tanh_gelu,
    "gelu_new": _tanh_gelu,
}


class Parts:
    """`counts` has how many layers of each kind it has made."""

    def __init__(self, config: Settings, weights: Weights) -> None:
        self.config, self.weights, self.counts = config, weights, Counter[str]()
        self.width, self.heads = config.count("hidden_size"), config.count("num_attention_heads")
        self.key_heads = config.count("num_key_value_heads", self.heads)
        self.features = config.count("head_dim", max(self.width // self.heads, 1))
        self.vocabulary, self.context = config.count("vocab_size"), config.count("max_position_embeddings")
        self.layers = range(config.count("num_hidden_layers"))
        if self.heads % self.key_heads:
            raise config.invalid("num_key_value_heads", f"a divisor of the {self.heads} heads")
        # Sizes cost a damaged file nothing to declare, so tensors must bear them out before anything is made.
        weights.tensor(f"layers.{self.layers[-1]}.self_attn.o_proj.weight", self.width, self.heads * self.features)
        if len(self.layers) > len(weights.tensors):
            raise config.invalid("num_hidden_layers", f"less than the number of tensors, {len(weights.tensors)}")

    def rope(self, parameters: Settings | None = None) -> Rope:
        parameters = parameters or rope_parameters(self.config)
        if parameters.number("partial_rotary_factor", 1) != 1:
            parameters.refuse("partial_rotary_factor", "Only Phi-3 turns a part of each head.")
        return read_rope(parameters, self.config, self.features)

    def window(self) -> int | None:
        """One that is as long as the context hides nothing."""
        window = self.config.count("sliding_window", self.context)
        return window if window < self.context else None

    def sliding(self, by_default: Callable[[int], bool]) -> list[bool]:
        """Whether each layer has the window."""
        if not self.config.has("layer_types"):
            return list(map(by_default, self.layers))
        kinds = self.config.items("layer_types", str, len(self.layers))
        if unknown := set(kinds) - {SLIDING, FULL}:
            Settings({"layer_types": min(unknown)}, self.config.subject).refuse("layer_types")
        return [kind == SLIDING for kind in kinds]

    def norm(self, name: str, width: int | None = None, offset: float = 0) -> Norm:
        self.counts["RMSNorm"] += 1
        weights = self.weights.vector(f"{name}.weight", width or self.width)
        with np.errstate(invalid="ignore"):
            weights = weights + offset if offset and not self.weights.has_whole_norms else weights
        return Norm(name, ir.constant(weights), self.config.number("rms_norm_eps"))

    def linear(self, name: str, outputs: int, inputs: int, biased: bool = False) -> Linear:
        self.counts["Linear"] += 1
        weights = self.weights.tensor(f"{name}.weight", outputs, inputs).node()
        if biased and self.weights.has(f"{name}.bias"):
            return Linear(name, weights, ir.constant(self.weights.vector(f"{name}.bias", outputs)))
        return Linear(name, weights)

    def fused(self, name: str, sizes: Sequence[int]) -> list[Linear]:
        """Matrices that are stored as one. Apart, they give the graph that every other architecture has."""
        self.counts["Linear"] += len(sizes)
        tensor = self.weights.tensor(f"{name}.weight", sum(sizes), self.width)
        return [Linear(name, tensor.rows(sum(sizes[:at]), size).node()) for at, size in enumerate(sizes)]

    def attention(
        self,
        layer: int,
        rope: Rope,
        window: int | None = None,
        *,
        biased: bool = False,
        fused: bool = False,
        norm: Callable[[str, int], Norm] | None = None,
        scale: float | None = None,
    ) -> Attention:
        """`norm` makes the norms of each head's queries and keys."""
        self.counts["Attention"] += 1
        name = f"layers.{layer}.self_attn"
        sizes = [heads * self.features for heads in (self.heads, self.key_heads, self.key_heads)]
        if fused and self.weights.has(f"{name}.qkv_proj.weight"):
            query, key, value = self.fused(f"{name}.qkv_proj", sizes)
        else:
            query, key, value = (self.linear(f"{name}.{x}_proj", n, self.width, biased) for x, n in zip("qkv", sizes))
        return Attention(
            layer=layer,
            heads=self.heads,
            key_heads=self.key_heads,
            query=query,
            key=key,
            value=value,
            output=self.linear(f"{name}.o_proj", self.width, sizes[0], biased),
            rope=rope,
            interleaved=self.weights.interleaved,
            window=window,
            scale=scale,
            query_norm=norm(f"{name}.q_norm", self.features) if norm else None,
            key_norm=norm(f"{name}.k_norm", self.features) if norm else None,
        )

    def feed_forward(
        self, layer: int, *, biased: bool = False, fused: bool = False, activation: str = "hidden_act"
    ) -> FeedForward:
        """`activation` is the key that names it."""
        name, hidden = f"layers.{layer}.mlp", self.config.count("intermediate_size")
        if fused:
            gate, up = self.fused(f"{name}.gate_up_proj", [hidden, hidden])
        else:
            gate, up = (self.linear(f"{name}.{part}_proj", hidden, self.width, biased) for part in ("gate", "up"))
        down = self.linear(f"{name}.down_proj", self.width, hidden, biased)
        return FeedForward(name, gate, up, down, self._activation(activation))

    def experts(self, layer: int) -> Experts:
        self.counts["Experts"] += 1
        name, config, weights = f"layers.{layer}.mlp", self.config, self.weights
        count = config.count("num_local_experts", config.count("num_experts"))
        hidden, chosen = config.count("moe_intermediate_size"), config.count("num_experts_per_tok")
        if chosen > count:
            raise config.invalid("num_experts_per_tok", f"at most the {count} experts")
        router = self.linear(f"{name}.gate", count, self.width)

        def matrices(part: str, *shape: int) -> Node:
            if not weights.has(f"{name}.experts.0.{part}.weight"):
                return weights.tensor(f"{name}.experts.{part}", count, *shape).node()
            return weights.stacked([weights.tensor(f"{name}.experts.{n}.{part}.weight", *shape) for n in range(count)])

        if weights.has(f"{name}.experts.gate_up_proj"):
            both = weights.tensor(f"{name}.experts.gate_up_proj", count, 2 * hidden, self.width)
            gate, up = (weights.stacked([both.row(n).rows(at, hidden) for n in range(count)]) for at in (0, hidden))
        else:
            gate, up = matrices("gate_proj", hidden, self.width), matrices("up_proj", hidden, self.width)
        down, activation = matrices("down_proj", self.width, hidden), self._activation("hidden_act")
        return Experts(name, router, gate, up, down, activation, chosen, config.flag("norm_topk_prob"))

    def block(self, attention: Attention, feed_forward: Layer) -> Block:
        name = f"layers.{attention.layer}"
        first, second = self.norm(f"{name}.input_layernorm"), self.norm(f"{name}.post_attention_layernorm")
        return Block(first, attention, second, feed_forward)

    def transformer(
        self,
        blocks: Iterable[Block],
        norm: Norm | None = None,
        embedding_scale: float | None = None,
        logit_cap: float | None = None,
    ) -> Transformer:
        self.counts.update(["Embedding", "Linear"])
        names = ["embed_tokens.weight", "lm_head.weight"]
        if tied := self.config.flag("tie_word_embeddings"):
            # A tied matrix is saved under either name, or both.
            names = [name for name in names if self.weights.has(name)] or names
        tensors = [self.weights.tensor(name, self.vocabulary, self.width) for name in names]
        embedding = tensors[0].node()
        head = embedding if tied and _seem_equal(tensors[0], tensors[-1]) else tensors[-1].node()
        norm = norm or self.norm("norm")
        return Transformer(embedding, list(blocks), norm, Linear("lm_head", head), embedding_scale, logit_cap)

    def _activation(self, key: str) -> Layer:
        return _ACTIVATIONS[self.config.choice(key, _ACTIVATIONS, "silu")]


def _seem_equal(first: StoredTensor, second: StoredTensor) -> bool:
    """A head that was trained apart is sometimes saved with a config that still ties it. transformers keeps it."""
    if first is second or first.layout != second.layout:
        return first is second
    count = min(first.bytes, _COMPARED_BYTES)
    starts = (0, (first.bytes - count) // 2, first.bytes - count)
    return all(np.array_equal(first.span.read(start, count), second.span.read(start, count)) for start in starts)
