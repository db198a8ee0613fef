"""Compiles a graph to a plan."""

from anygpu.compiler.assemble import Chooser, Compiled, Piece, Signature, compile_graph, compile_group, first_candidate

__all__ = ["Chooser", "Compiled", "Piece", "Signature", "compile_graph", "compile_group", "first_candidate"]
