"""Export Whisper-tiny's encoder and decoder, beside a page that transcribes a sound file."""

import argparse
import json

import numpy as np
from writing import main

import anygpu
from anygpu import Tensor, ops
from anygpu.sources import resolve


def export(options: argparse.Namespace) -> None:
    from transcribe import FRAMES, HOP, MOST_TOKENS, REPOSITORY, WINDOW, mel_filters

    # An export is the same from every device, so this needs no GPU.
    encoder = anygpu.load(f"{REPOSITORY}/onnx/encoder_model.onnx", "numpy", outputs=["last_hidden_state"])
    waves = np.fft.rfft(np.diag(np.hanning(WINDOW + 1)[:-1]))
    # A convolution with these gives each frame's spectrum.
    parts = [np.asarray(part[:, None], np.float32) for part in (waves.real, waves.imag)]
    bands = np.asarray(mel_filters().T, np.float32)

    @anygpu.jit
    def listen(audio: Tensor) -> dict[str, Tensor]:
        padded = ops.pad(audio, WINDOW // 2, "reflect")[None, :, None]
        real, imaginary = (ops.conv1d(padded, part, stride=HOP)[:, :FRAMES] for part in parts)
        levels = ops.log10(ops.maximum((real * real + imaginary * imaginary) @ bands, 1e-10))
        return {"heard": encoder((ops.maximum(levels, levels.max() - 8) / 4 + 1).transpose(0, 2, 1))}

    listen.export(options.output / "encoder", {"audio": np.zeros(FRAMES * HOP, np.float32)}, ["webgpu"])

    config = json.loads(resolve(f"{REPOSITORY}/generation_config.json").read_text(encoding="utf-8"))
    model = anygpu.load(f"{REPOSITORY}/onnx/decoder_model_merged.onnx", "numpy")
    anygpu.Decoder(model, suppress=config["suppress_tokens"]).export(
        options.output / "decoder",
        {"encoder_hidden_states": np.zeros((1, FRAMES // 2, 384), np.float32)},
        end_tokens=[config["eos_token_id"]],
        context=MOST_TOKENS,
        tokenizer=f"{REPOSITORY}/tokenizer.json",
        precision="f16",
    )


if __name__ == "__main__":
    main(argparse.ArgumentParser(description=__doc__), "dictate", export)
