"""What the readers of model files share: the checks before a trace, and the wording of their errors."""

import abc
import difflib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from anygpu.errors import InputError, UnsupportedError, quoted
from anygpu.frontends.source import Source
from anygpu.graph import Node, attribute
from anygpu.graph.budget import budgeted
from anygpu.graph.ir.noise import NOISE

_NAMED_IN_REFUSAL = 3


@dataclass(eq=False, kw_only=True)
class FileSource(Source):
    """A model from a file, whose size decides how much work a trace may do."""

    stored_bytes: int

    def trace(self, inputs: Mapping[str, Node]) -> dict[str, Node]:
        if self.unsupported:
            raise UnsupportedError(f"the model needs what anygpu lacks: {'; '.join(self.unsupported)}.")
        for name in (*(info.name for info in self.inputs if not info.is_optional), *self.state):
            if name not in inputs:
                raise InputError(f"input {quoted(name)} is missing.")
        # Else the first node to read an input would be named as its source.
        attribute(inputs.values(), [])
        return self._results(inputs) | ({NOISE: inputs[NOISE] + 1} if NOISE in self.state else {})

    @abc.abstractmethod
    def _results(self, inputs: Mapping[str, Node]) -> dict[str, Node]:
        """The outputs, and the next value of any state but the noise. Programs are traced under `_budget`."""

    def _budget(self, inputs: Mapping[str, Node]) -> AbstractContextManager[None]:
        return budgeted(sum(self.operators.values()), self.stored_bytes, inputs.values())


def metadata(**known: object) -> dict[str, object]:
    """ONNX Runtime's ModelMetadata, blank where the file says nothing."""
    blank = dict.fromkeys(("producer_name", "graph_name", "graph_description", "domain", "description"), "")
    return {**blank, "version": 0, "custom_metadata_map": {}, **known}


def output_list(outputs: Sequence[str], declared: Iterable[object]) -> list[str]:
    """The names that the caller chose, of which there must be one at least."""
    if not (names := [outputs] if isinstance(outputs, str) else list(outputs)):
        raise InputError(f"`outputs` names no tensor of the model. {_choices(declared)}")
    return names


def unknown_tensor(name: str, known: Iterable[str], declared: Iterable[object]) -> InputError:
    close = difflib.get_close_matches(str(name), known)
    hint = f" Did you mean {' or '.join(map(quoted, close))}?" if close else ""
    return InputError(f"the model has no tensor named {quoted(name)}.{hint} {_choices(declared)}")


def first_few(names: Iterable[str]) -> str:
    listed = list(map(quoted, names))
    more = len(listed) - _NAMED_IN_REFUSAL
    return ", ".join(listed[:_NAMED_IN_REFUSAL]) + (f" and {more} more" if more > 0 else "")


def _choices(declared: Iterable[object]) -> str:
    return f"Its outputs are {', '.join(map(quoted, declared))}."
