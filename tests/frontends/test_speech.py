"""Piper speaks a sentence and Whisper writes it down, with pretrained models that the first run downloads."""

import hashlib
import importlib.util
import subprocess
import sys
import wave

import numpy as np
import onnxruntime
import pytest
from folders import ROOT
from tokenizers import Tokenizer

import anygpu
from anygpu.sources import resolve
from benchmarks.speech import PIPER, WHISPER, greedy_tokens, sentence

EXAMPLES = ROOT / "examples"
SHA256 = {
    PIPER: "6f52a751e2349abe7a76735eb09dc1875298c77ea2342ffd2fef79ff81b87f22",
    WHISPER: "b81258b0e8acdbedce92eb901d18f1c189b2d6f3d8668261d65117d423f9a5b9",
}
END = 50257


def reference(source):
    path = resolve(source)
    if source in SHA256:
        assert hashlib.sha256(path.read_bytes()).hexdigest() == SHA256[source], "the published model has changed"
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def example(script, *arguments):
    done = subprocess.run([sys.executable, EXAMPLES / script, *arguments], capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.network
def test_piper_agrees_with_onnxruntime_and_reads_back_once():
    piper = reference(PIPER)
    with anygpu.load(PIPER, device="webgpu") as model:
        for feeds in map(sentence, (3, 6, 4)):
            np.testing.assert_allclose(model.run(feeds)["output"], piper.run(None, feeds)[0], atol=1e-3, strict=True)
            assert model.statistics(feeds).read_backs == 1


@pytest.fixture(scope="module")
def transcribe():
    specification = importlib.util.spec_from_file_location("transcribe", EXAMPLES / "transcribe.py")
    specification.loader.exec_module(module := importlib.util.module_from_spec(specification))
    return module


def heard_by_onnxruntime(transcribe, path):
    features = {"input_features": transcribe.log_mel(transcribe.read_wav(str(path)))}
    encoder = reference(WHISPER.replace("decoder_model_merged", "encoder_model"))
    tokens = greedy_tokens(reference(WHISPER), encoder.run(["last_hidden_state"], features)[0], 16)
    tokenizer = Tokenizer.from_file(str(resolve(f"{transcribe.REPOSITORY}/tokenizer.json")))
    tokens = tokens[: tokens.index(END) + 1]
    return tokens, tokenizer.decode(tokens).strip()


@pytest.mark.network
def test_transcribing_pipers_sentence_picks_the_same_tokens_as_onnxruntime(transcribe, tmp_path, monkeypatch, capsys):
    with wave.open(str(tmp_path / "fox.wav"), "wb") as sound:
        sound.setparams((1, 2, 22050, 0, "NONE", ""))
        sound.writeframes((reference(PIPER).run(None, sentence(50))[0] * 32767).astype("<i2").tobytes())
    picked = []

    def noting(method):
        return lambda *arguments: picked.append(method(*arguments)) or picked[-1]

    for name in ("start", "step"):
        monkeypatch.setattr(anygpu.Decoder, name, noting(getattr(anygpu.Decoder, name)))
    monkeypatch.setattr(sys, "argv", ["transcribe.py", str(tmp_path / "fox.wav"), "--device", "webgpu"])
    transcribe.main()
    tokens, text = heard_by_onnxruntime(transcribe, tmp_path / "fox.wav")
    assert np.concatenate(picked).tolist() == tokens and len(tokens) > 9
    assert capsys.readouterr().out.strip() == text


@pytest.mark.network
def test_what_the_example_speaks_is_understood(transcribe, tmp_path):
    path = tmp_path / "a sentence.wav"
    assert example("speak.py", "Good morning, world.", "--output", path, "--device", "webgpu")[0] == 0
    assert "good morning" in heard_by_onnxruntime(transcribe, path)[1].lower()


@pytest.mark.parametrize("content", [b"", b"ID3 not a WAV file"])
def test_transcribing_names_a_bad_file(tmp_path, content):
    (tmp_path / "bad.wav").write_bytes(content)
    status, printed = example("transcribe.py", str(tmp_path / "bad.wav"))
    assert status == 1 and "is not a WAV file" in printed
