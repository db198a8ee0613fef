"""What is unknown is refused by name, and what is damaged is called so."""

import json
import os
import struct

import gguf
import numpy as np
import pytest
from language_files import CONFIGS, first_feeds, random_weights, write_folder, write_gguf

import anygpu
from anygpu import ModelError, UnsupportedError
from anygpu.frontends.language import read_checkpoint

BILLION = 10**9


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "model", "llama")


@pytest.fixture
def file(folder):
    return write_gguf(folder, folder.parent / "model.gguf", "Q8_0")


def overwrite(path, after, offset, form, value):
    data = bytearray(path.read_bytes())
    struct.pack_into(form, data, data.index(after) + len(after) + offset, value)
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        ("llama", {"model_type": "mamba"}, UnsupportedError, '"mamba", which.*It has llama'),
        ("llama", {"model_type": None}, ModelError, 'lacks "model_type"'),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, UnsupportedError, "gptq"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, UnsupportedError, "awq"),
        ("llama", {"quantization_config": {"load_in_8bit": False}}, UnsupportedError, "bitsandbytes"),
        ("llama", {"quantization": {"bits": 4}}, UnsupportedError, "MLX"),
        ("llama", {"hidden_act": "xielu"}, UnsupportedError, "xielu"),
        ("llama", {"rope_scaling": {"type": "mrope"}}, UnsupportedError, "mrope"),
        ("llama", {"rope_scaling": {"type": "dynamic", "alpha": 9}}, UnsupportedError, r"rope_scaling\.alpha"),
        ("llama", {"rope_scaling": {"type": "linear"}}, ModelError, r'lacks "rope_scaling\.factor"'),
        ("llama", {"partial_rotary_factor": 0.5}, UnsupportedError, "partial_rotary_factor"),
        ("llama", {"rope_theta": float("nan")}, ModelError, "rope_theta.*positive"),
        ("llama", {"num_hidden_layers": BILLION}, ModelError, r'lacks the tensor "model\.layers\.999999999'),
        ("llama", {"num_hidden_layers": 1}, UnsupportedError, r'does not use: "model\.layers\.1'),
        ("llama", {"num_attention_heads": 0}, ModelError, "num_attention_heads.*whole number"),
        ("llama", {"num_key_value_heads": 3}, ModelError, "divisor"),
        ("llama", {"head_dim": BILLION}, ModelError, "shape"),
        ("llama", {"vocab_size": "96"}, ModelError, "vocab_size"),
        ("llama", {"tie_word_embeddings": False}, ModelError, r'lacks the tensor "lm_head\.weight"'),
        ("llama-biased", {"mlp_bias": False}, UnsupportedError, r"does not use.*\.bias"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, UnsupportedError, "linear_attention"),
        ("qwen3_moe", {"num_experts": BILLION}, ModelError, "shape"),
        ("qwen3_moe", {"num_experts_per_tok": 7}, ModelError, "at most the 6 experts"),
        ("gemma3", {"use_bidirectional_attention": True}, UnsupportedError, "use_bidirectional_attention"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, UnsupportedError, "attn_logit_softcapping"),
        ("phi4-mini", {"partial_rotary_factor": 0.5}, ModelError, "list of 4 positive numbers"),
    ],
)
def test_configs(name, changes, error, message, tmp_path):
    write_folder(tmp_path, CONFIGS[name] | changes, weights=random_weights(CONFIGS[name]))
    with pytest.raises(error, match=message):
        read_checkpoint(tmp_path)


def test_one_far_layer_does_not_bear_out_a_billion(tmp_path):
    weights = random_weights(CONFIGS["llama"])
    weights[f"model.layers.{BILLION - 1}.self_attn.o_proj.weight"] = np.ones((64, 64))
    write_folder(tmp_path, CONFIGS["llama"] | {"num_hidden_layers": BILLION}, weights=weights)
    with pytest.raises(ModelError, match="num_hidden_layers"):
        read_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        ({"general.architecture": "deepseek2"}, UnsupportedError, "deepseek2"),
        ({"general.type": "adapter"}, UnsupportedError, "adapter"),
        ({"llama.expert_count": 8}, UnsupportedError, r"llama\.expert_count"),
        ({"llama.attention.causal": False}, UnsupportedError, "causal"),
        ({"llama.rope.scaling.type": "spiral"}, UnsupportedError, "spiral"),
        ({"llama.attention.value_length": 8}, UnsupportedError, "value_length"),
        ({"llama.block_count": BILLION}, ModelError, "block_count"),
        ({"llama.attention.head_count": BILLION}, ModelError, "shape"),
        ({"split.count": 2}, ModelError, "one of 2 parts"),
    ],
)
def test_gguf_keys(keys, error, message, folder):
    with pytest.raises(error, match=message):
        read_checkpoint(write_gguf(folder, folder / "model.gguf", keys=keys))


@pytest.mark.parametrize(
    ("after", "offset", "form", "value", "error", "message"),
    [
        (b"GGUF", 0, "<I", 1, UnsupportedError, "version 1"),
        (b"GGUF", 0, ">I", 3, UnsupportedError, "big-endian"),
        (b"GGUF", 4, "<Q", 2**62, ModelError, "counts"),
        (b"GGUF", 20, "<Q", 2**64 - 1, ModelError, "does not end"),
        (b"token_embd.weight", 20, "<I", gguf.GGMLQuantizationType.IQ2_XS, UnsupportedError, "token_embd.*IQ2_XS"),
        (b"token_embd.weight", 20, "<I", 999, UnsupportedError, "999"),
        (b"token_embd.weight", 4, "<Q", 63, ModelError, "whole blocks"),
        (b"output_norm.weight", 16, "<Q", 2**40, ModelError, "truncated"),
        (b"blk.1.attn_q.weight", 24, "<Q", 32, ModelError, "overlaps"),
    ],
)
def test_gguf_headers(after, offset, form, value, error, message, file):
    overwrite(file, after, offset, form, value)
    with pytest.raises(error, match=message):
        read_checkpoint(file)


def test_every_cut_is_noticed(folder, file):
    for path in (file, folder / "model.safetensors"):
        size = path.stat().st_size
        for length in (size - 1, size // 2, *range(2500, -1, -25)):
            os.truncate(path, length)
            with pytest.raises(ModelError, match=r"truncated|not a GGUF file"):
                read_checkpoint(path)


def test_git_lfs_pointers(folder, file):
    for path in (file, folder / "model.safetensors"):
        path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
        with pytest.raises(ModelError, match="git lfs pull"):
            read_checkpoint(path)


@pytest.mark.parametrize("text", ["", "[]", "[" * 100_000, '{"model_type": "llama", "vocab_size": 1' + "0" * 9999])
def test_a_config_that_is_no_json_object(text, folder):
    (folder / "config.json").write_text(text)
    with pytest.raises(ModelError, match=r"config\.json.*JSON"):
        read_checkpoint(folder)


def test_weights_of_another_type(tmp_path):
    with pytest.raises(UnsupportedError, match="as I8"):
        read_checkpoint(write_folder(tmp_path, "llama", np.int8))


def test_weights_without_a_config(folder):
    (folder / "config.json").unlink()
    with pytest.raises(ModelError, match=r'needs "config\.json", which is missing'):
        anygpu.load(folder, device="numpy")


def test_pickled_weights(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(UnsupportedError, match=r"pytorch_model\.bin"):
        read_checkpoint(folder)


@pytest.mark.parametrize(("shard", "message"), [("absent", "missing"), ("../model.gguf", "not inside")])
def test_shards_must_lie_in_the_folder(shard, message, folder, file):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"x": shard}}))
    with pytest.raises(ModelError, match=message):
        read_checkpoint(folder)


def test_gguf_as_bytes(file):
    with pytest.raises(anygpu.InputError, match="from its path"):
        anygpu.load(file.read_bytes(), device="numpy")


def test_a_file_that_changes_after_loading(file):
    model = anygpu.load(file, device="numpy")
    os.truncate(file, 4096)
    with pytest.raises(ModelError, match="has changed"):
        model.run(first_feeds(model, [1]))
