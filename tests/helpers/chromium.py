"""Compiles shaders in headless Chromium, which refuses much that wgpu lets through."""

import functools
import os
import re
import shutil
from pathlib import Path

_COMPILE = """async (shaders) => {
    globalThis.device ??= await (await navigator.gpu.requestAdapter()).requestDevice();
    const problems = [];
    for (const [code, entryPoint] of shaders) {
        device.pushErrorScope("validation");
        const module = device.createShaderModule({ code });
        device.createComputePipeline({ layout: "auto", compute: { module, entryPoint } });
        const error = await device.popErrorScope();
        if (error) problems.push(`${code.split("\\n")[0]}: ${error.message}`);
    }
    return problems;
}"""

_QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]
FLAGS = ["--enable-unsafe-webgpu", *_QUIET]
# Unless the compositor is on the same software driver, a WebGPU canvas loses its device.
FLAGS += ["--enable-features=Vulkan", "--use-vulkan=swiftshader", "--use-angle=swiftshader"]
# Without --enable-unsafe-webgpu there is no software adapter. The last two flags give WebGL its timer queries.
_WEBGL_FLAGS = [*_QUIET, "--disable-features=WebGPUService", "--enable-unsafe-swiftshader"]
_WEBGL_FLAGS += ["--use-angle=swiftshader", "--enable-webgl-developer-extensions"]


def swiftshader():
    """The variables that make Chromium's software driver Vulkan's only one, if that is found."""
    program = Path(os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")).resolve()
    homes = program.parent, *(program.parent.parent / lib / program.name for lib in ("lib", "lib64"))
    drivers = [str(path) for home in homes if (path := home / "vk_swiftshader_icd.json").exists()]
    return {"VK_ICD_FILENAMES": drivers[0]} if drivers else {}


class Chromium:
    def __init__(self, program):
        self.program = program

    def __enter__(self):
        from playwright.sync_api import sync_playwright

        self._playwright = sync_playwright().start()
        self.browser = self._playwright.chromium.launch(executable_path=self.program, args=FLAGS)
        self._page = self.browser.new_page()
        # WebGPU needs a secure origin. The request is answered here, and reaches no socket.
        self._page.route("**/*", lambda route: route.fulfill(body="<!doctype html>", content_type="text/html"))
        self._page.goto("http://localhost/")
        return self

    @functools.cached_property
    def without_webgpu(self):
        """A second browser, which has WebGL 2 only."""
        return self._playwright.chromium.launch(executable_path=self.program, args=_WEBGL_FLAGS)

    def __exit__(self, *error):
        if "without_webgpu" in vars(self):
            self.without_webgpu.close()
        self.browser.close()
        self._playwright.stop()

    def problems(self, shaders):
        """What Chromium says against these shaders, at its default limits and with no optional feature."""
        return self._page.evaluate(_COMPILE, [(_with_stand_in(code), "stand_in") for code in dict.fromkeys(shaders)])


def _with_stand_in(code):
    """Chromium judges the code when it makes a module, and the limits when it makes a pipeline.

    SwiftShader takes seconds over a large kernel's pipeline, so that is made for an entry point with the same threads
    and memory, and no work.
    """
    (threads,) = re.findall(r"@workgroup_size\(.*?\)", code)
    uses = " ".join(f"_ = &{name};" for name in re.findall(r"\bvar<[^>]*> (\w+)", code))
    return f"{code}\n@compute {threads} fn stand_in() {{ {uses} }}\n"
