"""Speak a sentence with a Piper voice, and write it as a WAV file. espeak-ng turns the text into phonemes."""

import argparse
import json
import re
import shutil
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np

import anygpu
from anygpu.sources import resolve

VOICE = "hf://rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def phonemes_of(text: str, language: str) -> str:
    """espeak-ng drops punctuation, which the voice needs, so each clause goes to it alone."""
    if not shutil.which("espeak-ng"):
        sys.exit("error: this example needs the program espeak-ng.")
    clauses = []
    for words, marks in re.findall(r"(.+?)([,.;:!?]+(?=\s|$)|$)", " ".join(text.split())):
        command = ["espeak-ng", "-q", "--ipa", "-v", language, "--stdin"]
        spoken = subprocess.run(command, input=words, capture_output=True, encoding="utf-8", check=True).stdout
        clauses.append(" ".join(spoken.split()) + marks)
    return " ".join(clauses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", default="The quick brown fox jumps over the lazy dog.")
    parser.add_argument("--output", type=Path, default="speech.wav", help="default: %(default)s")
    parser.add_argument("--voice", default=VOICE, help="a Piper model, with its .onnx.json beside it")
    parser.add_argument("--device", help="gpu, webgpu, numpy, or part of an adapter's name (default: the best)")
    options = parser.parse_args()

    config = json.loads(resolve(f"{options.voice}.json").read_text(encoding="utf-8"))
    table = config["phoneme_id_map"]
    phonemes = [phoneme for phoneme in phonemes_of(options.text, config["espeak"]["voice"]) if phoneme in table]
    if not phonemes:
        sys.exit("error: the text has nothing to speak.")
    ids = [number for phoneme in ["^", *phonemes] for number in table[phoneme] + table["_"]] + table["$"]
    scales = [config["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")]
    with anygpu.load(options.voice, device=options.device) as model:
        feeds = {"input": [ids], "input_lengths": [len(ids)], "scales": scales}
        audio = model.run(feeds | ({"sid": [0]} if config["num_speakers"] > 1 else {}))["output"].ravel()

    with options.output.open("wb") as file, wave.open(file, "wb") as sound:
        sound.setparams((1, 2, config["audio"]["sample_rate"], 0, "NONE", ""))
        sound.writeframes((np.clip(audio, -1, 1) * 32767).astype("<i2").tobytes())
    print(f"Wrote {options.output}: {len(audio) / config['audio']['sample_rate']:.1f} s")


if __name__ == "__main__":
    try:
        main()
    except (anygpu.Error, OSError) as error:
        sys.exit(f"error: {error}")
