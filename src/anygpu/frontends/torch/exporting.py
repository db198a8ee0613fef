"""Has PyTorch trace a module, and restate a program in operators that change nothing in place."""

import contextlib
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from anygpu.errors import Error, ModelError, UnsupportedError, quoted
from anygpu.frontends.torch.operators import OPERATORS
from anygpu.support.threads import new_lock

_ASSIGNED = "The tensor attributes? "
# PyTorch keeps the state of a trace in globals.
_lock = new_lock()


def export(module: Any, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any) -> Any:
    with _tracing("torch.export cannot trace the module", module.parameters()) as assigned:
        # If an example held one tensor twice, the program would read only one of the two inputs.
        args, kwargs = pytree.tree_map_only(torch.Tensor, torch.empty_like, (tuple(args), dict(kwargs)))
        program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
    # One that is only assigned is a cache. One that is also read would keep its present value for ever.
    if kept := [path for path in assigned if path in program.constants]:
        raise UnsupportedError(
            f"the module keeps state in the attribute {quoted(kept[0])}, which torch.export takes for a constant. "
            "Make it a buffer, with register_buffer."
        )
    return program


def export_flat(module: Any, examples: Sequence[Any], axes: Sequence[Sequence[int]]) -> Any:
    """For a `forward(*flat_args)`. The axes stay open as far as its code allows. An integer has the one axis 0."""

    def opened(example: Any, own: Sequence[int]) -> Any:
        if isinstance(example, torch.Tensor):
            return {axis: torch.export.Dim.AUTO for axis in own if example.shape[axis] > 1} or None
        return torch.export.Dim.AUTO if own and example is not None else None

    return export(module, examples, {}, (tuple(map(opened, examples, axes)),) if any(axes) else None)


def functional(program: Any) -> Any:
    """Whatever has a meaning here stays whole, such as attention and the norms. The rest becomes Core ATen."""
    table = torch.export.default_decompositions()
    for overload in list(table.keys()):
        if operator_name(overload) in OPERATORS:
            del table[overload]
    with _tracing("PyTorch cannot decompose the program", program.parameters()):
        return program.run_decompositions(table)


def operator_name(target: Any) -> str:
    """As in the registry. Anything outside ATen has its namespace first."""
    if hasattr(target, "_schema"):
        return str(target).removeprefix("aten.").removesuffix(".default")
    name = getattr(target, "__name__", str(target))
    return f"{target.namespace}.{name}" if hasattr(target, "namespace") else name


@contextlib.contextmanager
def _tracing(failure: str, parameters: Iterable[Any]) -> Iterator[list[str]]:
    """Gives a list, which then has the paths of the tensor attributes that PyTorch saw the code assign."""
    assigned: list[str] = []
    # Parameters that were made in inference mode can be traced only in it.
    mode = torch.inference_mode(any(x.is_inference() for x in parameters))
    try:
        with _lock, mode, torch.no_grad(), warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", _ASSIGNED)
            # PyTorch warns of its own use of this class.
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            yield assigned
    except Error:
        raise
    # It runs the module's code, and its own errors share no base.
    except Exception as error:
        raise ModelError(f"{failure}: {type(error).__name__}: {str(error).strip()}") from error
    for warning in caught:
        paths = re.findall(r"self\.([\w.]+)", text) if re.match(_ASSIGNED, text := str(warning.message)) else []
        assigned += paths
        # Every recurrent layer of PyTorch's own sets off that warning.
        if not paths or not all(path.endswith("_flat_weights") for path in paths):
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
