"""What the commands of the benchmark and of the sweep have in common."""

import argparse
import compileall
import os
import platform
import shlex
import tempfile
import textwrap
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import anygpu

_ROOT = Path(__file__).resolve().parent.parent
BUILD = _ROOT / "build"
_START = time.perf_counter()


def add_shared_options(parser: argparse.ArgumentParser, json_name: str, timeout: float) -> None:
    add = parser.add_argument
    add("--device", help="anygpu's device (default: the best GPU)")
    add("--quick", action="store_true", help="small shapes, on software adapters too: tests the benchmark, not speed")
    add("--json", type=Path, default=BUILD / json_name, metavar="FILE", help="where results are saved")
    add("--from-json", type=Path, metavar="FILE", help="measure nothing, and rewrite the page from saved results")
    add("--page", type=Path, default=_ROOT / "docs/performance.md", metavar="FILE", help="the page to rewrite")
    add("--timeout", type=float, default=timeout, metavar="SECONDS", help="the most that one measurement may take")


def spelled(module: str, options: argparse.Namespace, *names: str) -> str:
    """The command, with only those options that bear on the figures."""
    words = ["python", "-m", module]
    for name in (*names, "device"):
        if (value := getattr(options, name)) is not None:
            values = value if isinstance(value, list) else [str(value).removesuffix(".0")]
            words += [f"--{name.replace('_', '-')}", *values]
    return shlex.join([*words, "--quick"] if options.quick else words)


@contextmanager
def isolated() -> Iterator[None]:
    """Workers started inside neither read nor change the user's tuning results. They compile every plan."""
    # As pip leaves it. In a source tree, each first result could include compiling it.
    compileall.compile_dir(anygpu.__path__[0], quiet=2)
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        os.environ["ANYGPU_CACHE"] = cache
        os.environ["ANYGPU_PLAN_CACHE_MB"] = "0"
        yield


@contextmanager
def reporting_bad_files(parser: argparse.ArgumentParser, options: argparse.Namespace) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"cannot rewrite {options.page} from {options.from_json}: {error}")


def host_facts() -> dict[str, str]:
    return {"system": f"{platform.system()} {platform.machine()}", "Python": platform.python_version()}


def say(line: str, details: str = "") -> None:
    print(f"[{time.perf_counter() - _START:3.0f} s] {line}", flush=True)
    if details:
        print(textwrap.indent(details.rstrip()[-600:], " " * 8), flush=True)
