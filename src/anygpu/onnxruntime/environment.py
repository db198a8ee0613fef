"""The functions with which programs ask ONNX Runtime what it has, and set it up."""

from anygpu.api.session.inference import set_seed
from anygpu.api.session.profile import CPU, WEBGPU
from anygpu.runtime.devices import NUMPY, devices, each_device, or_default, select
from anygpu.version import __version__

__all__ = [
    "OrtArenaCfg", "OrtMemoryInfo", "create_and_register_allocator", "create_and_register_allocator_v2",
    "disable_telemetry_events", "enable_telemetry_events", "get_all_providers", "get_available_providers",
    "get_build_info", "get_device", "get_version_string", "has_collective_ops", "preload_dlls", "print_debug_info",
    "set_default_logger_severity", "set_default_logger_verbosity", "set_global_thread_pool_sizes", "set_seed",
]  # fmt: skip


def get_version_string() -> str:
    """The release of ONNX Runtime whose interface this follows. Packages compare it with what they need."""
    return "1.32.0"


def get_build_info() -> str:
    return f"anygpu {__version__}, in the place of ONNX Runtime {get_version_string()}"


def get_available_providers() -> list[str]:
    """A session accepts any provider. These are the ones that it may report."""
    return [WEBGPU, CPU]


get_all_providers = get_available_providers


def get_device() -> str:
    device = select(None) if or_default(None) else next(each_device(), NUMPY)
    return "GPU" if device.is_hardware else "CPU"


def has_collective_ops() -> bool:
    return False


def print_debug_info() -> None:
    print(get_build_info(), *devices(), sep="\n")


class _ArenaSettings:
    def __init__(self, *settings: object) -> None:
        self.settings = settings


class OrtMemoryInfo(_ArenaSettings):
    """Names an arena for `create_and_register_allocator`."""


class OrtArenaCfg(_ArenaSettings):
    """Sizes an arena for `create_and_register_allocator`."""


def _without_effect(*arguments: object, **keywords: object) -> None:
    """anygpu has no telemetry, no log, no arenas, no CUDA libraries and no threads that compute."""


create_and_register_allocator = create_and_register_allocator_v2 = _without_effect
disable_telemetry_events = enable_telemetry_events = preload_dlls = _without_effect
set_default_logger_severity = set_default_logger_verbosity = set_global_thread_pool_sizes = _without_effect
