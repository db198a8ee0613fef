"""Generating token by token, with the key-value cache on the GPU."""

from anygpu.api.decoding.decoder import Decoder

__all__ = ["Decoder"]
