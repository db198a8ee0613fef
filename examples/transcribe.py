"""Transcribe a WAV file with Whisper-tiny, 30 seconds at a time."""

import argparse
import json
import sys
import wave

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

import anygpu
from anygpu.sources import resolve

REPOSITORY = "hf://Xenova/whisper-tiny"
RATE, WINDOW, HOP, BANDS, FRAMES = 16000, 400, 160, 80, 3000
MOST_TOKENS = 448


def read_wav(path: str) -> NDArray[np.float64]:
    """One channel at Whisper's rate."""
    with wave.open(path) as sound:
        channels, width, rate, count = sound.getparams()[:4]
        raw = np.frombuffer(sound.readframes(count), np.uint8).reshape(-1, channels, width)
    # The two highest bytes are enough. Only 8-bit samples are unsigned.
    samples = (raw[..., 0] - 128.0) / 128 if width == 1 else raw[..., -2:].copy().view("<i2")[..., 0] / 32768
    if not (length := len(samples) * RATE // rate):
        raise wave.Error("it holds no sound")
    return np.asarray(np.fft.irfft(np.fft.rfft(samples.mean(1)), length) * RATE / rate, np.float64)


def mel_filters() -> NDArray[np.float64]:
    """Of shape (bands, frequencies)."""
    # Slaney's scale is linear up to 1 kHz, which is 15 mels, and then takes 27 mels for a factor of 6.4.
    mels = np.linspace(0, 15 + 27 * np.log(RATE / 2000) / np.log(6.4), BANDS + 2)
    corners = np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))
    low, middle, high = (corners[start : start + BANDS, None] for start in range(3))
    hertz = np.fft.rfftfreq(WINDOW, 1 / RATE)
    peaks = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle)).clip(0)
    return np.asarray(peaks * 2 / (high - low), np.float64)


def log_mel(audio: NDArray[np.float64]) -> NDArray[np.float32]:
    padded = np.pad(np.pad(audio, (0, FRAMES * HOP - len(audio))), WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[::HOP][:FRAMES]
    power = np.abs(np.fft.rfft(frames * np.hanning(WINDOW + 1)[:-1])) ** 2
    levels = np.log10((mel_filters() @ power.T).clip(1e-10))
    return np.asarray(levels.clip(levels.max() - 8)[None] / 4 + 1, np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wav")
    parser.add_argument("--language", default="en", help="default: %(default)s")
    parser.add_argument("--device", help="gpu, webgpu, numpy, or part of an adapter's name (default: the best)")
    options = parser.parse_args()
    try:
        audio = read_wav(options.wav)
    except (wave.Error, EOFError, ValueError) as error:
        sys.exit(f"error: {options.wav} is not a WAV file of integer samples: {error or 'it ends early'}")

    tokenizer = Tokenizer.from_file(str(resolve(f"{REPOSITORY}/tokenizer.json")))
    config = json.loads(resolve(f"{REPOSITORY}/generation_config.json").read_text(encoding="utf-8"))
    words = ("startoftranscript", options.language, "transcribe", "notimestamps")
    prompt = [tokenizer.token_to_id(f"<|{word}|>") for word in words]
    if None in prompt:
        sys.exit(f"error: Whisper has no language {options.language!r}.")
    encoder = anygpu.load(f"{REPOSITORY}/onnx/encoder_model.onnx", options.device, outputs=["last_hidden_state"])
    model = anygpu.load(f"{REPOSITORY}/onnx/decoder_model_merged.onnx", encoder.device)
    decoder = anygpu.Decoder(model, suppress=config["suppress_tokens"])

    for start in range(0, len(audio), FRAMES * HOP):
        # Given a Tensor, the encoder leaves its result on the GPU.
        heard = encoder(anygpu.tensor(log_mel(audio[start : start + FRAMES * HOP]), device=encoder.device))
        tokens = [int(decoder.start([prompt], {"encoder_hidden_states": heard})[0])]
        while tokens[-1] != config["eos_token_id"] and decoder.length < MOST_TOKENS:
            tokens.append(int(decoder.step()[0]))
        print(tokenizer.decode(tokens).strip())


if __name__ == "__main__":
    try:
        main()
    except (anygpu.Error, OSError) as error:
        sys.exit(f"error: {error}")
