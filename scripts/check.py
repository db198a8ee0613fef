"""Set up everything that the checks need, and run ruff, mypy, import-linter, eslint, tsc and the tests.

Arguments go to pytest, as in `python scripts/check.py -k convolution`. `--quick` leaves out the tests that are
slow or need the network or a browser, and does not install a browser. `--long` runs only tests/long, which tries
other people's packages and models, in an environment of its own that takes several gigabytes.
"""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lavapipe
import node_packages
import system_packages
from environment import LONG_VENV, ROOT, VENV, announce, install, programs

LINTERS = (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"])
PYTEST = ["pytest", "--numprocesses=2", "--dist=worksteal"]
QUICK = ["-m", "not (slow or network or browser)"]
LONG = ["--override-ini=testpaths=tests/long"]
# Many tests start Python anew. This writes bytecode even where Python is told not to.
PRECOMPILE = ["python", "-m", "compileall", "-q", "src", "benchmarks", "examples"]


def passes(command: list[str], quietly: bool = False, venv: Path = VENV) -> bool:
    """`quietly` shows the output only of a command that fails, and only at its end."""
    variables = {**os.environ, "PATH": os.pathsep.join([str(programs(venv)), os.environ.get("PATH", os.defpath)])}
    program = shutil.which(command[0], path=variables["PATH"])
    if program is None:
        return False
    done = subprocess.run([program, *command[1:]], cwd=ROOT, env=variables, capture_output=quietly)
    if quietly and done.returncode:
        announce(f"{' '.join(command)}\n{(done.stdout + done.stderr).decode(errors='replace')}")
    return done.returncode == 0


def install_packages(long: bool) -> None:
    if not long:
        install("checks", "--requirement", "requirements-dev.txt", "--editable", ".")
        return
    # In two steps, since the second replaces PyTorch by the release that torchvision needs.
    install("checks", "--requirement", "requirements-dev.txt", "--editable", ".", venv=LONG_VENV)
    install("long tests", "--requirement", "requirements-long.txt", venv=LONG_VENV)
    apart = ["--no-deps", "--upgrade", "--target", str(LONG_VENV / "optimum")]
    install("tests of Optimum", *apart, "--requirement", "requirements-optimum.txt", venv=LONG_VENV)


def main() -> int:
    if {"-h", "--help"} & set(sys.argv[1:]):
        print(__doc__)
        return 0
    quick, long = "--quick" in sys.argv, "--long" in sys.argv
    arguments = [given for given in sys.argv[1:] if given not in ("--quick", "--long")]
    with ThreadPoolExecutor(1) as beside:
        installing = beside.submit(install_packages, long)
        system_packages.ensure(with_browser=not quick)
        if "--gpu" not in arguments:
            lavapipe.ensure()
        node_packages.ensure()
        installing.result()
    venv = LONG_VENV if long else VENV
    passes(PRECOMPILE, venv=venv)
    announce("Running the long tests" if long else "Running the tests, and beside them the linters and the type checks")
    linters = [] if long else [*LINTERS, *node_packages.LINTERS]
    tests = [*PYTEST, *(LONG if long else []), *(QUICK if quick else []), *arguments]
    with ThreadPoolExecutor(1) as beside:
        linted = [beside.submit(passes, command, quietly=True) for command in linters]
        outcomes = [passes(tests, venv=venv), *(job.result() for job in linted)]
    failed = [" ".join(command) for command, passed in zip([tests, *linters], outcomes) if not passed]
    announce(f"Failed: {'; '.join(failed)}" if failed else "All checks passed")
    return 1 if failed else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
