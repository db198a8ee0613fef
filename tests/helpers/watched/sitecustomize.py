"""Python loads this into every process of a batch under test, Ray's included. It logs, and sends one signal on cue.

WATCH_FOLDER gets `written`, with a line for each result as it is put in place, and `outside`, with a line for each
host other than this one that was about to be contacted. The first process to finish the result called WATCH_CUE gets
WATCH_SIGNAL, at the worst moment: the partial file is complete, and not yet renamed.
"""

import contextlib
import os
import sys
from pathlib import Path

FOLDER = Path(os.environ["WATCH_FOLDER"])
THIS_MACHINE = {None, "", "localhost", "127.0.0.1", "::1", os.uname().nodename}


def log(name, line):
    with (FOLDER / name).open("a") as file:
        file.write(f"{line}\n")


def watch(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith(".npz"):
        name = Path(arguments[1]).name
        if name == os.environ.get("WATCH_CUE"):
            with contextlib.suppress(FileExistsError):
                (FOLDER / "signalled").touch(exist_ok=False)
                log("signalled", os.getpid())
                os.kill(os.getpid(), int(os.environ["WATCH_SIGNAL"]))
        log("written", f"{os.getpid()} {name}")
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        refuse_other(arguments[1][0])
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        refuse_other(arguments[0])


def refuse_other(host):
    if host not in THIS_MACHINE:
        log("outside", f"{host} {sys.argv}")
        raise OSError(f"the tests allow no contact with {host}")


sys.addaudithook(watch)
