"""Evaluates what PyTorch writes about sizes: SymPy's expressions, and guards in Python. Nothing is executed.

2*s0 + 1        Mul(Integer(2), Symbol('s0', positive=True))        L['x'].size()[1] % 2 == 0
"""

import ast
import functools
from collections.abc import Callable, Mapping
from typing import Any

from anygpu.errors import UnsupportedError, quoted
from anygpu.frontends.torch.scalars import FUNCTIONS, as_number, function_named

_SYNTAX: dict[type, str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.LShift: "lshift", ast.RShift: "rshift", ast.BitAnd: "and_", ast.BitOr: "or_",
    ast.BitXor: "xor", ast.USub: "neg", ast.UAdd: "pos", ast.Not: "not_", ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt",
    ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.And: "and_", ast.Or: "or_",
}  # fmt: skip
_CALLS = {
    "Add": "add", "Mul": "mul", "Pow": "pow", "PowByNatural": "pow", "FloorDiv": "floordiv", "CleanDiv": "floordiv",
    "Mod": "mod", "PythonMod": "mod", "Max": "sym_max", "max": "sym_max", "Min": "sym_min", "min": "sym_min",
    "Integer": "pos", "int": "trunc", "float": "sym_float", "ToFloat": "sym_float", "TruncToInt": "trunc",
    "FloorToInt": "floor", "CeilToInt": "ceil", "IntTrueDiv": "truediv", "FloatTrueDiv": "truediv", "sqrt": "sym_sqrt",
}  # fmt: skip


class Formula:
    def __init__(self, text: str) -> None:
        self.text = text
        try:
            self._tree = ast.parse(text.strip(), mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise self._unknown() from None

    @property
    def symbol(self) -> str | None:
        """Its name, if the formula is one symbol and no more."""
        return _symbol(self._tree)

    @functools.cached_property
    def symbols(self) -> set[str]:
        called = {node.func for node in ast.walk(self._tree) if isinstance(node, ast.Call)}
        return {name for node in ast.walk(self._tree) if node not in called and (name := _symbol(node))}

    def value(self, symbols: Mapping[str, Any], inputs: Callable[[list[str]], Any] | None = None) -> Any:
        """`inputs` gives the shape of the tensor, or the integer, at the keys that follow `L`."""

        def found(node: ast.expr) -> Any:
            if name := _symbol(node):
                return symbols[name]
            match node:
                case ast.Constant(value=int() | float() as number):
                    return number
                case ast.BinOp(left=left, op=op, right=right):
                    return FUNCTIONS[_SYNTAX[type(op)]](found(left), found(right))
                case ast.Compare(left=left, ops=[test], comparators=[right]):
                    return FUNCTIONS[_SYNTAX[type(test)]](found(left), found(right))
                case ast.UnaryOp(op=sign, operand=operand):
                    return FUNCTIONS[_SYNTAX[type(sign)]](found(operand))
                case ast.BoolOp(op=join, values=parts):
                    # Lazily, so that a part that does not matter records no guard.
                    return (all if isinstance(join, ast.And) else any)(as_number(found(part)) for part in parts)
                case ast.IfExp(test=condition, body=then, orelse=otherwise):
                    return found(then if as_number(found(condition)) else otherwise)
                case ast.Subscript(ast.Call(ast.Attribute(tensor, "size")), ast.Constant(int() as axis)) if inputs:
                    return inputs(_keys(tensor))[axis]
                case ast.Subscript() | ast.Attribute() if inputs:
                    return inputs(_keys(node))
                case ast.Call(ast.Name(called) | ast.Attribute(attr=called), arguments):
                    if function := function_named(_CALLS.get(called, called)):
                        values = list(map(found, arguments))
                        return function(*values) if len(values) < 2 else functools.reduce(function, values)
            raise KeyError(node)

        try:
            return found(self._tree)
        except (LookupError, TypeError, RecursionError):
            raise self._unknown() from None

    def _unknown(self) -> UnsupportedError:
        return UnsupportedError(f"the program's sizes depend on {quoted(self.text[:200])}, which anygpu cannot read.")


def _symbol(node: ast.AST) -> str | None:
    match node:
        case ast.Name(name) | ast.Call(ast.Name("Symbol"), [ast.Constant(str() as name)]):
            return name
    return None


def _keys(node: ast.expr) -> list[str]:
    match node:
        case ast.Name("L"):
            return []
        case ast.Subscript(inner, ast.Constant(key)):
            return [*_keys(inner), str(key)]
        case ast.Attribute(inner, field):
            return [*_keys(inner), field]
    raise KeyError(node)
