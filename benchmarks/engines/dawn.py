"""What the engines that run on Dawn under Node have in common, so that they are timed alike."""

import re
from collections.abc import Mapping

from benchmarks.engines import Settings
from benchmarks.node import Node

_SOFTWARE = re.compile("llvmpipe|lavapipe|swiftshader|software|basic.render", re.IGNORECASE)
# V8 optimises a function only after many calls.
_RUNS_TO_OPTIMISE = 40


def adapter_name(adapter: Mapping[str, object], settings: Settings) -> str:
    """Only a quick run may have a software adapter."""
    name = str(adapter["device"] or adapter["description"])
    if (adapter.get("isFallbackAdapter") or _SOFTWARE.search(str(list(adapter.values())))) and not settings.quick:
        raise RuntimeError(f"Dawn took a software adapter, {name}")
    return name


def warm_up(node: Node, settings: Settings) -> None:
    for _ in range(0 if settings.quick else _RUNS_TO_OPTIMISE):
        node.ask("time")


def steady_seconds(node: Node, settings: Settings) -> float:
    return settings.median(lambda: node.ask("time"), fewest=25)
