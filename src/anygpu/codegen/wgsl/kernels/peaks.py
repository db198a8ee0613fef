"""The peaks of a tensor whose own kernel cannot gather them, such as an input."""

from anygpu.codegen.peaks import gathered
from anygpu.codegen.target import Target
from anygpu.codegen.task import Task
from anygpu.codegen.wgsl import Launch, Shader
from anygpu.codegen.wgsl.kernels.registry import Candidate, kernel
from anygpu.graph import Node, ir
from anygpu.graph.expr import Dim, Expr, ceil_div, const, divisible, minimum, unravel

_THREADS, _TURNS = 128, 4


@kernel(ir.Peaks)
def peaks(node: Node, target: Target) -> list[Candidate]:
    (x,) = node.inputs
    lanes = 4 if divisible(x.size, 4) else 1
    count = x.size // lanes

    def build(task: Task) -> list[Launch]:
        def load(i: Dim) -> list[Expr]:
            values = [task.load(x, unravel(i * lanes + lane, x.shape)) for lane in range(lanes)]
            return [gathered(value, const(True, "bool")) for value in values]

        shader = Shader(_THREADS, ceil_div(count, _THREADS * _TURNS))
        # An element that is read twice changes nothing.
        shader.loader("load", {"i": shader.workgroups * _THREADS * _TURNS}, lambda i: load(minimum(i, count - 1)))
        shader.line(*(f"_ = load((group * {_TURNS} + {turn}) * {_THREADS} + thread);" for turn in range(_TURNS)))
        assert task.gathering is not None
        shader.gather(task.gathering)
        return [shader.finish()]

    return [Candidate("peaks", build)]
