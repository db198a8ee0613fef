"""Restates a GGUF file's keys and tensor names in the terms of transformers, which the builders use."""

import math
import re
from collections.abc import Mapping
from typing import Any

from anygpu.frontends.language.settings import Settings
from anygpu.frontends.language.weights import StoredTensor, Weights

_MODEL_TYPES = {
    "llama": "mistral",  # Llama with an optional window.
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "gemma3": "gemma3_text",
    "phi3": "phi3",
}
_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_proj": "ffn_gate_exps",
    "mlp.experts.up_proj": "ffn_up_exps",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
}
_GEMMA_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_NAME = re.compile(r"(?:layers\.(?P<layer>\d+)\.)?(?P<part>.+?)(?P<suffix>\.weight|\.bias)?")
# Converters write these, and they have no effect on the logits of text.
_HARMLESS = (
    "vocab_size",
    "rope.scaling.finetuned",
    "tensor_data_layout",
    "attention.layer_norm_epsilon",
    "use_parallel_residual",
    "expert_shared_feed_forward_length",
    "vision.",
    "mm.",
)
_PICTURE_TENSORS = ("v.", "mm.")
# GGUF has no key for the scale of Gemma 3's scores. Only its largest model differs, which llama.cpp knows by its depth.
_DEEPEST_GEMMA = 62


def translated(
    metadata: Mapping[str, Any], tensors: Mapping[str, StoredTensor], subject: str
) -> tuple[str, Settings, Weights]:
    """The architecture's name in the file, the config.json that the model would have, and its weights."""
    general = Settings(metadata, subject)
    general.choice("general.type", ["model"], "model")
    name = general.choice("general.architecture", _MODEL_TYPES)
    prefix = f"{name}."
    own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    keys, names = Settings(own, subject, prefix), _NAMES | (_GEMMA_NAMES if name == "gemma3" else {})

    def spelling(wanted: str) -> str:
        match = _NAME.fullmatch(wanted)
        if match is None or match["part"] not in names:
            return wanted
        block = f"blk.{match['layer']}." if match["layer"] else ""
        return block + names[match["part"]] + (match["suffix"] or ".weight")

    tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith(_PICTURE_TENSORS)}
    weights = Weights(tensors, subject, spelling, interleaved=name == "llama", has_whole_norms=True)
    config = _config(name, keys, weights)
    if not keys.flag("attention.causal", True):
        keys.refuse("attention.causal")
    keys.refuse_unread(_HARMLESS)
    return name, Settings(config, subject), weights


def _config(name: str, keys: Settings, weights: Weights) -> dict[str, Any]:
    width, heads, layers = keys.count("embedding_length"), keys.count("attention.head_count"), keys.count("block_count")
    features, context = keys.count("attention.key_length", max(width // heads, 1)), keys.count("context_length")
    if layers > len(weights.tensors):
        raise keys.invalid("block_count", f"less than the number of tensors, {len(weights.tensors)}")
    if keys.count("attention.value_length", features) != features:
        keys.refuse("attention.value_length", "Keys and values must have the same length.")
    embedding = weights.tensors.get("token_embd.weight")
    window = keys.count("attention.sliding_window", 0, least=0) or None
    config: dict[str, Any] = {
        "model_type": _MODEL_TYPES[name],
        "vocab_size": embedding.shape[0] if embedding else 1,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": keys.count("attention.head_count_kv", heads),
        "head_dim": features,
        "intermediate_size": keys.count("feed_forward_length", 1 if name == "qwen3moe" else None),
        "max_position_embeddings": context,
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in weights.tensors,
        "attention_bias": True,
        "mlp_bias": True,
        "sliding_window": window,
        "rope_parameters": (rope := _rope(keys, weights, features, context)),
        "original_max_position_embeddings": rope["original_max_position_embeddings"],
    }
    if name.startswith("qwen") and window and window < context:
        keys.refuse("attention.sliding_window", "The file does not say which layers have it.")
    if name == "qwen3moe":
        used = keys.count("expert_used_count")
        config |= {
            "num_experts": keys.count("expert_count"),
            "num_experts_per_tok": used,
            "moe_intermediate_size": keys.count("expert_feed_forward_length", config["intermediate_size"] // used),
            "norm_topk_prob": keys.flag("expert_weights_norm", True),
            "mlp_only_layers": [n for n in range(layers) if not weights.has(f"layers.{n}.mlp.gate.weight")],
        }
    if name == "gemma3":
        config |= _gemma_windows(keys, layers) if window else {"sliding_window_pattern": 1}
        local = {"rope_theta": keys.number("rope.freq_base_swa", 10_000)}
        config["rope_parameters"] = {"full_attention": rope, "sliding_attention": local}
        config["query_pre_attn_scalar"] = width // heads if layers == _DEEPEST_GEMMA else features
        if keys.values.get("final_logit_softcapping"):
            config["final_logit_softcapping"] = keys.number("final_logit_softcapping")
    return config


def _gemma_windows(keys: Settings, layers: int) -> dict[str, Any]:
    key = "attention.sliding_window_pattern"
    if not isinstance(keys.values.get(key), list):
        return {"sliding_window_pattern": keys.count(key, 6)}
    return {"layer_types": ["sliding_attention" if on else "full_attention" for on in keys.items(key, bool, layers)]}


def _rope(keys: Settings, weights: Weights, features: int, context: int) -> dict[str, Any]:
    turned = keys.count("rope.dimension_count", features)
    kind = keys.choice("rope.scaling.type", ["none", "linear", "yarn", "longrope"], "linear")
    factors = [keys.number(key) for key in ("rope.scaling.factor", "rope.scale_linear") if keys.values.get(key)]
    factor = factors[0] if factors and kind != "none" else 1.0
    gain = keys.number("rope.scaling.attn_factor", 1)
    rope: dict[str, Any] = {
        "rope_theta": keys.number("rope.freq_base", 10_000),
        "original_max_position_embeddings": keys.count("rope.scaling.original_context_length", context),
    }
    if turned != features:
        # The half keeps the product from rounding down.
        rope["partial_rotary_factor"] = (turned + 0.5) / features
    if kind == "yarn":
        return rope | {
            "rope_type": "yarn",
            "factor": factor,
            "attention_factor": gain * (1 + 0.1 * math.log(max(factor, 1))),
            "beta_fast": keys.number("rope.scaling.yarn_beta_fast", 32),
            "beta_slow": keys.number("rope.scaling.yarn_beta_slow", 1),
        }
    if weights.has("rope_freqs.weight"):
        short = long = weights.vector("rope_freqs.weight", turned // 2)
    elif weights.has("rope_factors_short.weight") or kind == "longrope":
        short, long = (weights.vector(f"rope_factors_{part}.weight", turned // 2) for part in ("short", "long"))
    elif gain == 1:
        return rope | {"rope_type": "linear", "factor": factor}
    else:
        keys.refuse("rope.scaling.attn_factor", "It goes with YaRN, or with a tensor of factors.")
    # LongRoPE divides each rate by a factor of its own, which is also how Llama 3's scaling is stored.
    return rope | {
        "rope_type": "longrope",
        "short_factor": [factor * each for each in short.tolist()],
        "long_factor": [factor * each for each in long.tolist()],
        "attention_factor": gain,
    }
