"""Rank sentences by how close their meaning is to a question, with the pretrained all-MiniLM-L6-v2."""

import argparse
import sys
import warnings
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

import anygpu
from anygpu.sources import resolve

REPOSITORY = "hf://Xenova/all-MiniLM-L6-v2"
QUESTION = "How do I make my program run faster?"
SENTENCES = (
    "The cat sleeps on the warm windowsill.",
    "Profile the code, then optimise the slowest loop.",
    "She ran the marathon in under three hours.",
    "A graphics card can speed up heavy computations.",
    "Simmer the tomatoes with garlic and basil.",
)


def embed(model: anygpu.Model, sentences: Sequence[str]) -> NDArray[np.float64]:
    """One vector of length 1 for each sentence."""
    tokenizer = Tokenizer.from_file(str(resolve(f"{REPOSITORY}/tokenizer.json")))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(256)
    encodings = tokenizer.encode_batch(list(sentences))
    ids = np.array([encoding.ids for encoding in encodings])
    mask = np.array([encoding.attention_mask for encoding in encodings])

    outputs = model.run({"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})

    sums = (outputs["last_hidden_state"] * mask[..., None]).sum(axis=1)
    return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True), np.float64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default=QUESTION)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--device", help="gpu, webgpu, numpy, or part of an adapter's name (default: the best)")
    arguments = parser.parse_args()
    warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)

    with anygpu.load(f"{REPOSITORY}/onnx/model.onnx", device=arguments.device) as model:
        vectors = embed(model, [arguments.question, *arguments.sentences])
        print(f"Ran all-MiniLM-L6-v2 on {model.device}.\n")

    print(f'Closest in meaning to "{arguments.question}"\n')
    for similarity, sentence in sorted(zip(vectors[1:] @ vectors[0], arguments.sentences), reverse=True):
        print(f"{similarity:6.2f}  {sentence}")


if __name__ == "__main__":
    try:
        main()
    except anygpu.Error as error:
        sys.exit(f"error: {error}")
