"""Translates into GLSL ES 3.00 the subset of WGSL that the library and the scalar table are written in."""

import re
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_TOKEN = re.compile(r"0x\w+(?:-\d+f)?|\d+\.?\d*(?:e-?\d+)?[uf]?|\w+|\{\d\}|->|(?:<<|>>|[-+*/=!<>])=|<<|>>|&&|\|\||\S")

_VECTORS = {"float": "vec", "int": "ivec", "uint": "uvec", "bool": "bvec"}
TYPES = {"f32": "float", "i32": "int", "u32": "uint", "bool": "bool"}
TYPES |= {f"vec{n}{kind[0]}": f"{_VECTORS[TYPES[kind]]}{n}" for kind in ("f32", "i32", "u32") for n in (2, 3, 4)}

# From the loosest to the tightest, in both languages.
_LEVELS = ["||", "&&", "|", "^", "&", "== !=", "< > <= >=", "<< >>", "+ -", "* / %"]
_BINDING = {sign: level for level, signs in enumerate(_LEVELS) for sign in signs.split()}
_COMPARISONS = {
    "<": "lessThan",
    ">": "greaterThan",
    "<=": "lessThanEqual",
    ">=": "greaterThanEqual",
    "==": "equal",
    "!=": "notEqual",
}
# Each built-in's name in GLSL, and the type of its result if that is not its argument's.
_BUILT_INS: dict[str, tuple[str, str | None]] = {
    **{name: (name, None) for name in ("abs", "sign", "floor", "ceil", "sqrt", "exp", "log", "min", "max")},
    "countLeadingZeros": ("countLeadingZeros", None),
    "round": ("roundEven", None),
    "inverseSqrt": ("inversesqrt", None),
    "all": ("all", "bool"),
    "any": ("any", "bool"),
    "pack2x16float": ("packHalf2x16", "uint"),
    "unpack2x16float": ("unpackHalf2x16", "vec2"),
}
_RESERVED = {"half": "half_", "inverse": "inverse_"}


class _Term(NamedTuple):
    text: str
    type: str


def signatures(source: str) -> dict[str, str]:
    """The GLSL type that each function of a WGSL text returns."""
    return {name: TYPES[result] for name, result in re.findall(r"^fn (\w+)\(.*\) -> (\w+) {", source, re.MULTILINE)}


def function(source: str, results: Mapping[str, str]) -> str:
    return _Translator(source, results, {}).function()


def expression(source: str, results: Mapping[str, str], variables: Mapping[str, str]) -> str:
    translator = _Translator(source, results, variables)
    text = translator.expression().text
    assert not translator.tokens, f"{source} is more than an expression"
    return text


class _Translator:
    """Prints as it parses. GLSL infers no types, so each term carries its own."""

    def __init__(self, source: str, results: Mapping[str, str], variables: Mapping[str, str]) -> None:
        self.tokens = deque(_TOKEN.findall(re.sub(r"//.*", "", source)))
        self._results, self._variables = results, dict(variables)

    def function(self) -> str:
        self._expect("fn")
        name, parameters = self.tokens.popleft(), []
        self._expect("(")
        while not self._accept(")"):
            parameter = self.tokens.popleft()
            self._expect(":")
            parameters.append(self._declare(parameter, TYPES[self.tokens.popleft()]))
            self._accept(",")
        self._expect("->")
        return "\n".join(self._block(f"{TYPES[self.tokens.popleft()]} {name}({', '.join(parameters)})"))

    def expression(self, loosest: int = 0) -> _Term:
        left = self._unary()
        while self.tokens and _BINDING.get(self.tokens[0], -1) >= loosest:
            sign = self.tokens.popleft()
            left = _binary(sign, left, self.expression(_BINDING[sign] + 1))
        return left

    def _accept(self, token: str) -> bool:
        found = bool(self.tokens) and self.tokens[0] == token
        if found:
            self.tokens.popleft()
        return found

    def _expect(self, token: str) -> None:
        found = self.tokens.popleft()
        assert found == token, f"expected {token}, not {found}"

    def _declare(self, name: str, type_: str) -> str:
        self._variables[name] = type_
        return f"{type_} {_RESERVED.get(name, name)}"

    def _block(self, head: str) -> list[str]:
        self._expect("{")
        lines: list[str] = []
        while not self._accept("}"):
            lines += self._statement()
        return [f"{head} {{", *(f"    {line}" for line in lines), "}"]

    def _statement(self) -> list[str]:
        if self._accept("if"):
            return self._block(f"if {self.expression().text}")
        if self._accept("for"):
            self._expect("(")
            start = self._assignment(";")
            condition = self.expression().text
            self._expect(";")
            return self._block(f"for ({start}; {condition}; {self._assignment(')')})")
        if self._accept("return"):
            value = self.expression().text
            self._expect(";")
            return [f"return {value};"]
        return [f"{self._assignment(';')};"]

    def _assignment(self, end: str) -> str:
        declares = self._accept("let") or self._accept("var")
        name, sign = self.tokens.popleft(), self.tokens.popleft()
        value = self.expression()
        self._expect(end)
        if declares:
            return f"{self._declare(name, value.type)} = {value.text}"
        assert sign in ("=", "+=", "-=", "*=", "<<=", ">>="), f"{sign} is not translated"
        return f"{_RESERVED.get(name, name)} {sign} {_as(value, self._variables[name]).text}"

    def _unary(self) -> _Term:
        if self.tokens[0] in ("-", "!", "~"):
            sign, operand = self.tokens.popleft(), self._unary()
            return _Term(sign + operand.text, operand.type)
        term = self._primary()
        while True:
            if self._accept("."):
                lanes = self.tokens.popleft()
                term = _Term(f"{term.text}.{lanes}", _vector(_element(term.type), len(lanes)))
            elif self._accept("["):
                term = _Term(f"{term.text}[{self.expression().text}]", _element(term.type))
                self._expect("]")
            else:
                return term

    def _primary(self) -> _Term:
        token = self.tokens.popleft()
        if token == "(":
            inner = self.expression()
            self._expect(")")
            return _Term(f"({inner.text})", inner.type)
        if token[0].isdigit():
            return _number(token)
        if token in ("true", "false"):
            return _Term(token, "bool")
        if token == "bitcast":
            self._expect("<")
            target = TYPES[self.tokens.popleft()]
            self._expect(">")
            return _bitcast(self._arguments()[0], target)
        if self.tokens and self.tokens[0] == "(":
            return self._call(token, self._arguments())
        return _Term(_RESERVED.get(token, token), self._variables[token])

    def _arguments(self) -> list[_Term]:
        self._expect("(")
        arguments = []
        while not self._accept(")"):
            arguments.append(self.expression())
            self._accept(",")
        return arguments

    def _call(self, name: str, arguments: Sequence[_Term]) -> _Term:
        if name in TYPES:
            return _called(TYPES[name], arguments or [_Term("0", "int")], TYPES[name])
        if name in self._results:
            return _called(name, arguments, self._results[name])
        if name == "array":
            array = f"{arguments[0].type}[{len(arguments)}]"
            return _called(array, arguments, array)
        if name == "fma":
            a, b, c = arguments
            return _Term(f"(({a.text}) * ({b.text}) + ({c.text}))", a.type)
        if name == "select":
            no, yes = _alike(*arguments[:2])
            if yes.type == "uvec2" and arguments[2].type == "bool":
                return _called("select_words", arguments, yes.type)
            if arguments[2].type == "bool":
                return _Term(f"({arguments[2].text} ? {yes.text} : {no.text})", yes.type)
            assert _element(yes.type) == "float", "GLSL selects only floats by lane"
            return _called("mix", arguments, yes.type)
        if name in ("exp", "log") and arguments[0].type == "float":
            return _called(f"{name}_of_any", arguments, "float")
        renamed, result = _BUILT_INS[name]
        arguments = _alike(*arguments) if len(arguments) == 2 else arguments
        return _called(renamed, arguments, result or arguments[0].type)


def _number(token: str) -> _Term:
    if token.startswith("0x") and "p" in token:
        return _Term(repr(float.fromhex(token.removesuffix("f"))), "float")
    is_float = not token.startswith("0x") and ("." in token or "e" in token)
    return _Term(token, "float" if is_float else "uint" if token.endswith("u") else "int")


def _called(name: str, arguments: Sequence[_Term], result: str) -> _Term:
    return _Term(f"{name}({', '.join(argument.text for argument in arguments)})", result)


def _binary(sign: str, left: _Term, right: _Term) -> _Term:
    if sign in ("<<", ">>"):
        return _Term(f"{left.text} {sign} {right.text}", left.type)
    left, right = _alike(left, right)
    result = left.type if _width(left.type) > 1 else right.type
    if sign in _COMPARISONS and _width(result) > 1:
        return _called(_COMPARISONS[sign], (left, right), _vector("bool", _width(result)))
    if sign in ("/", "%") and _element(result) == "int":
        # GLSL leaves both undefined for negative operands.
        return _called("divide_i32" if sign == "/" else "fmod_i32", (left, right), result)
    return _Term(f"{left.text} {sign} {right.text}", "bool" if sign in _COMPARISONS else result)


def _bitcast(value: _Term, target: str) -> _Term:
    before, after = _element(value.type), _element(target)
    if before == after:
        return _Term(f"({value.text})", target)
    name = f"{before}BitsTo{after.title()}" if "float" in (before, after) else target
    return _called(name, [value], target)


def _alike(a: _Term, b: _Term) -> tuple[_Term, _Term]:
    return _as(a, b.type), _as(b, a.type)


def _as(term: _Term, type_: str) -> _Term:
    """In WGSL, a plain whole number takes the type of what it meets."""
    if not term.text.isdigit():
        return term
    return _Term(term.text + {"float": ".0", "uint": "u", "int": ""}[_element(type_)], _element(type_))


def _element(type_: str) -> str:
    return next((name for name, prefix in _VECTORS.items() if type_.startswith(prefix)), type_.partition("[")[0])


def _width(type_: str) -> int:
    return int(type_[-1]) if type_[-1].isdigit() else 1


def _vector(element: str, width: int) -> str:
    return element if width == 1 else f"{_VECTORS[element]}{width}"
