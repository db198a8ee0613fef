"""What the engines that run on Dawn, under Node or in Chromium, have in common, so that they are timed alike."""

import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

from benchmarks.chromium import start_chromium
from benchmarks.engines import Settings
from benchmarks.scripts import Script, start_node

_SOFTWARE = re.compile("llvmpipe|lavapipe|swiftshader|software|basic.render", re.IGNORECASE)
# V8 optimises a function only after many calls.
_RUNS_TO_OPTIMISE = 40
_RUNS_IN_A_LOOP = 10


def start(
    script: str, settings: Settings, *arguments: str, toggles: Sequence[str] = ()
) -> AbstractContextManager[Script]:
    if settings.chromium:
        return start_chromium(settings.chromium, script, *arguments, toggles=toggles)
    return start_node(script, *arguments, *toggles)


def adapter_name(adapter: Mapping[str, object], settings: Settings) -> str:
    """Only a quick run may have a software adapter."""
    name = str(adapter["description" if settings.chromium else "device"] or adapter["description"])
    if (adapter.get("isFallbackAdapter") or _SOFTWARE.search(str(list(adapter.values())))) and not settings.quick:
        raise RuntimeError(f"Dawn took a software adapter, {name}")
    return name


def warm_up(script: Script, settings: Settings) -> None:
    for _ in range(0 if settings.quick else _RUNS_TO_OPTIMISE):
        script.ask("time")


def steady_figures(script: Script, settings: Settings) -> dict[str, float]:
    """The host sleeps between single runs. In a loop it stays awake, but no work for the next run goes untimed."""
    count = 1 if settings.quick else _RUNS_IN_A_LOOP
    return {
        "seconds": settings.median(lambda: script.ask("time"), fewest=25),
        "loop_seconds": settings.median(lambda: script.ask("time", count=count), fewest=3),
    }
