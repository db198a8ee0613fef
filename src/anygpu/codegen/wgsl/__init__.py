"""Turns expressions and kernel bodies into shader text."""

from anygpu.codegen.storage import Storage, Write
from anygpu.codegen.wgsl.builder import Launch, Shader
from anygpu.codegen.wgsl.printer import LANES, literal, type_of

__all__ = ["LANES", "Launch", "Shader", "Storage", "Write", "literal", "type_of"]
