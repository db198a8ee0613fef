"""ONNX's table of operators. `frontends/registry.py` says how a signature is read.

An input that is left out is None. An attribute that a later opset turned into an input arrives as that input, so one
function serves both. Among attributes, `DType` is an element type, `Node` a constant, and `Subgraph` a graph. The
keyword `output_count` is how many outputs the node has, and `noise` a key for random numbers, which differs between
nodes and between runs. Outside the standard domain, an operator's name begins with its domain: "com.microsoft.Gelu".
Only a function with an input annotated `Value` is given sequences and empty optionals. A standard operator with no
function is replaced by its definition, if ONNX has one.
"""

from anygpu.frontends.registry import Operator, Registry

# An operator may mean something else in a later opset, so those are refused until they have been read.
NEWEST_OPSET = 29
DEFAULT_DOMAINS = ("", "ai.onnx")

OPERATORS = Registry(Operator)
operator = OPERATORS.register
