"""Uses a package that is built on ONNX Runtime, as its own docs do. test_onnxruntime_packages.py runs this file.

    python onnxruntime_packages.py PACKAGE MODE FOLDER

FOLDER has the inputs, and gets the results. The mode "after" uses the package as it is, patches, and uses it again.
"before" patches first, and "absent" also hides ONNX Runtime. No package may reach the network.
"""

import pickle
import sys
import warnings
from pathlib import Path

import numpy as np

TEXTS = ["A cat sits on the mat.", "Compilers turn graphs into a few fused kernels, and then replay them.", "Hello"]
LINES = ["Bring your own code", "Invoice 2048: paid"]


def rapidocr(folder):
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr import RapidOCR

    picture = Image.new("RGB", (384, 128), "white")
    for place, line in enumerate(LINES):
        ImageDraw.Draw(picture).text((12, 16 + 56 * place), line, "black", ImageFont.load_default(32))
    # By default it enlarges a picture to 736 pixels, which takes a software adapter long.
    found = RapidOCR(params={"Det.limit_side_len": 128})(np.asarray(picture))
    return {"lines": list(found.txts), "boxes": found.boxes, "scores": found.scores}


def magika(folder):
    from magika import Magika

    files = [Path(__file__), folder / "speech.wav", folder / "minilm/config.json"]
    found = Magika().identify_paths([file.resolve() for file in files])
    return {"kinds": [str(x.output.label) for x in found], "scores": [x.score for x in found]}


def silero_vad(folder):
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    speech, results = torch.from_numpy(np.load(folder / "speech.npy")), {}
    for name, options, step in (("16 kHz", {}, 1), ("8 kHz", {}, 2), ("opset 15", {"opset_version": 15}, 1)):
        model = load_silero_vad(onnx=True, **options)
        spans = get_speech_timestamps(speech[::step], model, sampling_rate=16000 // step)
        results[f"spans, {name}"] = [(span["start"], span["end"]) for span in spans]
        results[f"chances, {name}"] = model.audio_forward(speech[::step].repeat(2, 1), 16000 // step).numpy()
    return results


def faster_whisper(folder):
    from faster_whisper import vad

    vad.get_vad_model.cache_clear()
    speech = np.load(folder / "speech.npy")
    spans = vad.get_speech_timestamps(speech, vad.VadOptions(min_silence_duration_ms=300, speech_pad_ms=30))
    chances = vad.get_vad_model()(speech[: len(speech) // 512 * 512].copy())
    return {"spans": [(span["start"], span["end"]) for span in spans], "chances": chances}


def piper(folder):
    from piper import PiperVoice, SynthesisConfig

    # The two runtimes draw different random numbers.
    quiet = SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)
    chunks = PiperVoice.load(folder / "voice.onnx").synthesize("Hello there. It works.", quiet)
    return {"sound": np.concatenate([chunk.audio_float_array for chunk in chunks])}


def fastembed(folder):
    from fastembed import TextEmbedding

    model = TextEmbedding(
        "sentence-transformers/all-MiniLM-L6-v2", str(folder / "cache"), specific_model_path=str(folder / "minilm")
    )
    return {"vectors": np.stack([*model.embed(TEXTS, batch_size=2)])}


def optimum(folder):
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(folder / "minilm")(TEXTS, padding=True, return_tensors="pt")
    model = ORTModelForFeatureExtraction.from_pretrained(folder / "minilm")
    plain = model(**tokens).last_hidden_state.numpy()
    model.use_io_binding = True
    return {"plain": plain, "bound": model(**tokens).last_hidden_state.numpy()}


def refuse_the_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        raise SystemExit(f"The package tried to reach the network: {event}")


def main(package, mode, folder):
    sys.addaudithook(refuse_the_network)
    if mode == "absent":
        sys.modules["onnxruntime"] = None
    use, results = globals()[package], {}
    if mode == "after":
        results["onnxruntime"] = use(folder)

    import anygpu

    devices, run = [], anygpu.Model.run
    anygpu.Model.run = lambda model, *given, **named: devices.append(model.device) or run(model, *given, **named)
    # A model that stays on ONNX Runtime would warn.
    warnings.simplefilter("error", anygpu.AnygpuWarning)
    anygpu.patch_onnxruntime("webgpu")
    results["anygpu"] = use(folder)
    results["backends"] = {device.backend for device in devices}
    (folder / f"{package}-{mode}.pickle").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
