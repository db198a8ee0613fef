"""Runs the Python blocks and the `anygpu` commands of the README and of every page, on the files of docs_files.py.

A page's blocks run in order and share their variables.
"""

import ast
import asyncio
import inspect
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import docs_files
import numpy as np
import pytest
from folders import ROOT

import anygpu
from anygpu import limits, sources
from anygpu.frontends.finding import find_model
from anygpu.frontends.language import checkpoint
from anygpu.runtime import tuning
from anygpu.tools.cli import main

pytestmark = pytest.mark.slow

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/*.md"))]
# Code that matches one of these is not run here.
LEFT_TO_OTHER_TESTS = {
    r"\bray\b": "tools/test_ray.py",
    r"^anygpu serve ": "export/test_export.py",
    r"patch_onnxruntime\(\)": "long/test_onnxruntime_packages.py",
    r"^@operator\(": "frontends/onnx/test_onnx_elementwise.py",
}
_TUNING_SECONDS = 0.2


class Snippet(NamedTuple):
    line: int
    is_python: bool
    code: str


def snippets_of(page):
    text = page.read_text(encoding="utf-8")
    for block in re.finditer(r"^```(python|sh)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        first = text.count("\n", 0, block.start(2)) + 1
        if block[1] == "python":
            yield Snippet(first, True, block[2])
            continue
        for command in re.finditer(r"^anygpu (?:.*\\\n)*.*", block[2], re.MULTILINE):
            yield Snippet(first + block[2].count("\n", 0, command.start()), False, command[0].replace("\\\n", ""))


def runnable(page):
    return [
        found for found in snippets_of(page) if not any(re.search(left, found.code) for left in LEFT_TO_OTHER_TESTS)
    ]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    resolve, tune = sources.resolve, tuning.tune

    def stand_in(source):
        return docs_files.HUB[source]() if isinstance(source, str) and "://" in source else resolve(source)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ANYGPU_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sources, "resolve", stand_in)
    monkeypatch.setattr(checkpoint, "find_model", lambda source: find_model(docs_files.HUB_FOLDERS.get(source, source)))
    monkeypatch.setattr(tuning, "tune", lambda *given: tune(*given[:3], _TUNING_SECONDS, *given[4:]))
    # This has each limit put back, whatever a page sets it to.
    for name in filter(str.isupper, dir(limits)):
        monkeypatch.setattr(limits, name, getattr(limits, name))
    docs_files.write_files(tmp_path)
    return tmp_path


def run_python(page, snippet, variables):
    """A traceback names the page and its line."""
    code = compile("\n" * (snippet.line - 1) + snippet.code, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if inspect.iscoroutine(result := eval(code, variables)):
        asyncio.run(result)


@pytest.mark.filterwarnings("ignore::anygpu.AnygpuWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if runnable(page)], ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, folder):
    variables = {"anygpu": anygpu, "np": np, **docs_files.variables()}
    for snippet in runnable(page):
        other = next((make for text, make in docs_files.OTHER_MODELS.items() if text in snippet.code), None)
        (folder / "model.onnx").write_bytes((other or docs_files.classifier)())
        if snippet.is_python:
            if other or "model" not in variables:
                variables["model"] = anygpu.load("model.onnx")
            # Playwright keeps a loop running in this thread, which would stop `asyncio.run`.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(run_python, page, snippet, variables).result()
        else:
            with pytest.raises(SystemExit) as ended:
                main(shlex.split(snippet.code, comments=True)[1:])
            assert ended.value.code == 0, f"{page.name}:{snippet.line}: {snippet.code}"


def test_the_web_page_of_the_guide_runs(page):
    guide = (ROOT / "docs/guide.md").read_text(encoding="utf-8")
    (source,), (html,) = (
        set(re.findall(r'hf://[^"\s]+\.onnx', guide)),
        re.findall(r"```html\n(.*?)```", guide, re.DOTALL),
    )
    model = anygpu.load(docs_files.HUB[source](), "numpy")
    model.export(page.folder / "guide/minilm", {info.name: [[1, 1, 1, 1]] for info in model.inputs})
    (page.folder / "guide/index.html").write_text(f'{html}<link rel="icon" href="data:,">')
    assert page.visit("guide/", lambda tab: tab.get_by_text("vectors from").inner_text()).startswith(
        "4 vectors from web"
    )


def test_what_is_left_out_is_on_a_page_and_has_a_test():
    codes = [snippet.code for page in PAGES for snippet in snippets_of(page)]
    for left, test in LEFT_TO_OTHER_TESTS.items():
        assert any(re.search(left, code) for code in codes), left
        assert (ROOT / "tests" / test).exists()


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere_and_the_readme_has_one_to_every_page():
    linked = set()
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = (page.parent / path).resolve() if path else page
            assert target.exists() and (not anchor or anchor in anchors_of(target)), f"{page.name}: {path}#{anchor}"
            linked |= {target} if page == PAGES[0] else set()
    assert set(PAGES[1:]) <= linked
