"""`anygpu serve`."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from anygpu.errors import quoted
from anygpu.tools.cli import console


def serve(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="An exported folder.", show_default=False)],
    port: Annotated[int, typer.Option("--port", min=0, max=65535, metavar="PORT", help="0 takes a free one.")] = 8000,
) -> None:
    """Serve an export to browsers on this machine."""
    from anygpu.export.server import HOST, server_for

    with server_for(folder, port) as server, contextlib.suppress(KeyboardInterrupt):
        console.say(f"Serving {quoted(folder)} at http://{HOST}:{server.server_address[1]}/ until Ctrl-C")
        sys.stdout.flush()
        server.serve_forever()
