"""What a plan is compiled for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """Limits and features, as plain data. The defaults are what every browser grants."""

    storage_buffers: int = 8
    binding_bytes: int = 128 << 20
    workgroup_bytes: int = 16 << 10
    workgroup_threads: int = 256
    features: frozenset[str] = frozenset()
    # A software adapter pays for each load and gains nothing from more threads, so it ranks kernels differently.
    is_software: bool = False
    # A browser compiles on two threads while its user waits, so it gets shorter shaders where they are nearly as fast.
    compiles_slowly: bool = False
    # Kernels are fragment shaders, which cannot choose where they write.
    is_webgl: bool = False
