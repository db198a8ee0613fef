"""Installs conda-forge's lavapipe into the checkout. Dawn refuses the older one that Debian 12 has."""

import shutil
import subprocess
import sys

from environment import ROOT, announce

# tests/conftest.py shows this folder's driver to Vulkan.
_FOLDER = ROOT / ".lavapipe"
_PACKAGE = "mesa-lavapipe=26.2.3"


def ensure() -> None:
    """Without it the checks still start, and the tests of Dawn fail unless it lists another adapter."""
    if sys.platform != "linux" or any(_FOLDER.glob("share/vulkan/icd.d/lvp_icd*.json")):
        return
    arguments = ["create", "--yes", "--quiet", "--prefix", str(_FOLDER), "--override-channels"]
    arguments += ["--channel", "conda-forge", _PACKAGE]
    if program := next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None):
        announce(f"Installing conda-forge's {_PACKAGE} into {_FOLDER}")
        if not subprocess.call([program, *arguments]):
            return
    announce(f"Dawn's tests need a recent lavapipe. Install micromamba, and run: micromamba {' '.join(arguments)}")
