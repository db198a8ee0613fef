"""Compiles a graph to a plan."""

from anygpu.compiler.assemble import Chooser, Compiled, Signature, compile_graph, compile_group, first_candidate

__all__ = ["Chooser", "Compiled", "Signature", "compile_graph", "compile_group", "first_candidate"]
