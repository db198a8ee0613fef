"""Writes tiny language models of each architecture, and converts a Hugging Face folder to GGUF as llama.cpp does.

Their logits in transformers are in tests/frontends/language/expected.npz, which scripts/language_logits.py writes.
"""

import json
import math
import re
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np

EXPECTED = Path(__file__).resolve().parent.parent / "frontends" / "language" / "expected.npz"
VOCABULARY = 96
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=24).tolist()
# Fewer than any model's original context, so LongRoPE takes its short factors.
SHORT = 12

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_ORIGINAL = "original_max_position_embeddings"
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, _ORIGINAL: 64}
_WINDOWS = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 5}
_LINEAR = {"rope_type": "linear", "factor": 8.0}


def _longrope(pairs):
    return {"short_factor": [1 + n / 8 for n in range(pairs)], "long_factor": [1.5 + n for n in range(pairs)]}


def _config(model_type, **keys):
    return {"model_type": model_type, **_SIZES, **keys}


# Some are as transformers 4 writes them, and those with "rope_parameters" as version 5 does.
CONFIGS = {
    "llama": _config("llama", tie_word_embeddings=True, rope_theta=1e5, rms_norm_eps=1e-5, rope_scaling=None),
    "llama-biased": _config("llama", attention_bias=True, mlp_bias=True, num_key_value_heads=None, head_dim=32),
    "llama-linear": _config("llama", rope_scaling={"type": "linear", "factor": 4.0}),
    "llama-dynamic": _config("llama", rope_scaling={"type": "dynamic", "factor": 4.0}),
    "llama3": _config("llama", rope_parameters={**_LLAMA3, "rope_theta": 5e4}),
    "llama-yarn": _config("llama", rope_scaling={"rope_type": "yarn", "factor": 4.0, _ORIGINAL: 64}),
    "llama-yarn-options": _config(
        "llama",
        rope_parameters={
            "rope_type": "yarn",
            "rope_theta": 500.0,
            "factor": 4.0,
            _ORIGINAL: 64,
            "truncate": False,
            "beta_fast": 6,
            "beta_slow": 2,
            "mscale": 2.0,
            "mscale_all_dim": 0.5,
        },
    ),
    "mistral": _config("mistral", sliding_window=5),
    "qwen2": _config("qwen2", rope_theta=1e6, sliding_window=5, use_sliding_window=False),
    "qwen2-windows": _config("qwen2", **_WINDOWS),
    "qwen3": _config("qwen3", head_dim=32, tie_word_embeddings=True),
    "qwen3-windows": _config("qwen3", head_dim=16, **_WINDOWS, layer_types=["sliding_attention", "full_attention"]),
    "qwen3_moe": _config("qwen3_moe", **_EXPERTS, norm_topk_prob=True, head_dim=32),
    "qwen3_moe-mixed": _config("qwen3_moe", **_EXPERTS, **_WINDOWS, mlp_only_layers=[0]),
    "gemma3": _config("gemma3_text", **_GEMMA, num_hidden_layers=6, rope_scaling=_LINEAR),
    "gemma3-options": _config(
        "gemma3_text",
        **_GEMMA | {"query_pre_attn_scalar": 20},
        final_logit_softcapping=3.0,
        layer_types=["full_attention", "sliding_attention"],
        rope_parameters={
            "full_attention": {**_LINEAR, "rope_theta": 5e4},
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        },
    ),
    "phi3": _config("phi3", num_key_value_heads=4, sliding_window=15, **{_ORIGINAL: 256}),
    "phi3-longrope": _config("phi3", rope_scaling={"type": "longrope", **_longrope(8)}, **{_ORIGINAL: 16}),
    "phi4-mini": _config(
        "phi3",
        rope_scaling={"type": "longrope", **_longrope(6)},
        partial_rotary_factor=0.75,
        sliding_window=262144,
        tie_word_embeddings=True,
        **{_ORIGINAL: 16},
    ),
}
ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gemma3", "phi3")
# llama.cpp's converter drops something that these need.
NOT_IN_GGUF = ("llama-yarn-options", "qwen2-windows", "qwen3-windows", "qwen3_moe-mixed", "gemma3-options")


def random_weights(config):
    """By transformers' names. Every value is exact in float16 and bfloat16."""
    kind, width, hidden = config["model_type"], config["hidden_size"], config["intermediate_size"]
    heads, key_heads, features = _heads(config)
    is_gemma = kind == "gemma3_text"
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    if not config.get("tie_word_embeddings", is_gemma):
        shapes["lm_head.weight"] = (config["vocab_size"], width)
    for n in range(config["num_hidden_layers"]):
        rows = {"q_proj": heads * features, "k_proj": key_heads * features, "v_proj": key_heads * features}
        rows = {"qkv_proj": sum(rows.values())} if kind == "phi3" else rows
        layer = {f"self_attn.{name}": (count, width) for name, count in rows.items()}
        biased = list(layer) if kind == "qwen2" else []
        layer["self_attn.o_proj"] = (width, heads * features)
        biased += list(layer) if config.get("attention_bias") else []
        if kind == "phi3":
            layer |= {"mlp.gate_up_proj": (2 * hidden, width), "mlp.down_proj": (width, hidden)}
        elif kind == "qwen3_moe" and n not in config.get("mlp_only_layers", ()):
            layer["mlp.gate"] = (config["num_experts"], width)
            for expert in range(config["num_experts"]):
                layer |= _feed_forward(f"mlp.experts.{expert}", config["moe_intermediate_size"], width)
        else:
            layer |= _feed_forward("mlp", hidden, width)
            biased += list(layer)[-3:] if config.get("mlp_bias") else []
        norms = ["input", "post_attention", *["pre_feedforward", "post_feedforward"] * is_gemma]
        layer |= {f"{name}_layernorm": (width,) for name in norms}
        if is_gemma or kind.startswith("qwen3"):
            layer |= {"self_attn.q_norm": (features,), "self_attn.k_norm": (features,)}
        shapes |= {f"model.layers.{n}.{name}.weight": shape for name, shape in layer.items()}
        shapes |= {f"model.layers.{n}.{name}.bias": layer[name][:1] for name in biased}

    def values(name, shape):
        random = np.random.RandomState(zlib.crc32(name.encode()))
        x = random.standard_normal(shape) * (1.5 / math.sqrt(shape[1]) if len(shape) == 2 else 0.25)
        x += name.endswith("norm.weight") and not is_gemma
        return (np.round(x * 2**14) / 2**14).astype(ml_dtypes.bfloat16).astype(np.float32)

    return {name: values(name, shape) for name, shape in shapes.items()}


def write_folder(folder, config, dtype=np.float32, shards=1, weights=None):
    """`config` is a name in CONFIGS, or a config. The folder has no tokenizer."""
    from safetensors.numpy import save_file

    config = CONFIGS[config] if isinstance(config, str) else config
    weights = {name: x.astype(dtype) for name, x in (weights or random_weights(config)).items()}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    files = (
        [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    places = {name: files[n % shards] for n, name in enumerate(weights)}
    for file in files:
        save_file({name: x for name, x in weights.items() if places[name] == file}, folder / file, {"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder


def write_gguf(folder, path, layout="F32", keys=None, pre="smollm", **options):
    """Converts a folder, with its byte-level BPE tokenizer if it has one, which llama.cpp calls `pre`.

    `layout` is any that the gguf library can write. `keys` are added last, and `options` go to GGUFWriter.
    """
    import gguf
    from safetensors.numpy import load_file

    config = json.loads((folder / "config.json").read_text())
    kind = config["model_type"]
    name = {"mistral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}.get(kind, kind)
    writer = gguf.GGUFWriter(path, name, **options)
    tensors = _add_settings(writer, name, config)
    _add_tokenizer(writer, folder, config, pre)
    for key, value in (keys or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    weights = {key: x for file in sorted(folder.glob("*.safetensors")) for key, x in load_file(file).items()}
    architecture = next(known for known, text in gguf.MODEL_ARCH_NAMES.items() if text == name)
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for key, x in _converted(weights, name, config):
        tensors[names.get_name(key, try_suffixes=(".weight", ".bias"))] = x
    for key, x in tensors.items():
        wanted = gguf.GGMLQuantizationType["F32" if x.ndim == 1 or "gate_inp" in key else layout]
        writer.add_tensor(key, gguf.quantize(x, wanted), raw_dtype=wanted)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def first_feeds(model, tokens):
    """The inputs for a prompt, with empty caches."""
    feeds = {"input_ids": np.array([tokens]), "position_ids": np.arange(len(tokens))[None]}
    return feeds | {x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in model.inputs[2:]}


def logits_of(path, tokens=TOKENS, device="numpy"):
    import anygpu

    with anygpu.load(path, device=device) as model:
        return model.run(first_feeds(model, tokens), ["logits"])["logits"][0]


def _heads(config):
    heads = config["num_attention_heads"]
    return heads, config.get("num_key_value_heads") or heads, config.get("head_dim") or config["hidden_size"] // heads


def _feed_forward(name, hidden, width):
    return {
        f"{name}.gate_proj": (hidden, width),
        f"{name}.up_proj": (hidden, width),
        f"{name}.down_proj": (width, hidden),
    }


def _converted(weights, name, config):
    heads, key_heads, _ = _heads(config)
    for key, x in weights.items():
        x = x.astype(np.float32)
        if name == "llama" and (count := heads if ".q_proj." in key else key_heads if ".k_proj." in key else 0):
            x = x.reshape(count, 2, -1, *x.shape[1:]).swapaxes(1, 2).reshape(x.shape)
        if name == "gemma3" and key.endswith("norm.weight"):
            x = x + 1
        if not (expert := re.fullmatch(r"(.*\.experts)\.(\d+)\.(.*)", key)):
            yield key, x
        elif expert[2] == "0":
            each = [weights[f"{expert[1]}.{n}.{expert[3]}"] for n in range(config["num_experts"])]
            yield f"{expert[1]}.{expert[3]}", np.stack(each).astype(np.float32)


def _add_settings(writer, name, config):
    """Returns the tensors that hold a rope's factors."""
    import gguf

    heads, key_heads, features = _heads(config)
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    base = rope.get("rope_theta", config.get("rope_theta", 1e6 if name == "gemma3" else 1e4))
    context, turned = config["max_position_embeddings"], int(features * config.get("partial_rotary_factor", 1))
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(context)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(key_heads)
    writer.add_rope_freq_base(base)
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-5 if name == "phi3" else 1e-6))
    writer.add_vocab_size(config["vocab_size"])
    if "head_dim" in config:
        writer.add_key_length(features)
        writer.add_value_length(features)
    if name in ("llama", "phi3"):
        writer.add_rope_dimension_count(turned)
    # llama.cpp has no window for Mistral, and ignores Phi-3's.
    if config["model_type"] in ("gemma3_text", "phi3", "mistral"):
        writer.add_sliding_window(config.get("sliding_window") or 0)
    if name == "phi3":
        writer.add_rope_scaling_orig_ctx_len(config[_ORIGINAL])
    if name == "qwen3moe":
        writer.add_expert_count(config["num_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    match rope.get("rope_type", rope.get("type")):
        case "linear" | "yarn" as scaling:
            writer.add_rope_scaling_type(gguf.RopeScalingType(scaling))
            writer.add_rope_scaling_factor(rope["factor"])
            if scaling == "yarn":
                writer.add_rope_scaling_orig_ctx_len(rope[_ORIGINAL])
        case "llama3":
            turns = rope[_ORIGINAL] / (2 * math.pi * base ** (np.arange(0, turned, 2) / turned))
            kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
            return {"rope_freqs.weight": np.float32(1 / ((1 - kept) / rope["factor"] + kept))}
        case "longrope":
            original = config[_ORIGINAL]
            writer.add_rope_scaling_attn_factors(math.sqrt(1 + math.log(context / original) / math.log(original)))
            return {f"rope_factors_{part}.weight": np.float32(rope[f"{part}_factor"]) for part in ("long", "short")}
    return {}


def _add_tokenizer(writer, folder, config, pre):
    import gguf

    if not (folder / "tokenizer.json").exists():
        writer.add_tokenizer_model("none")
        return
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    kinds = gguf.TokenType
    tokens = {number: (text, kinds.NORMAL) for text, number in tokenizer["model"]["vocab"].items()}
    for added in tokenizer["added_tokens"]:
        tokens[added["id"]] = added["content"], kinds.CONTROL if added["special"] else kinds.USER_DEFINED
    texts, types = zip(*(tokens.get(n, (f"[PAD{n}]", kinds.UNUSED)) for n in range(config["vocab_size"])))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(list(texts))
    writer.add_token_types(list(types))
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
