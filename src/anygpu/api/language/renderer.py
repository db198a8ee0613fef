"""The program that renders chat templates. It answers each line of JSON on its input with one on its output.

Jinja's sandbox keeps a template from Python's insides, but not from looping for ever or filling the memory, and one
call of a string method can do either. So this runs as a process of its own, which ends itself at the limits.
"""

import faulthandler
import functools
import json
import sys
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox


class _Generation(ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _RefusalError(Exception):
    """The template does not accept the messages."""


def _refuse(message: object) -> NoReturn:
    raise _RefusalError(message)


def _to_json(value: object, ensure_ascii: bool = False, indent: Any = None, **layout: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)


@functools.cache
def _compiled(source: str) -> jinja2.Template:
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return environment.from_string(source)


def _answer(source: str, variables: dict[str, Any], longest: int) -> tuple[str, str]:
    try:
        text = _compiled(source).render(variables)
    except _RefusalError as error:
        return "refusal", str(error)[:1000]
    except MemoryError:
        return "memory", ""
    except Exception as error:
        return "failure", f"{type(error).__name__}: {error}"[:1000]
    return ("text", text) if len(text) <= longest else ("failure", f"it writes {len(text):,} characters")


def main(seconds: float, memory: int) -> None:
    if sys.platform == "linux":
        import resource

        hard = resource.getrlimit(resource.RLIMIT_AS)[1]
        resource.setrlimit(resource.RLIMIT_AS, (memory if hard < 0 else min(memory, hard), hard))
    for line in sys.stdin.buffer:
        # Its timer needs no interpreter lock, so it also ends a long call into C.
        faulthandler.dump_traceback_later(seconds, exit=True)
        answer = _answer(*json.loads(line))
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
