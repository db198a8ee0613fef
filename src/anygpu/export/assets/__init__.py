"""The files that ship in this package for exports to copy."""

from importlib import resources


def asset(name: str) -> bytes:
    return resources.files(__name__).joinpath(name).read_bytes()
