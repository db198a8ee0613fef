"""The options of sessions and runs.

Those that tune ONNX Runtime's threads, arenas, logs and optimiser are kept and have no effect, as anygpu has none of
those parts. Those that change a result or write a file are heeded.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import Any, Self

from anygpu.api.session.errors import InvalidArgument, RuntimeException
from anygpu.errors import quoted

__all__ = [
    "ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel", "OrtAllocatorType",
    "OrtExecutionProviderDevicePolicy", "OrtMemType", "RunOptions", "SessionOptions",
]  # fmt: skip


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class OrtAllocatorType(IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


class OrtExecutionProviderDevicePolicy(IntEnum):
    DEFAULT = 0
    PREFER_CPU = 1
    PREFER_NPU = 2
    PREFER_GPU = 3
    MAX_PERFORMANCE = 4
    MAX_EFFICIENCY = 5
    MIN_OVERALL_POWER = 6


def _entry(entries: Mapping[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeException(f"the options have no entry {quoted(key)}.")
    return entries[key]


@dataclass(slots=True, weakref_slot=True, eq=False)
class SessionOptions:
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    intra_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _sizes_by_name: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _sizes_by_denotation: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _weights: dict[str, Any] = field(default_factory=dict, init=False, repr=False)
    _files: dict[str, bytes] = field(default_factory=dict, init=False, repr=False)
    _has_providers: bool = field(default=False, init=False, repr=False)

    @classmethod
    def like(cls, options: object) -> Self:
        """These options, or the attributes of ONNX Runtime's own, which do not tell what was added to them."""
        if isinstance(options, cls):
            return options
        return cls(**{x.name: getattr(options, x.name) for x in fields(cls) if x.init and hasattr(options, x.name)})

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes_by_name[name] = int(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._sizes_by_denotation[denotation.lower()] = int(size)

    def add_initializer(self, name: str, value: Any) -> None:
        """The OrtValue takes the place of the model's weight of this name. It is read when a session is made."""
        self._weights[name] = value

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        if len(names) != len(values):
            raise InvalidArgument(f"there are {len(names)} name(s) for {len(values)} initializer(s).")
        self._weights.update(zip(names, values))

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], contents: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        if not len(names) == len(contents) == len(lengths):
            raise InvalidArgument("the files' names, contents and lengths differ in number.")
        self._files.update({name: bytes(content)[:length] for name, content, length in zip(names, contents, lengths)})

    def register_custom_ops_library(self, path: str) -> None:
        """The library is not loaded. A model that needs one of its operators is refused, by that operator's name."""

    def add_provider(self, name: str, options: Mapping[str, str]) -> None:
        self._has_providers = True

    def set_provider_selection_policy(self, policy: OrtExecutionProviderDevicePolicy) -> None:
        self._has_providers = True

    def has_providers(self) -> bool:
        return self._has_providers


@dataclass(slots=True, weakref_slot=True, eq=False)
class RunOptions:
    """With `terminate` set, a run that has not begun raises `Fail`. One that is on the GPU ends as usual."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    terminate: bool = False
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)
