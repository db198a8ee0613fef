"""Reads what `encoding.encode_whole` wrote."""

from collections.abc import Callable
from typing import Any, get_args

from anygpu.plan.encoding import Json
from anygpu.plan.plan import Buffer, Check, Feature, Guard, Plan, Port, RangeCheck, Step, Work
from anygpu.plan.template import ShaderTemplate

_STEPS = {kind.__name__.lower(): kind for kind in get_args(Step)}


def decode(document: Json) -> Plan:
    plan: Plan = _made(Plan, document)
    return plan


def _made(kind: type, fields: Json) -> Any:
    return kind(**{name: _FIELDS.get(name, _frozen)(value) for name, value in fields.items() if name != "op"})


def _frozen(value: Any) -> Any:
    return tuple([_frozen(item) for item in value]) if type(value) is list else value


def decode_guards(guards: list[Json]) -> tuple[Guard, ...]:
    return tuple(_made(Guard, guard) for guard in guards)


def _each(make: Callable[[Any], Any]) -> Callable[[list[Any]], tuple[Any, ...]]:
    return lambda items: tuple(map(make, items))


def _port(fields: Json) -> Any:
    return _made(Port, fields)


# How the fields that hold more than numbers and strings are read, wherever they stand.
_FIELDS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("steps", "then", "otherwise", "body", "stacks"), _each(lambda x: _made(_STEPS[x["op"]], x))),
    "inputs": _each(_port),
    "outputs": _each(_port),
    "guards": decode_guards,
    "buffers": _each(lambda buffer: _made(Buffer, buffer)),
    "checks": _each(lambda check: _made(RangeCheck if "products" in check else Check, check)),
    "features": _each(Feature),
    "templates": _each(lambda template: template and ShaderTemplate(*_frozen(template))),
    "work": lambda work: Work(**{name: _frozen(value) for name, value in work.items()}),
}
