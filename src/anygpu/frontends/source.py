"""What a reader hands to the rest of anygpu."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from anygpu.graph import Node
from anygpu.graph.dtypes import Array, DType


@dataclass(frozen=True)
class TensorInfo:
    """An input or output. A size that is not fixed is a name, or "?"; an unknown rank or dtype is None.

    For a sequence or an optional, `dtype` and `shape` describe the tensors inside.
    With `resizable_batch`, the first size is the one that the file declares, but a run may bring another.
    """

    name: str
    dtype: DType | None
    shape: tuple[int | str, ...] | None
    is_sequence: bool = False
    is_optional: bool = False
    resizable_batch: bool = field(default=False, compare=False, repr=False)

    @property
    def is_tensor(self) -> bool:
        return not (self.is_sequence or self.is_optional)


class Source(Protocol):
    """A parsed model, cut down to the wanted outputs."""

    format: str
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    # The inputs as users see them, in order. With no outputs chosen, it includes those that nothing reads.
    signature: tuple[TensorInfo, ...]
    # Inputs that the file declares, but that the wanted outputs do not need. Feeding them is no error.
    unused_inputs: tuple[TensorInfo, ...]
    # Inputs that have a stored value, which a feed may replace.
    optional_inputs: tuple[TensorInfo, ...]
    # Other accepted names of inputs and outputs, each with the name that it stands for.
    aliases: Mapping[str, str]
    # What is kept between runs, with its first value. `trace` takes each as an input, and returns its next value.
    state: Mapping[str, Array]
    # How often each operator occurs.
    operators: Mapping[str, int]
    # One line for each thing that keeps the model from running.
    unsupported: tuple[str, ...]
    # What the file says about itself, under the names of ONNX Runtime's ModelMetadata.
    metadata: Mapping[str, object]

    def trace(self, inputs: Mapping[str, Node]) -> dict[str, Node]:
        """Build the graph for these inputs. Stored weights are the same nodes in every trace.

        Sequences and optionals come and go as `containers.py` describes.
        Raises InputError, naming the node, where the shapes do not fit an operator.
        """
        ...
