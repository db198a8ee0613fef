"""With one added line, packages that are built on ONNX Runtime give the same results on anygpu."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime_packages
import pytest
from scipy import signal
from scipy.io import wavfile

from anygpu.sources import resolve
from benchmarks.speech import PIPER

pytestmark = pytest.mark.network

MINILM = "hf://Xenova/all-MiniLM-L6-v2"
MINILM_FILES = ["onnx/model.onnx", "config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
# The largest difference allowed between floats. Piper's is the one that its model is held to elsewhere.
TOLERANCES = {
    "fastembed": 1e-5,
    "faster_whisper": 1e-4,
    "magika": 1e-5,
    "optimum": 1e-4,
    "piper": 1e-3,
    "rapidocr": 1e-4,
    "silero_vad": 1e-4,
}
# What each must find, so that two empty results do not pass as equal.
EXPECTED = {
    "faster_whisper": lambda found: len(found["spans"]) == 2,
    "magika": lambda found: found["kinds"] == ["python", "wav", "json"],
    "piper": lambda found: len(found["sound"]) > 22050 and found["sound"].std() > 0.05,
    "rapidocr": lambda found: found["lines"] == onnxruntime_packages.LINES,
    "silero_vad": lambda found: len(found["spans, 16 kHz"]) == 2,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    (folder / "minilm").mkdir()
    for name in MINILM_FILES:
        (folder / "minilm" / Path(name).name).symlink_to(resolve(f"{MINILM}/{name}"))
    for ending in ("", ".json"):
        (folder / f"voice.onnx{ending}").symlink_to(resolve(PIPER + ending))
    subprocess.run(["espeak-ng", "-w", folder / "speech.wav", "The weather is lovely today"], check=True)
    rate, samples = wavfile.read(folder / "speech.wav")
    spoken, pause = signal.resample_poly(samples / 32768, 16000, rate), np.zeros(12000)
    np.save(folder / "speech.npy", np.concatenate([pause, spoken, pause, spoken]).astype(np.float32))
    return folder


def results_of(package, mode, folder):
    variables = {**os.environ, "HF_HUB_OFFLINE": "1"}
    if package == "optimum":
        apart = Path(sys.prefix) / "optimum"
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(apart), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, onnxruntime_packages.__file__, package, mode, folder]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return pickle.loads((folder / f"{package}-{mode}.pickle").read_bytes())


@pytest.mark.parametrize("package", TOLERANCES)
def test_a_package_gives_the_results_that_it_gives_on_onnxruntime(package, folder):
    runs = {mode: results_of(package, mode, folder) for mode in ("after", "before", "absent")}
    expected = runs["after"]["onnxruntime"]
    assert EXPECTED.get(package, bool)(expected), expected
    for mode, results in runs.items():
        assert results["backends"] and "NumPy" not in results["backends"]
        for name, wanted in expected.items():
            got, wanted, case = np.asarray(results["anygpu"][name]), np.asarray(wanted), f"{name}, patched {mode}"
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(got, wanted, rtol=0, atol=TOLERANCES[package], err_msg=case, strict=True)
            else:
                np.testing.assert_array_equal(got, wanted, err_msg=case, strict=True)
