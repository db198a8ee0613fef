"""Finding a model in a folder or a repository, and what is read with it."""

import json
import os
import shutil
import subprocess
import sys

import huggingface_hub
import numpy as np
import onnx
import pytest
from command_line import command as command
from decoder_model import WORDS
from decoder_model import model_bytes as model_bytes
from folders import TESTS
from language_files import EXPECTED, logits_of, write_folder, write_gguf
from onnx_models import floats, model_proto, node

import anygpu
from anygpu.frontends.disk import OpenFile
from anygpu.frontends.language import read_checkpoint

SMOL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"


def assert_is_llama(path):
    np.testing.assert_allclose(logits_of(path), np.load(EXPECTED)["llama"], atol=1e-4)


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "source", "llama")


class Hub:
    """Stands in for Hugging Face's client. Files in `remote` come into a cache of links, as the client makes it."""

    def __init__(self, root):
        self.remote, self.fetched = root / "remote", set()
        self.snapshot = root / "cache" / "models--owner--repo" / "snapshots" / "abc"
        self.remote.mkdir()

    def list_repo_files(self, repo, **options):
        return [file.relative_to(self.remote).as_posix() for file in self.remote.rglob("*") if file.is_file()]

    def download(self, repo, file, **options):
        link, blob = self.snapshot / file, self.snapshot.parent.parent / "blobs" / file.encode().hex()
        if file not in self.fetched:
            for path in (link, blob):
                path.parent.mkdir(parents=True, exist_ok=True)
            # As the Hub's client does where it may make no links.
            shutil.copy(self.remote / file, link if os.name == "nt" else blob)
            if os.name != "nt":
                link.symlink_to(os.path.relpath(blob, link.parent))
            self.fetched.add(file)
        return str(link)

    def put(self, files):
        for name, data in files.items():
            (self.remote / name).parent.mkdir(parents=True, exist_ok=True)
            (self.remote / name).write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path)
    monkeypatch.setattr(huggingface_hub, "HfApi", lambda **options: hub)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub.download)
    return hub


def test_a_checkpoint_describes_its_model(folder, tmp_path):
    keys = {"text": "naïve 🙂", "texts": ["a", "", "語"], "numbers": [1, -2], "half": 0.5, "flag": True}
    file = write_gguf(folder, tmp_path / "no suffix", keys=keys)
    plain, packed = read_checkpoint(folder), read_checkpoint(str(file))
    assert (plain.folder, plain.metadata, packed.folder) == (folder, {}, None)
    assert packed.metadata.items() >= keys.items() and packed.metadata["general.architecture"] == "llama"
    for checkpoint in (plain, packed):
        assert (checkpoint.context, checkpoint.vocabulary, checkpoint.weight_bytes) == (256, 96, 271_616)


def test_no_matrix_is_read_at_load(folder, monkeypatch):
    counts, read = [], OpenFile.read
    monkeypatch.setattr(OpenFile, "read", lambda file, at, count: counts.append(count) or read(file, at, count))
    read_checkpoint(folder)
    assert sum(counts) < 2000


def test_a_header_of_several_reads(folder):
    tokens = [f"token {n} {'é' * (n % 7)}" for n in range(120_000)]
    file = write_gguf(folder, folder / "model.gguf", keys={"tokenizer.ggml.tokens": tokens})
    assert read_checkpoint(file).metadata["tokenizer.ggml.tokens"] == tokens
    assert_is_llama(file)


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_a_split_gguf_file(small_first_shard, folder, tmp_path):
    write_gguf(folder, tmp_path / "model.gguf", split_max_tensors=8, small_first_shard=small_first_shard)
    parts = sorted(tmp_path.glob("*.gguf"))
    assert len(parts) == 3 + small_first_shard
    for path in (tmp_path, parts[0], parts[-1]):
        assert_is_llama(path)
    shutil.copy(parts[1], parts[2])
    with pytest.raises(anygpu.ModelError, match="is not part 3"):
        read_checkpoint(tmp_path)
    parts[1].unlink()
    with pytest.raises(anygpu.ModelError, match=r"00002.*missing"):
        read_checkpoint(tmp_path)


def test_a_link_to_a_gguf_file_elsewhere(folder, tmp_path):
    (link := tmp_path / "link.gguf").symlink_to(write_gguf(folder, folder / "model.gguf"))
    assert_is_llama(link)


@pytest.mark.parametrize("inside", ["", "/", "/v1.0/chat"])
def test_a_repository_gives_only_what_is_needed(inside, hub):
    place = f"{inside.strip('/')}/".lstrip("/")
    needed = {place + file.name for file in write_folder(hub.remote / place, "llama", shards=2).iterdir()}
    others = ("README.md", "consolidated.safetensors", "onnx/model.onnx", "original/model.pth", "model.gguf")
    texts = {
        place + name for name in ("tokenizer.json", "chat_template.jinja", "additional_chat_templates/tools.jinja")
    }
    hub.put(dict.fromkeys([*texts, *(place + name for name in others)], b""))
    assert_is_llama(f"hf://owner/repo{inside}")
    assert hub.fetched == needed
    assert read_checkpoint(f"hf://owner/repo{inside}").folder == hub.snapshot / place
    assert hub.fetched == needed | texts
    assert_is_llama(hub.snapshot / place)


def test_an_unknown_architecture_is_not_downloaded(hub):
    hub.put({"config.json": {"model_type": "mamba"}, "model.safetensors": b""})
    with pytest.raises(anygpu.UnsupportedError, match="mamba"):
        read_checkpoint("hf://owner/repo")
    assert hub.fetched == {"config.json"}


def test_a_repository_of_gguf_files(hub, folder):
    write_gguf(folder, hub.remote / "a-F32.gguf", split_max_tensors=12)
    hub.put({"mmproj-F16.gguf": b"", "config.json": {}})
    assert_is_llama("hf://owner/repo.gguf")
    hub.put({"Q4_0/a-Q4_0.gguf": b""})
    with pytest.raises(anygpu.ModelError, match=r'2 models.*\n  "Q4_0/a-Q4_0.gguf"\n  "a-F32-00001-of-00002.gguf"$'):
        read_checkpoint("hf://owner/repo")
    assert read_checkpoint("hf://owner/repo/a-F32-00001-of-00002.gguf").vocabulary == 96
    assert hub.fetched == {"a-F32-00001-of-00002.gguf", "a-F32-00002-of-00002.gguf"}


@pytest.mark.parametrize("inside", ["", "/onnx", "/onnx/model.onnx"])
def test_onnx_from_optimum(inside, hub, model_bytes):
    hub.put({"onnx/model.onnx": model_bytes, "onnx/model_q4.onnx": b"", "tokenizer.json": {}})
    hub.put({"config.json": {"model_type": "gpt2", "n_positions": 77}})
    for source, expected in ((f"hf://owner/repo{inside}", hub.snapshot), (f"{hub.remote}{inside}", hub.remote)):
        checkpoint = read_checkpoint(source)
        assert (checkpoint.folder, checkpoint.context, checkpoint.vocabulary) == (expected, 77, WORDS)
    assert hub.fetched == {"onnx/model.onnx", "config.json", "tokenizer.json"}


def test_onnx_from_genai(hub, model_bytes):
    hub.put({"cpu/int4/phi.onnx": model_bytes, "cpu/int4/genai_config.json": {"model": {"context_length": 99}}})
    checkpoint = read_checkpoint("hf://owner/repo")
    assert (checkpoint.folder, checkpoint.context) == (hub.snapshot / "cpu/int4", 99)
    hub.put({"cpu/int4/config.json": {"rope_scaling": {"long_factor": [2]}, "original_max_position_embeddings": 32}})
    assert read_checkpoint(hub.remote / "cpu/int4").context == 32


def test_onnx_that_switches_its_rotary_tables_is_held_to_the_first():
    assert read_checkpoint(TESTS / "stored/genai/longrope.onnx").context == 8


def test_what_holds_no_language_model(hub, tmp_path):
    hub.put({"README.md": b""})
    onnx.save(model_proto([node("Relu", "x", "y")], {"x": floats(2)}, ["y"]), tmp_path / "relu.onnx")
    for source in ("hf://owner/repo", hub.remote):
        with pytest.raises(anygpu.ModelError, match="holds no GGUF"):
            read_checkpoint(source)
    with pytest.raises(anygpu.ModelError, match="not a language model"):
        read_checkpoint(tmp_path / "relu.onnx")


@pytest.mark.network
@pytest.mark.slow
def test_a_real_repository_is_then_there_offline():
    checkpoint = read_checkpoint(SMOL)
    assert (checkpoint.context, checkpoint.vocabulary, checkpoint.weight_bytes) == (8192, 49152, 269_030_016)
    assert (checkpoint.folder / "tokenizer.json").is_file()
    script = f"from anygpu.frontends.language import read_checkpoint; print(read_checkpoint({SMOL!r}).folder)"
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, "-c", script], env=offline, capture_output=True, text=True)
    assert done.stdout.strip() == str(checkpoint.folder), done.stderr


def test_inspect(command, folder):
    shown = command("inspect", str(write_gguf(folder, folder / "model.gguf", "Q4_0"))).out
    assert "Format: gguf\nArchitecture: llama, with 2 layers of width 64\nContext: 256 tokens" in shown
    assert "of Q4_0" in shown
    assert command("inspect --json", str(folder)).json["operators"]["Attention"] == 2


@pytest.mark.slow
def test_bench_and_profile_take_a_step_of_generating(command, folder, model_bytes, tmp_path):
    def shapes(*arguments):
        return {
            x["name"]: x["shape"] for x in command("bench --json --runs 1 --device numpy", *arguments).json["inputs"]
        }

    step = shapes(str(folder))
    assert (step["position_ids"], step["past_key_values.1.value"]) == ([1, 1], [1, 2, 128, 16])
    prompt = shapes(str(folder), "--shape", "sequence_length=9", "--shape", "past_sequence_length=0")
    assert (prompt["position_ids"], prompt["past_key_values.1.value"]) == ([1, 9], [1, 2, 0, 16])
    (tmp_path / "decoder.onnx").write_bytes(model_bytes)
    assert shapes("decoder.onnx", "--shape", "input_ids=2x3")["attention_mask"] == [2, 131]
    shown = command("profile --runs 1 --device webgpu", str(folder)).out
    assert 'Inputs "past_key_values.0.key" and 3 more' in shown and "layers.1.self_attn" in shown
