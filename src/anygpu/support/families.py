"""Operators and kernels come in families, one a file, which register themselves as they are imported."""

import importlib
import pkgutil


def import_families(package: str) -> None:
    for family in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        importlib.import_module(family.name)
