"""Turns expressions and kernel bodies into shader text."""

from anygpu.shader.builder import Launch, Shader
from anygpu.shader.storage import Storage, Write
from anygpu.shader.wgsl import LANES, literal, type_of

__all__ = ["LANES", "Launch", "Shader", "Storage", "Write", "literal", "type_of"]
