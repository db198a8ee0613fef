"""What the scripts that write web pages share: their command line, and copying the page."""

import argparse
import shlex
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import anygpu

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))

import pretrained  # noqa: E402

__all__ = ["main", "pretrained"]


def main(parser: argparse.ArgumentParser, page: str, export: Callable[[argparse.Namespace], None]) -> None:
    """`export` writes the models into `output`, and the page's own files go beside them."""
    parser.add_argument("--output", type=Path, default=pretrained.BUILD / f"web-{page}", help="default: %(default)s")
    options = parser.parse_args()
    try:
        export(options)
        for folder in ("shared", page):
            shutil.copytree(HERE / folder, options.output / folder, dirs_exist_ok=True)
        (options.output / page / "index.html").replace(options.output / "index.html")
    except (anygpu.Error, OSError) as error:
        sys.exit(f"error: {error}")
    print(f"Wrote the page. Serve it with:\n  anygpu serve {shlex.quote(str(options.output))}")
