"""Has PyTorch trace a module, and restate a program in operators that change nothing in place."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from anygpu.errors import Error, ModelError
from anygpu.frontends.torch.operators import OPERATORS


def export(module: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None, dynamic_shapes: Any) -> Any:
    with _tracing("torch.export cannot trace the module"):
        return torch.export.export(module, tuple(args), kwargs, dynamic_shapes=dynamic_shapes, strict=False)


def functional(program: Any) -> Any:
    """Whatever has a meaning here stays whole, such as attention and the norms. The rest becomes Core ATen."""
    table = torch.export.default_decompositions()
    for overload in list(table.keys()):
        if operator_name(overload) in OPERATORS:
            del table[overload]
    with _tracing("PyTorch cannot decompose the program"):
        return program.run_decompositions(table)


def operator_name(target: Any) -> str:
    """As in the registry. Anything outside ATen has its namespace first."""
    if hasattr(target, "_schema"):
        return str(target).removeprefix("aten.").removesuffix(".default")
    name = getattr(target, "__name__", str(target))
    return f"{target.namespace}.{name}" if hasattr(target, "namespace") else name


def open_sizes(axes: Sequence[int], example: Any) -> Any:
    """An entry of `dynamic_shapes` that leaves axes open where the code allows. An integer has the one axis 0."""
    if isinstance(example, torch.Tensor):
        return {axis: torch.export.Dim.AUTO for axis in axes if example.shape[axis] > 1} or None
    return torch.export.Dim.AUTO if axes else None


@contextlib.contextmanager
def _tracing(failure: str) -> Iterator[None]:
    try:
        with torch.inference_mode(False), torch.no_grad(), warnings.catch_warnings():
            # PyTorch warns of its own use of this class.
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            yield
    except Error:
        raise
    # It runs the module's code, and its own errors share no base.
    except Exception as error:
        raise ModelError(f"{failure}: {type(error).__name__}: {str(error).strip()}") from error
