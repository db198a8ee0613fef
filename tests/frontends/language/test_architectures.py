"""Each architecture gives the logits that transformers does, from safetensors and from GGUF."""

import itertools
import json

import gguf
import ml_dtypes
import numpy as np
import pytest
from language_files import (
    ARCHITECTURES,
    CONFIGS,
    EXPECTED,
    NOT_IN_GGUF,
    SHORT,
    TOKENS,
    first_feeds,
    logits_of,
    random_weights,
    write_folder,
    write_gguf,
)

import anygpu
from anygpu.api.decoding import continuation
from anygpu.frontends.language import read_checkpoint

LOGITS = dict(np.load(EXPECTED))


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_match_transformers(name, tmp_path):
    folder = write_folder(tmp_path / name, name)
    for path in [folder] if name in NOT_IN_GGUF else [folder, write_gguf(folder, tmp_path / "model.gguf")]:
        assert_close(logits_of(path), LOGITS[name])
        assert_close(logits_of(path, TOKENS[:SHORT]), LOGITS.get(f"{name} short", LOGITS[name][:SHORT]))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*ARCHITECTURES, "phi4-mini"])
def test_logits_match_on_the_gpu(name, tmp_path):
    folder = write_folder(tmp_path / name, name, ml_dtypes.bfloat16)
    for path in (folder, write_gguf(folder, tmp_path / "model.gguf", "F16")):
        assert_close(logits_of(path, device="webgpu"), LOGITS[name])


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_sequence_may_be_cut_anywhere(name, tmp_path):
    model = anygpu.load(write_folder(tmp_path, name), device="numpy")
    cuts = sorted({0, len(TOKENS), *np.random.default_rng(len(name)).integers(len(TOKENS), size=6).tolist()})
    feeds = first_feeds(model, TOKENS)
    for start, end in itertools.pairwise(cuts):
        results = model.run(feeds | {"input_ids": [TOKENS[start:end]], "position_ids": [list(range(start, end))]})
        assert_close(results.pop("logits")[0], LOGITS[name][start:end])
        feeds |= {key.replace("present", "past_key_values"): x for key, x in results.items()}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3-options", "qwen3_moe"])
def test_the_decoder_runs_a_batch(name, device, tmp_path):
    decoder = anygpu.Decoder(anygpu.load(write_folder(tmp_path, name), device=device))
    picked = [decoder.start([TOKENS[:3]] * 2), *(decoder.step([token] * 2) for token in TOKENS[3:10])]
    np.testing.assert_array_equal(np.transpose(picked), [LOGITS[name][2:10].argmax(-1)] * 2)


@pytest.mark.slow
def test_longrope_follows_the_length_of_the_whole_sequence(device, tmp_path, monkeypatch):
    monkeypatch.setattr(continuation, "_CHUNK", 5)
    monkeypatch.setattr(continuation, "_LOGITS_CHUNK", 5)
    sequence = continuation.Continuation(anygpu.load(write_folder(tmp_path, "phi4-mini"), device=device), 64)
    assert_close(sequence.logits(TOKENS), LOGITS["phi4-mini"])
    assert_close(sequence.logits(TOKENS[:SHORT]), LOGITS["phi4-mini short"])
    tokens = TOKENS[:SHORT]
    for token in sequence.generate(TOKENS[:SHORT], continuation.Sampling(), 10):
        assert token == logits_of(tmp_path, tokens)[-1].argmax()
        tokens.append(token)
    for prompt, reused in ((tokens[:20], 19), (tokens[:14], 0)):
        assert list(sequence.generate(prompt, continuation.Sampling(), 1)) == [tokens[len(prompt)]]
        assert sequence.reused == reused


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_halves_and_shards(dtype, tmp_path):
    folder = write_folder(tmp_path, "qwen3_moe", dtype, shards=3)
    for path in (folder, folder / "model.safetensors.index.json", folder / "model-00002-of-00003.safetensors"):
        assert_close(logits_of(path), LOGITS["qwen3_moe"])


@pytest.mark.parametrize("layout", ["BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"])
@pytest.mark.parametrize("name", ["qwen3_moe", "phi3"])
def test_quantised_weights_mean_what_the_gguf_library_says(name, layout, tmp_path):
    kind = gguf.GGMLQuantizationType[layout]
    weights = {
        key: x if x.ndim == 1 or key.endswith("mlp.gate.weight") else gguf.dequantize(gguf.quantize(x, kind), kind)
        for key, x in random_weights(CONFIGS[name]).items()
    }
    packed = write_gguf(write_folder(tmp_path / "exact", name), tmp_path / "model.gguf", layout)
    assert_close(logits_of(packed), logits_of(write_folder(tmp_path / "rounded", name, weights=weights)))


@pytest.mark.parametrize("layout", ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "TQ2_0", "MXFP4"])
def test_formats_that_the_library_only_reads(layout, tmp_path, monkeypatch):
    config = CONFIGS["phi3"] | {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    folder, random = write_folder(tmp_path / "model", config), np.random.default_rng(0)
    kind, made = gguf.GGMLQuantizationType[layout], {}
    values, length = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(256, size=(2000, length), dtype=np.uint8)
    with np.errstate(all="ignore"):
        usable = blocks[abs(gguf.dequantize(blocks, kind)).max(-1) < 0.5]

    def random_blocks(x, wanted):
        if x.ndim == 2 and x.tobytes() not in made:
            made[x.tobytes()] = random.choice(usable, x.size // values).reshape(len(x), -1)
        return x if x.ndim == 1 else made[x.tobytes()] if wanted == kind else gguf.dequantize(made[x.tobytes()], kind)

    monkeypatch.setattr(gguf, "quantize", random_blocks)
    packed, plain = (logits_of(write_gguf(folder, tmp_path / f"{each}.gguf", each)) for each in (layout, "F32"))
    np.testing.assert_allclose(packed, plain, atol=1e-4 * abs(plain).max(), rtol=0, equal_nan=False)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_the_text_part_of_gemma_with_pictures(prefix, tmp_path):
    weights = {key.replace("model.", prefix): x for key, x in random_weights(CONFIGS["gemma3"]).items()}
    for part in ("vision_tower.vision_model.post_layernorm.weight", "multi_modal_projector.mm_soft_emb_norm.weight"):
        weights["model." * prefix.startswith("model") + part] = np.ones(4)
    config = {"model_type": "gemma3", "text_config": CONFIGS["gemma3"], "vision_config": {}}
    assert_close(logits_of(write_folder(tmp_path, config, weights=weights)), LOGITS["gemma3"])


@pytest.mark.slow
def test_the_deepest_gemma_scales_its_scores_by_its_width(tmp_path):
    folder = write_folder(tmp_path, CONFIGS["gemma3"] | {"num_hidden_layers": 62, "query_pre_attn_scalar": 16})
    assert_close(logits_of(write_gguf(folder, tmp_path / "model.gguf"), TOKENS[:4]), logits_of(folder, TOKENS[:4]))


def test_experts_that_are_saved_as_one_tensor(tmp_path):
    config = dict(CONFIGS["qwen3_moe"])
    weights, config["num_local_experts"] = random_weights(config), config.pop("num_experts")
    for experts in (f"model.layers.{n}.mlp.experts" for n in range(2)):
        gate, up, down = (
            np.stack([weights.pop(f"{experts}.{n}.{part}_proj.weight") for n in range(6)])
            for part in ("gate", "up", "down")
        )
        weights |= {f"{experts}.gate_up_proj": np.concatenate([gate, up], 1), f"{experts}.down_proj": down}
    assert_close(logits_of(write_folder(tmp_path, config, weights=weights)), LOGITS["qwen3_moe"])


@pytest.mark.parametrize("saved_as", [["model.embed_tokens"], ["lm_head"], ["model.embed_tokens", "lm_head"]])
def test_a_tied_embedding_is_one_node(saved_as, tmp_path):
    weights = random_weights(CONFIGS["llama"])
    size, table = sum(x.nbytes for x in weights.values()), weights.pop("model.embed_tokens.weight")
    weights |= {f"{name}.weight": table for name in saved_as}
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(8)
    checkpoint = read_checkpoint(write_folder(tmp_path, "llama", weights=weights))
    assert checkpoint.source.transformer.head.weights is checkpoint.source.transformer.embedding
    assert checkpoint.weight_bytes == size
    assert_close(logits_of(tmp_path), LOGITS["llama"])


def test_a_head_of_its_own_is_kept_though_the_config_ties_it(tmp_path):
    weights = random_weights(CONFIGS["llama"])
    weights["lm_head.weight"] = 2 * weights["model.embed_tokens.weight"]
    assert_close(logits_of(write_folder(tmp_path, "llama", weights=weights)), 2 * LOGITS["llama"])


def test_a_config_with_a_byte_order_mark(tmp_path):
    (write_folder(tmp_path, "llama") / "config.json").write_text(json.dumps(CONFIGS["llama"]), encoding="utf-8-sig")
    assert_close(logits_of(tmp_path), LOGITS["llama"])


def test_dynamic_scaling_is_refused_where_it_would_matter(tmp_path):
    write_folder(tmp_path, CONFIGS["llama-dynamic"] | {"max_position_embeddings": SHORT})
    assert_close(logits_of(tmp_path, TOKENS[:SHORT]), LOGITS["llama-dynamic"][:SHORT])
    with pytest.raises(anygpu.InputError, match="dynamic rope scaling is supported only up to 12"):
        logits_of(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input_ids": [[1, 96]]}, "96"),
        ({"position_ids": [[0]]}, "position_ids"),
        ({"past_key_values.1.value": np.zeros((1, 2, 3, 16), np.float32)}, r"past_key_values\.1\.value"),
    ],
)
def test_inputs_that_do_not_fit(changes, message, tmp_path):
    model = anygpu.load(write_folder(tmp_path, "llama"), device="numpy")
    with pytest.raises(anygpu.InputError, match=message):
        model.run(first_feeds(model, [1, 2]) | changes)


def test_outputs_may_be_chosen(tmp_path):
    model = anygpu.load(write_folder(tmp_path, "llama"), device="numpy", outputs=["logits"])
    assert list(model.run(first_feeds(model, TOKENS))) == ["logits"]
    with pytest.raises(anygpu.InputError, match='Did you mean "logits"'):
        anygpu.load(tmp_path, device="numpy", outputs=["logit"])
