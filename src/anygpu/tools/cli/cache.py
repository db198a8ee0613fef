"""`anygpu cache`."""

from enum import StrEnum
from typing import Annotated

import typer

from anygpu.errors import InputError, quoted
from anygpu.runtime.cache.store import Store
from anygpu.support.display import bytes_text, counted
from anygpu.tools.cli import console, options


class Action(StrEnum):
    SHOW = "show"
    CLEAR = "clear"


def cache(
    action: Annotated[Action, typer.Argument(metavar="[show|clear]", help="What to do.")] = Action.SHOW,
    clear: Annotated[bool, typer.Option("--clear", help="The same as `clear`.")] = False,
    as_json: options.JsonOption = False,
) -> None:
    """Show or clear the plans that are kept on disk. Downloads and tuning results stay."""
    store = Store()
    entries = store.entries()
    if clear or action is Action.CLEAR:
        store.remove(entry.name for entry in entries)
        # Other processes may have added some since.
        if left := {entry.name for entry in entries}.intersection(store.names()):
            raise InputError(f"{counted(len(left), 'file')} in {quoted(store.folder)} cannot be deleted.")
        if not as_json:
            console.say(f"Freed {bytes_text(sum(entry.bytes for entry in entries))}.")
        entries = store.entries()
    plans, size = sum(entry.kind == "plan" for entry in entries), sum(entry.bytes for entry in entries)
    if as_json:
        console.print_json({"folder": str(store.folder), "plans": plans, "bytes": size, "limit_bytes": store.limit})
    else:
        limit = f"of at most {bytes_text(store.limit)}" if store.limit else "and the cache is off"
        console.say(f"{counted(plans, 'plan')} in {store.folder}: {bytes_text(size)}, {limit}.")
