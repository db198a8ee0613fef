"""Reads the programs that `torch.export` makes. Only this folder and api/torch import PyTorch."""

from anygpu.errors import UnsupportedError

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise UnsupportedError("PyTorch's programs need PyTorch, which anygpu's extra [torch] installs.") from error
