"""A pretrained model from Hugging Face, downloaded on the first run."""

import hashlib
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from folders import ROOT
from plans import plan_of

import anygpu
from anygpu.runtime.gpu import open_gpu
from anygpu.sources import resolve

pytestmark = pytest.mark.network

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
MINILM_SHA256 = "759c3cd2b7fe7e93933ad23c4c9181b7396442a2ed746ec7c1d46192c469c46e"
WHISPER_SHA256 = "39e81b6c86a5b2b4beda1bb3145486a769d594801f780a66cad1ae72c7ad2c5e"
EXAMPLE = ROOT / "examples" / "sentence_similarity.py"


@pytest.fixture(scope="module")
def minilm_path():
    path = resolve(MINILM)
    assert hashlib.sha256(path.read_bytes()).hexdigest() == MINILM_SHA256, "the published model has changed"
    return path


def padded_sentences(*lengths):
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    ids = np.random.default_rng(0).integers(1000, 30000, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def test_minilm_agrees_with_onnxruntime(minilm_path):
    reference = onnxruntime.InferenceSession(minilm_path, providers=["CPUExecutionProvider"])
    with anygpu.load(MINILM, device="webgpu") as model:
        for feeds in (padded_sentences(12, 9), padded_sentences(5), padded_sentences(33, 1, 20)):
            (expected,) = reference.run(None, feeds)
            result = model.run(feeds)["last_hidden_state"]
            np.testing.assert_allclose(result, expected, rtol=0, atol=1e-4, strict=True)


def test_minilm_on_matrix_units_stays_near_float32(minilm_path, dawn):
    feeds = padded_sentences(24, 17)
    (expected,) = onnxruntime.InferenceSession(minilm_path, providers=["CPUExecutionProvider"]).run(None, feeds)
    with anygpu.load(MINILM, dawn, precision="f16") as model:
        assert np.linalg.norm(model.run(feeds)["last_hidden_state"] - expected) <= 1e-2 * np.linalg.norm(expected)
        assert model.statistics(feeds).matrix_unit_dispatches >= 24


def test_new_sentence_lengths_compile_few_shaders(minilm_path):
    reference = onnxruntime.InferenceSession(minilm_path, providers=["CPUExecutionProvider"])
    with anygpu.load(MINILM, device="webgpu") as model:
        gpu, compiled = open_gpu(model.device), []
        for length in (7, 12, 3, 1, 2, 16, 31, 64, 129):
            feeds = padded_sentences(length)
            result = model.run(feeds)["last_hidden_state"]
            np.testing.assert_allclose(result, reference.run(None, feeds)[0], rtol=0, atol=1e-4, strict=True)
            compiled.append(gpu.shaders_compiled)
        assert compiled[-1] == compiled[2]


def test_the_whisper_encoder_is_few_dispatches_and_stores_no_attention_matrix():
    path = resolve("hf://Xenova/whisper-tiny/onnx/encoder_model.onnx")
    assert hashlib.sha256(path.read_bytes()).hexdigest() == WHISPER_SHA256, "the published model has changed"
    plan = plan_of(path, {"input_features": np.zeros((1, 80, 3000), np.float32)}, outputs=["last_hidden_state"])
    assert len(plan.steps) <= 50
    # One layer's attention matrix alone would take 54 MB.
    assert plan.bytes("activation", {}) < 40e6


@pytest.mark.usefixtures("minilm_path")
@pytest.mark.parametrize("device", ["webgpu", "numpy"])
def test_the_example_ranks_sentences_by_meaning(device):
    done = subprocess.run([sys.executable, EXAMPLE, "--device", device], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    scores, sentences = zip(*(line.split(maxsplit=1) for line in done.stdout.splitlines()[-5:]))
    assert sentences[:2] == (
        "Profile the code, then optimise the slowest loop.",
        "A graphics card can speed up heavy computations.",
    )
    # What ONNX Runtime's CPU provider gives.
    assert [float(score) for score in scores] == pytest.approx([0.683, 0.378, 0.272, 0.193, 0.020], abs=0.006)
