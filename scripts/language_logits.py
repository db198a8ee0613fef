"""Stores the logits that transformers gives for the tests' tiny language models. Needs torch and transformers."""

import importlib
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM


def main() -> None:
    sys.path.append(str(Path(__file__).resolve().parent.parent / "tests" / "helpers"))
    files = importlib.import_module("language_files")
    logits = {}
    for name in files.CONFIGS:
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            model, report = AutoModelForCausalLM.from_pretrained(
                files.write_folder(Path(folder), name), attn_implementation="eager", output_loading_info=True
            )
            if any(report.values()):
                raise SystemExit(f"{name} does not load cleanly: {report}")
            logits[name] = model(torch.tensor([files.TOKENS])).logits[0].numpy()
            short = model(torch.tensor([files.TOKENS[: files.SHORT]])).logits[0].numpy()
            if not np.allclose(short, logits[name][: files.SHORT], atol=1e-4):
                logits[f"{name} short"] = short
    np.savez_compressed(files.EXPECTED, **logits)


if __name__ == "__main__":
    main()
