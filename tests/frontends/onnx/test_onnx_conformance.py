"""All of ONNX's node tests, on the WebGPU adapter. Each passes, or fails as known_failures.toml says."""

import tomllib
from pathlib import Path

import onnx
import pytest
from onnx_models import check_model

from scripts.conformance import PASS, REFUSED, WRONG, load_cases, run_case, unpacked

pytestmark = pytest.mark.slow

# The cases are dealt into parts, as listing them for pytest would slow every collection down.
PARTS = 32
LEAST_PASSES = 1850
STATUS_OF_KIND = {"refused": REFUSED, "rounding": WRONG, "random stream": WRONG, "disputed": WRONG}
GROUPS = tomllib.loads(Path(__file__).with_name("known_failures.toml").read_text(encoding="utf-8"))["failures"]
EXPECTED = {name: STATUS_OF_KIND[group["kind"]] for group in GROUPS for name in group["cases"]}


@pytest.fixture(scope="module")
def cases():
    return load_cases()


@pytest.mark.parametrize("part", range(PARTS))
def test_node_cases(cases, part):
    surprises = []
    for case in cases[part::PARTS]:
        outcome, expected = run_case(case, "webgpu"), EXPECTED.get(case.name, PASS)
        if outcome.status != expected:
            detail = outcome.detail or "Take it off the list of known failures."
            surprises.append(f"{case.name}: {outcome.status} instead of {expected}. {detail}")
    assert not surprises, "\n".join(surprises)


@pytest.mark.parametrize("name", [name for group in GROUPS if group["kind"] == "disputed" for name in group["cases"]])
def test_a_disputed_case_agrees_with_onnx_runtime(cases, name):
    (case,) = (case for case in cases if case.name == name)
    names = [value.name for value in onnx.ModelProto.FromString(case.model).graph.input]
    check_model(case.model, dict(zip(names, unpacked(case.inputs))), "webgpu")


def test_the_list_is_short_and_names_real_cases(cases):
    assert all(group["reason"] for group in GROUPS)
    assert len(EXPECTED) == sum(len(group["cases"]) for group in GROUPS)
    assert EXPECTED.keys() <= {case.name for case in cases}
    assert len(cases) - len(EXPECTED) >= LEAST_PASSES
