"""Set up everything that the checks need, and run ruff, mypy, import-linter, eslint, tsc and the tests.

Arguments go to pytest, as in `python scripts/check.py -k convolution`.
"""

import os
import shutil
import subprocess
import sys

import node_packages
import system_packages
from environment import PROGRAMS, ROOT, announce, install

LINTERS = (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"])


def passes(command: list[str]) -> bool:
    announce(" ".join(command))
    variables = {**os.environ, "PATH": os.pathsep.join([str(PROGRAMS), os.environ.get("PATH", os.defpath)])}
    program = shutil.which(command[0], path=variables["PATH"])
    return program is not None and subprocess.call([program, *command[1:]], cwd=ROOT, env=variables) == 0


def main() -> int:
    if {"-h", "--help"} & set(sys.argv[1:]):
        print(__doc__)
        return 0
    install("checks", "--requirement", "requirements-dev.txt", "--editable", ".")
    system_packages.ensure()
    node_packages.ensure()
    commands = [*LINTERS, *node_packages.LINTERS, ["pytest", "--numprocesses=2", *sys.argv[1:]]]
    failed = [" ".join(command) for command in commands if not passes(command)]
    announce(f"Failed: {'; '.join(failed)}" if failed else "All checks passed")
    return 1 if failed else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
