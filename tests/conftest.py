import contextlib
import functools
import os
import shutil
import sys

import pytest
from backends import PAGES, in_page, on_gles, on_webgpu
from chromium import Chromium
from folders import ROOT, TESTS
from web_pages import Site

import anygpu
from anygpu.api.tensors import execution
from anygpu.runtime import drivers, select

# `scripts/check.py --long` runs these, in an environment that has their packages.
collect_ignore = ["long"]
# What `--gpu` runs.
NUMERICAL = ["graph", "compiler", "codegen", "frontends/onnx", "frontends/tfjs", "frontends/tflite", "long"]
NUMERICAL += [
    "frontends/test_resize_ties.py",
    "frontends/language/test_architectures.py",
    "api/test_continuation.py",
    *(f"api/test_{x}.py" for x in ("decoding", "eager", "half_precision", "jit", "map", "noise")),
]
# The rest runs only on the default library, which is Dawn.
ON_BOTH_LIBRARIES = ["runtime/test_lifetime.py", "api/test_map.py", "api/test_threads.py"]
# scripts/check.py installs this driver. Dawn refuses Debian 12's.
LAVAPIPE = ROOT / ".lavapipe/share/vulkan/icd.d"


@pytest.fixture(scope="session")
def dawn():
    return select("dawn")


@pytest.fixture(scope="session")
def wgpu():
    return select("wgpu")


@pytest.fixture(autouse=True)
def default_library(request, monkeypatch):
    """With a library for its parameter, that library drives "webgpu" and the default device."""
    if library := getattr(request, "param", None):
        # `anygpu.runtime.devices` is also a function's name.
        module = sys.modules["anygpu.runtime.devices"]
        monkeypatch.setattr(module, "adapters", lambda named: drivers.adapters(named or library))
        monkeypatch.setattr(execution, "_selected", functools.cache(select))
        assert select("webgpu").library == library


@pytest.fixture(params=["numpy", "webgpu"])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def browser_limits():
    """The best adapter, held to what browsers grant by default."""
    return anygpu.devices()[0].with_browser_limits()


@pytest.fixture(scope="session")
def chromium():
    program = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "Chromium was not found. scripts/check.py installs it, or set CHROMIUM to its path."
    with Chromium(program) as browser:
        yield browser


@pytest.fixture(scope="session")
def site(tmp_path_factory, chromium):
    """Exports for WebGPU."""
    with contextlib.closing(Site(tmp_path_factory.mktemp("site"), chromium.browser)) as served:
        yield served


@pytest.fixture(scope="session")
def webgl_site(tmp_path_factory, chromium):
    with contextlib.closing(Site(tmp_path_factory.mktemp("webgl"), chromium.without_webgpu, ["webgl"])) as served:
        yield served


@pytest.fixture(params=PAGES)
def page(request):
    """Exports for each backend in turn."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["webgpu", "gles", *PAGES])
def backend(request):
    """Runs a model in Python, as a WebGL plan on OpenGL ES, and in a page on each of its backends."""
    native = {"webgpu": on_webgpu, "gles": on_gles}
    return native.get(request.param) or functools.partial(in_page, request.getfixturevalue(request.param))


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the numerical tests alone, and insist on a real GPU")


def pytest_configure(config):
    # A stored plan would hide the compiler from tests, and from the processes that they start.
    os.environ["ANYGPU_PLAN_CACHE_MB"] = "0"
    os.environ.pop("ANYGPU_DEVICE", None)
    # Both report their use to their makers by default. ONNX Runtime reads this as it is imported.
    os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
    if LAVAPIPE.is_dir() and not config.getoption("gpu"):
        os.environ.setdefault("VK_ADD_DRIVER_FILES", str(LAVAPIPE))


def pytest_generate_tests(metafunc):
    """A test that names a `backend` picks its own library."""
    is_listed = any(metafunc.definition.path == TESTS / part for part in ON_BOTH_LIBRARIES)
    if is_listed and "backend" not in metafunc.fixturenames:
        metafunc.parametrize("default_library", drivers.LIBRARIES, indirect=True)


def pytest_sessionstart(session):
    if session.config.getoption("gpu") and not any(device.is_hardware for device in anygpu.devices()):
        raise pytest.UsageError("--gpu needs a real GPU, and `anygpu devices` lists none.")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("gpu") and collection_path.suffix == ".py":
        return not any(collection_path.is_relative_to(TESTS / part) for part in NUMERICAL)
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "chromium" in item.fixturenames:
            item.add_marker("browser")
    if config.getoption("gpu"):
        config.hook.pytest_deselected(items=[item for item in items if not _checks_the_gpus_numbers(item)])
        items[:] = filter(_checks_the_gpus_numbers, items)


def _checks_the_gpus_numbers(item):
    """Chromium, NumPy and wgpu's OpenGL backend are other devices."""
    given = getattr(item, "callspec", None)
    is_elsewhere = given and any(isinstance(x, str) and x in ("numpy", "opengl") for x in given.params.values())
    return not is_elsewhere and not item.get_closest_marker("browser")
