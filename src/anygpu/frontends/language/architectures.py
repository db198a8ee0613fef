"""One builder for each architecture, with the values that transformers gives to keys that config.json leaves out."""

import functools
import math
from collections.abc import Callable
from typing import Any

from anygpu.errors import UnsupportedError, quoted
from anygpu.frontends.language.layers import Block, Layer, Transformer
from anygpu.frontends.language.parts import FULL, SLIDING, Parts
from anygpu.frontends.language.rope import read_rope, rope_parameters
from anygpu.frontends.language.settings import Settings

Builder = Callable[[Parts], Transformer]

_BUILDERS: dict[str, tuple[Builder, dict[str, Any]]] = {}
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28, "num_key_value_heads": 32}


def architecture(*sizes: int, **defaults: Any) -> Callable[[Builder], Builder]:
    """The function is named after its `model_type`. `sizes` are the defaults of the keys in `_SIZES`."""

    def register(builder: Builder) -> Builder:
        _BUILDERS[builder.__name__] = builder, {"rms_norm_eps": 1e-6, **dict(zip(_SIZES, sizes)), **defaults}
        return builder

    return register


def builder_for(config: Settings) -> tuple[Builder, Settings]:
    """Also the settings of the text model, with their defaults."""
    for key in ("quantization_config", "quantization"):
        if config.values.get(key):
            method = config.section(key).text("quant_method", "bitsandbytes" if _is_bitsandbytes(config) else "MLX")
            raise UnsupportedError(
                f"{config.subject} says that the weights are quantised by {quoted(method)}, which anygpu does not "
                "support. Use the model's GGUF file, or its unquantised weights."
            )
    if (name := config.text("model_type")) not in (known := [*_BUILDERS, "gemma3"]):
        config.refuse("model_type", f"It has {', '.join(known)}. Other architectures may run as ONNX.")
    if name == "gemma3":
        tied = config.flag("tie_word_embeddings", True)
        name, config = "gemma3_text", config.section("text_config").over({"tie_word_embeddings": tied})
    builder, defaults = _BUILDERS[name]
    return builder, config.over(defaults)


def _is_bitsandbytes(config: Settings) -> bool:
    """Its oldest configs do not name it."""
    return config.section("quantization_config").has("load_in_8bit")


@architecture(32000, 4096, 11008, 32, 32, max_position_embeddings=2048)
def llama(parts: Parts) -> Transformer:
    return _llama(parts, [None for _ in parts.layers])


@architecture(32000, 4096, 14336, 32, 32, max_position_embeddings=131072, num_key_value_heads=8, sliding_window=4096)
def mistral(parts: Parts) -> Transformer:
    return _llama(parts, [parts.window() if slides else None for slides in parts.sliding(lambda n: True)])


def _llama(parts: Parts, windows: list[int | None]) -> Transformer:
    rope, config = parts.rope(), parts.config
    return parts.transformer(
        parts.block(
            parts.attention(n, rope, window, biased=config.flag("attention_bias")),
            parts.feed_forward(n, biased=config.flag("mlp_bias")),
        )
        for n, window in enumerate(windows)
    )


@architecture(151936, 4096, 22016, 32, 32, **_QWEN)
def qwen2(parts: Parts) -> Transformer:
    rope = parts.rope()
    return parts.transformer(
        parts.block(parts.attention(n, rope, window, biased=True), parts.feed_forward(n))
        for n, window in enumerate(_qwen_windows(parts, parts.config.count("max_window_layers", least=0)))
    )


@architecture(151936, 4096, 22016, 32, 32, **_QWEN, head_dim=128)
def qwen3(parts: Parts) -> Transformer:
    return _qwen3(parts, parts.config.count("max_window_layers", least=0), parts.feed_forward)


@architecture(
    *(151936, 2048, 6144, 24, 32),
    **_QWEN | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
)
def qwen3_moe(parts: Parts) -> Transformer:
    dense, step = set(parts.config.items("mlp_only_layers", int)), parts.config.count("decoder_sparse_step", 1)
    return _qwen3(parts, 0, lambda n: parts.feed_forward(n) if n in dense or (n + 1) % step else parts.experts(n))


def _qwen3(parts: Parts, first_sliding: int, feed_forward: Callable[[int], Layer]) -> Transformer:
    rope, biased = parts.rope(), parts.config.flag("attention_bias")
    return parts.transformer(
        parts.block(parts.attention(n, rope, window, biased=biased, norm=parts.norm), feed_forward(n))
        for n, window in enumerate(_qwen_windows(parts, first_sliding))
    )


def _qwen_windows(parts: Parts, first_sliding: int) -> list[int | None]:
    window = parts.window() if parts.config.flag("use_sliding_window") else None
    return [window if slides else None for slides in parts.sliding(lambda n: n >= first_sliding)]


@architecture(
    *(262208, 2304, 9216, 26, 8),
    max_position_embeddings=131072,
    num_key_value_heads=4,
    head_dim=256,
    hidden_activation="gelu_pytorch_tanh",
    query_pre_attn_scalar=256,
    sliding_window=4096,
    tie_word_embeddings=True,
)
def gemma3_text(parts: Parts) -> Transformer:
    config, norm = parts.config, functools.partial(parts.norm, offset=1)
    for key in ("attn_logit_softcapping", "use_bidirectional_attention"):
        if config.values.get(key):
            config.refuse(key)
    ropes = config.section("rope_parameters")
    far, near = ropes.section(FULL), ropes.section(SLIDING)
    ropes.refuse_unread(())
    far = config.section("rope_scaling").over(far.values) if config.values.get("rope_scaling") else far
    far_rope = parts.rope(far.over({"rope_theta": config.number("rope_theta", 1e6)}))
    near_rope = parts.rope(near.over({"rope_theta": config.number("rope_local_base_freq", 1e4)}))
    period, scale = config.count("sliding_window_pattern", 6), config.number("query_pre_attn_scalar") ** -0.5

    def block(n: int, slides: bool) -> Block:
        rope, window = (near_rope, parts.window()) if slides else (far_rope, None)
        return Block(
            norm(f"layers.{n}.input_layernorm"),
            parts.attention(n, rope, window, biased=config.flag("attention_bias"), norm=norm, scale=scale),
            norm(f"layers.{n}.pre_feedforward_layernorm"),
            parts.feed_forward(n, activation="hidden_activation"),
            norm(f"layers.{n}.post_attention_layernorm"),
            norm(f"layers.{n}.post_feedforward_layernorm"),
        )

    blocks = map(block, parts.layers, parts.sliding(lambda n: (n + 1) % period != 0))
    cap = config.number("final_logit_softcapping") if config.has("final_logit_softcapping") else None
    return parts.transformer(blocks, norm("norm"), math.sqrt(parts.width), cap)


@architecture(
    32064, 3072, 8192, 32, 32, max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5
)
def phi3(parts: Parts) -> Transformer:
    rope = read_rope(rope_parameters(parts.config), parts.config, parts.features, aliases=("su", "yarn"))
    return parts.transformer(
        parts.block(parts.attention(n, rope, parts.window(), fused=True), parts.feed_forward(n, fused=True))
        for n in parts.layers
    )
