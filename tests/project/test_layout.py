"""A primitive is defined once, and passes ask the definition, so few files know its name."""

import ast
import re
from pathlib import Path

import pytest

import anygpu

PACKAGE = Path(anygpu.__file__).parent
TEXTS = {
    path.relative_to(PACKAGE).as_posix(): path.read_text(encoding="utf-8")
    for path in PACKAGE.rglob("*.py")
    if path.relative_to(PACKAGE).parts[0] != "frontends" and path.parent.name != "doctor"
}


def files_with(pattern):
    return {name for name, text in TEXTS.items() if re.search(pattern, text)}


def test_transposed_convolution_is_a_definition_a_file_of_kernels_and_a_public_operation():
    assert files_with(r"(?i)conv_?transpose") == {
        "graph/primitives/convolution.py",
        "codegen/wgsl/kernels/transposed.py",
        "api/tensors/windows.py",
    }


@pytest.mark.parametrize("name", ["Attention", "Normalize", "Recurrent", "Suppress", "ArgReduce"])
def test_the_class_of_a_heavy_primitive_stands_in_three_files_at_most(name):
    assert 2 <= len(files_with(rf"\bir\.{name}\b|class {name}\(")) <= 3


def test_the_graph_and_the_compiler_tag_no_name_with_a_nul():
    for name, text in TEXTS.items():
        if name.startswith(("graph/", "compiler/")):
            literals = [node.value for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Constant)]
            assert not any(isinstance(value, str) and "\0" in value for value in literals), name
