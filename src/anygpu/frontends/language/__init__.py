"""Reads language models. GGUF and safetensors hold no graph, so architectures.py builds one for each that it knows."""

from anygpu.frontends.language.checkpoint import Checkpoint, read_checkpoint
from anygpu.frontends.language.reader import read_gguf, read_safetensors

__all__ = ["Checkpoint", "read_checkpoint", "read_gguf", "read_safetensors"]
