import os
import shutil

import pytest
from chromium import Chromium
from web_pages import Site

import anygpu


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
    served = Site(tmp_path_factory.mktemp("site"), chromium.browser)
    yield served
    served.close()
