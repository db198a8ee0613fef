"""Installs what the tests need beside Python: Mesa's software drivers, Chromium, Node and espeak-ng."""

import os
import shutil
import subprocess
import sys
from ctypes.util import find_library
from pathlib import Path

from environment import announce

_MESA_PACKAGES = ("mesa-vulkan-drivers", "libvulkan1", "libegl1", "libgles2", "libgl1-mesa-dri")
_PROGRAMS = {"node": "nodejs", "npm": "npm", "espeak-ng": "espeak-ng"}
_BROWSERS = ("chromium", "chromium-browser", "google-chrome")
_FIREFOXES = ("firefox-esr", "firefox")
_COMMANDS_ELSEWHERE = {
    "dnf": "sudo dnf install mesa-vulkan-drivers vulkan-loader mesa-libEGL libglvnd-gles mesa-dri-drivers chromium",
    "pacman": "sudo pacman -S vulkan-swrast vulkan-icd-loader mesa chromium",
    "zypper": "sudo zypper install libvulkan_lvp libvulkan1 Mesa-libEGL1 Mesa-libGLESv2-2 Mesa-dri chromium",
}


def ensure(with_browser: bool = True) -> None:
    """Without a package the checks still start, and the tests that need it fail."""
    lacks_browser = with_browser and not any(map(shutil.which, _BROWSERS))
    if sys.platform == "linux" and shutil.which("apt-get") and shutil.which("dpkg-query"):
        missing = [package for package in _MESA_PACKAGES if not _is_installed(package)]
        missing += [package for program, package in _PROGRAMS.items() if not shutil.which(program)]
        if with_browser:
            missing += [] if any(map(shutil.which, _FIREFOXES)) else ["firefox-esr"]
            missing += [] if shutil.which("xvfb-run") else ["xvfb", "xauth"]
        if missing or lacks_browser:
            _install([*missing, "chromium"] if lacks_browser else missing)
    elif sys.platform == "linux":
        has_lavapipe = any(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"))
        if lacks_browser or not (has_lavapipe and find_library("vulkan") and find_library("EGL")):
            commands = [command for manager, command in _COMMANDS_ELSEWHERE.items() if shutil.which(manager)]
            advice = f"Run: {commands[0]}" if commands else "Install them with this system's package manager."
            announce(f"The tests need Mesa's Vulkan (lavapipe) and EGL drivers, and Chromium. {advice}")
    else:
        announce("The tests are written for Linux with Mesa. Here they use your GPU, and those of OpenGL may fail.")
        if lacks_browser:
            announce("The browser tests need Chromium. Install it, and put it on PATH as `chromium`.")


def _is_installed(package: str) -> bool:
    query = ["dpkg-query", "--show", "--showformat=${db:Status-Status}\n", package]
    return "installed" in subprocess.run(query, capture_output=True, text=True).stdout.split()


def _install(packages: list[str]) -> None:
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    by_hand = f"apt-get install --no-install-recommends {' '.join(packages)}"
    if not is_root and not shutil.which("sudo"):
        announce(f"The tests need system packages, and there is no sudo. As root, run: {by_hand}")
        return
    announce(f"The tests need these system packages: {', '.join(packages)}")
    announce(f"Installing them with {'apt-get' if is_root else 'sudo apt-get'}")
    apt = [*([] if is_root else ["sudo"]), "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "--quiet", "--yes"]
    # One unreachable source fails the update, but rarely the installation.
    subprocess.call([*apt, "update"])
    if subprocess.call([*apt, "install", "--no-install-recommends", *packages]):
        announce(f"That failed, so some tests will too. As root, run: {by_hand}")
