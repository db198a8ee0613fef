"""What the engines that run on Dawn under Node have in common, so that they are timed alike."""

import re
from collections.abc import Mapping

from benchmarks.engines import Settings
from benchmarks.node import Node

_SOFTWARE = re.compile("llvmpipe|lavapipe|swiftshader|software|basic.render", re.IGNORECASE)
# V8 optimises a function only after many calls.
_RUNS_TO_OPTIMISE = 40
_RUNS_IN_A_LOOP = 10


def adapter_name(adapter: Mapping[str, object], settings: Settings) -> str:
    """Only a quick run may have a software adapter."""
    name = str(adapter["device"] or adapter["description"])
    if (adapter.get("isFallbackAdapter") or _SOFTWARE.search(str(list(adapter.values())))) and not settings.quick:
        raise RuntimeError(f"Dawn took a software adapter, {name}")
    return name


def warm_up(node: Node, settings: Settings) -> None:
    for _ in range(0 if settings.quick else _RUNS_TO_OPTIMISE):
        node.ask("time")


def steady_figures(node: Node, settings: Settings) -> dict[str, float]:
    """Node sleeps between single runs. In a loop it stays awake, but no work for the next run goes untimed."""
    count = 1 if settings.quick else _RUNS_IN_A_LOOP
    return {
        "seconds": settings.median(lambda: node.ask("time"), fewest=25),
        "loop_seconds": settings.median(lambda: node.ask("time", count=count), fewest=3),
    }
