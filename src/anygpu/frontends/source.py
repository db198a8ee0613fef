"""What a reader hands to the rest of anygpu."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass, field

from anygpu.graph import Node
from anygpu.graph.dtypes import Array, DType
from anygpu.graph.names import PrivateName

IS_LONG = PrivateName("is long")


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
    # Ends the names of the tensors that a sequence or an optional is made of. `containers.py` has the details.
    part_suffix: str = field(default="", compare=False, repr=False)

    @property
    def is_tensor(self) -> bool:
        return not (self.is_sequence or self.is_optional)


@dataclass(eq=False, kw_only=True)
class Source(abc.ABC):
    """Whatever builds a graph from named inputs, such as a parsed model that is cut down to the wanted outputs."""

    inputs: tuple[TensorInfo, ...] = ()
    outputs: tuple[TensorInfo, ...] = ()
    # The inputs as users see them, in order. With no outputs chosen, it includes those that nothing reads.
    signature: tuple[TensorInfo, ...] = ()
    # Inputs that the file declares, but that the wanted outputs do not need. Feeding them is no error.
    unused_inputs: tuple[TensorInfo, ...] = ()
    # Inputs that have a stored value, which a feed may replace.
    optional_inputs: tuple[TensorInfo, ...] = ()
    # Other accepted names of inputs and outputs, each with the name that it stands for.
    aliases: Mapping[str, str] = field(default_factory=dict, compare=False)
    # What is kept between runs, with its first value. `trace` takes each as an input, and returns its next value.
    state: Mapping[str, Array] = field(default_factory=dict, compare=False)
    # A language model with LongRoPE computes a longer sequence another way, from its first token on. `trace` then
    # takes a flag IS_LONG too, if the caller knows that more tokens will follow.
    short_context: int | None = None

    # The rest describes a file: its format, how often each operator occurs, a line for each thing that keeps it from
    # running, and what it says about itself.
    format: str = ""
    operators: Mapping[str, int] = field(default_factory=dict, compare=False)
    unsupported: tuple[str, ...] = ()
    metadata: Mapping[str, object] = field(default_factory=dict, compare=False)
    # Lines for `anygpu inspect`, where inputs and operators say too little.
    summary: str = ""

    @abc.abstractmethod
    def trace(self, inputs: Mapping[str, Node]) -> dict[str, Node]:
        """Build the graph for these inputs. Stored weights are the same nodes in every trace.

        Sequences and optionals come and go as `containers.py` describes.
        Raises InputError, naming the node, where the shapes do not fit an operator.
        """
