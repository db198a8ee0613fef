"""Checks the Windows build on Linux, under Wine. What that needs is installed into the checkout's .wine folder.

python scripts/windows.py                     Both of the next two
python scripts/windows.py tests [ARGUMENT...] The quick tests, on Vulkan through lavapipe. Arguments go to pytest
python scripts/windows.py fxc [--every-form]  Compiles each family of kernels with FXC, from Dawn and from wgpu
python scripts/windows.py brief               A part of both that takes about a minute
python scripts/windows.py time MODEL COMMIT   FXC's time for a text model's shaders, against those of another commit
"""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import wine
from environment import ROOT, announce

_FXC = "tests/helpers/fxc.py"
_LIBRARIES = ("dawn", "wgpu")
_QUICK = ["-m", "not (slow or network or browser)"]
# These files have no quick tests, and import what Windows lacks, or PyTorch, which aborts under Wine.
_NOT_IMPORTED = ["codegen/test_glsl_scalars.py", "codegen/test_webgl*.py", "frontends/test_fuzz.py"]
_NOT_IMPORTED += ["api/test_from_torch.py", "api/test_torch_*.py", "frontends/torch/*"]
# The starts of the names of the quick tests that cannot run under Wine, by what they need.
_LEFT_OUT = {
    "symbolic links": [
        "frontends/language/test_checkpoints.py::test_a_link_",
        "frontends/onnx/test_onnx_files.py::test_external_data_behind_links",
        "frontends/test_model_folder.py::test_a_cycle_of_links",
        "frontends/test_model_folder.py::test_a_folder_that_only_poses",
        "frontends/test_model_folder.py::test_a_link_",
        "frontends/test_model_folder.py::test_a_model_that_is_a_link",
        "frontends/test_model_folder.py::test_links_",
        "frontends/test_model_folder.py::test_nor_may_a_linked_folder",
        "frontends/test_model_folder.py::test_the_hugging_face_cache",
    ],
    "matrix units, which Wine 8's Vulkan hides": [
        "api/test_half_precision.py::test_a_large_product_is_on_matrix_units",
        "runtime/test_devices.py::test_dawn_is_the_default",
        "tools/test_cli.py::test_devices_shows_libraries_and_matrix_shapes",
    ],
    "POSIX": [
        "api/test_noise.py::test_a_forked_process",
        "frontends/test_model_folder.py::test_pipes_do_not_hang",
        "runtime/test_plan_cache.py::test_the_files_are_private",
        "test_sources.py::test_a_bad_source_is_explained[xxx",
        "tools/test_predictor.py::test_nvidias_answer_is_read_from_its_tool",
    ],
    "the host's drivers or programs": [
        "api/test_model.py::test_with_no_adapter",
        "export/test_export.py::test_the_bundles_are_built",
        "export/test_export.py::test_under_node",
    ],
}
_QUICK += [f"--ignore-glob=tests/{name}" for name in _NOT_IMPORTED]
_QUICK += [f"--deselect=tests/{name}" for names in _LEFT_OUT.values() for name in names]
# The player of WebGL plans needs EGL.
_QUICK += ["-k", "not [gles and not -gles"]
_IN_PARALLEL = ["--numprocesses=2", "--dist=worksteal"]
# What differs most on Windows: the drivers' C interfaces, waits, threads and files.
_BRIEF = [f"tests/{x}.py" for x in ("runtime/test_drivers", "runtime/test_systems", "frontends/test_external_data")]


def tests(arguments: Sequence[str]) -> list[int]:
    announce("Running the quick tests under Wine")
    return [wine.python(["-m", "pytest", "-p", "no:cacheprovider", *_QUICK, *(arguments or _IN_PARALLEL)])]


def fxc(libraries: Sequence[str], *arguments: str) -> list[int]:
    announce("Compiling each family of kernels with FXC")
    return [wine.python([_FXC, "families", library, *arguments], has_direct3d=True) for library in libraries]


def timed(model: str, commit: str) -> list[int]:
    def compiled(library: str, sources: Path) -> int:
        return wine.python([_FXC, "model", library, wine.windows_path(Path(model))], sources, has_direct3d=True)

    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", commit, "src"], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        announce(f"Commit {commit}")
        before = compiled("wgpu", Path(folder, "src"))
    announce("This checkout")
    return [before, *(compiled(library, ROOT / "src") for library in _LIBRARIES)]


def main(arguments: Sequence[str]) -> int:
    match arguments:
        case []:
            statuses = tests([]) + fxc(_LIBRARIES)
        case ["tests", *rest]:
            statuses = tests(rest)
        case ["fxc"] | ["fxc", "--every-form"]:
            statuses = fxc(_LIBRARIES, *arguments[1:])
        case ["brief"]:
            statuses = tests(_BRIEF) + fxc(["dawn"])
        case ["time", model, commit]:
            statuses = timed(model, commit)
        case _:
            print(__doc__)
            return 0 if {"-h", "--help"} & set(arguments) else 2
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
