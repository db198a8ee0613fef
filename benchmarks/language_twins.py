"""Llama-shaped models with random Q4_0 weights and no vocabulary, and their logits in NumPy."""

import functools
import math
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from benchmarks.cases import Array

_Q4_0 = gguf.GGMLQuantizationType.Q4_0
_BLOCK, _BLOCK_BYTES = gguf.GGML_QUANT_SIZES[_Q4_0]
_EPSILON, _ROPE_BASE = 1e-5, 10000.0
# Each task of the reference takes so much of a matrix, and dequantises so many rows at a time.
_SHARE_BYTES, _ROWS = 1 << 20, 64


class Twin(NamedTuple):
    width: int
    hidden: int
    layers: int
    heads: int
    key_heads: int
    vocabulary: int

    def matrices(self) -> dict[str, tuple[int, int]]:
        width, hidden, keys = self.width, self.hidden, self.width // self.heads * self.key_heads
        layer = {"attn_q": (width, width), "attn_k": (keys, width), "attn_v": (keys, width)}
        layer |= {"attn_output": (width, width), "ffn_gate": (hidden, width), "ffn_up": (hidden, width)}
        layer |= {"ffn_down": (width, hidden)}
        ends = dict.fromkeys(["token_embd", "output"], (self.vocabulary, width))
        return ends | {f"blk.{i}.{name}": shape for i in range(self.layers) for name, shape in layer.items()}


# The shapes of SmolLM2-135M, Llama 3.2 1B and Llama 3.1 8B.
TWINS = {
    "135M": Twin(576, 1536, 30, 9, 3, 49152),
    "1B": Twin(2048, 8192, 16, 32, 8, 128256),
    "8B": Twin(4096, 14336, 32, 32, 8, 128256),
}
TINY = Twin(128, 256, 2, 2, 1, 512)


def write(twin: Twin, path: Path) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(8192)
    writer.add_embedding_length(twin.width)
    writer.add_feed_forward_length(twin.hidden)
    writer.add_block_count(twin.layers)
    writer.add_head_count(twin.heads)
    writer.add_head_count_kv(twin.key_heads)
    writer.add_layer_norm_rms_eps(_EPSILON)
    writer.add_rope_dimension_count(twin.width // twin.heads)
    writer.add_rope_freq_base(_ROPE_BASE)
    writer.add_vocab_size(twin.vocabulary)
    writer.add_tokenizer_model("none")
    matrices = twin.matrices()
    with ThreadPoolExecutor() as threads:
        for name, blocks in zip(matrices, threads.map(_blocks, range(len(matrices)), matrices.values())):
            writer.add_tensor(f"{name}.weight", blocks, raw_dtype=_Q4_0)
    random = np.random.default_rng(0)
    for name in ["output", *(f"blk.{i}.{part}" for i in range(twin.layers) for part in ("attn", "ffn"))]:
        writer.add_tensor(f"{name}_norm.weight", random.uniform(0.8, 1.2, twin.width).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _blocks(seed: int, shape: tuple[int, int]) -> Array:
    """Random bytes, but for each block's scale. It keeps its random sign, and has a size that keeps values near 1."""
    rows, inputs = shape
    words = np.random.SFC64(seed).random_raw(rows * inputs // _BLOCK * _BLOCK_BYTES // 8)
    scales = words.view(np.uint16)[:: _BLOCK_BYTES // 2]
    scales &= 0x8000
    scales |= np.float16(0.1 / math.sqrt(inputs)).view(np.uint16)
    return words.view(np.uint8).reshape(rows, -1)


@functools.cache
def _tensors(path: Path) -> dict[str, Array]:
    return {x.name.removesuffix(".weight"): np.asarray(x.data) for x in gguf.GGUFReader(path).tensors}


def _product(path: Path, name: str, x: Array, rows: Array) -> Array:
    blocks = _tensors(path)[name][rows[0] : rows[-1] + 1]
    parts = (gguf.dequantize(blocks[start : start + _ROWS], _Q4_0) for start in range(0, len(blocks), _ROWS))
    # A matrix product would start BLAS's threads in every process.
    return np.concatenate([np.einsum("ti,oi->to", x, part) for part in parts], 1)


def logits(twin: Twin, path: Path, tokens: list[int], pool: Executor) -> Array:
    """From the file, through `gguf`'s own reader and dequantiser. The pool shares out each matrix's rows."""
    tensors, count, size = _tensors(path), len(tokens), twin.width // twin.heads
    turns = np.exp(1j * np.outer(range(count), _ROPE_BASE ** (-np.arange(0, size, 2) / size))).astype(np.complex64)

    def linear(x: Array, name: str) -> Array:
        shares = np.array_split(np.arange(len(tensors[name])), -(-tensors[name].size // _SHARE_BYTES))
        return np.concatenate(list(pool.map(functools.partial(_product, path, name, x), shares)), 1)

    def norm(x: Array, name: str) -> Array:
        return np.asarray(x / np.sqrt(np.mean(x * x, -1, keepdims=True) + _EPSILON) * tensors[f"{name}_norm"])

    def attention(x: Array, layer: str) -> Array:
        q, k, v = (linear(x, f"{layer}.attn_{part}").reshape(count, twin.key_heads, -1, size) for part in "qkv")
        # GGUF's Llama turns neighbouring features.
        q, k = ((y.view(np.complex64) * turns[:, None, None]).view(np.float32) for y in (q, k))
        scores = np.einsum("qhgf,khf->hgqk", q, k[:, :, 0]) / math.sqrt(size)
        shares = np.tril(np.exp(scores - scores.max(-1, keepdims=True)))
        mixed = np.einsum("hgqk,khf->qhgf", shares / shares.sum(-1, keepdims=True), v[:, :, 0])
        return linear(mixed.reshape(count, -1), f"{layer}.attn_output")

    x = gguf.dequantize(tensors["token_embd"][tokens], _Q4_0)
    for layer in (f"blk.{i}" for i in range(twin.layers)):
        x = x + attention(norm(x, f"{layer}.attn"), layer)
        gate, up = (linear(norm(x, f"{layer}.ffn"), f"{layer}.ffn_{part}") for part in ("gate", "up"))
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.ffn_down")
    return linear(norm(x, "output"), "output")
