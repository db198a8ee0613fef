"""The NumPy evaluator: it folds constants, checks kernels, and runs models where there is no GPU."""

from anygpu.graph.reference.evaluate import evaluate, evaluate_node

__all__ = ["evaluate", "evaluate_node"]
