"""Compiles a graph to a plan."""

from anygpu.compiler.assemble import Chooser, Compiled, Shard, Signature, compile_graph, compile_group, first_candidate

__all__ = ["Chooser", "Compiled", "Shard", "Signature", "compile_graph", "compile_group", "first_candidate"]
