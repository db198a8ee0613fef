"""Write docs/operators.md from the readers' tables of operators. Needs anygpu installed."""

import argparse
import itertools
import sys
from collections.abc import Iterable
from pathlib import Path

from anygpu.frontends import onnx, tfjs, tflite
from anygpu.frontends.onnx.definitions import defined_operators
from anygpu.frontends.onnx.registry import NEWEST_OPSET
from anygpu.frontends.tfjs import layers

PAGE = Path(__file__).resolve().parent.parent / "docs" / "operators.md"
KERAS_LAYERS = {*layers.LAYERS, *layers.CELLS, *layers.STRUCTURAL}


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names, key=lambda name: (_sort_key(name), name)))


def _sort_key(name: str) -> str:
    return name.lstrip("_").upper()


def _by_letter(names: Iterable[str]) -> str:
    groups = itertools.groupby(sorted(names, key=_sort_key), lambda name: _sort_key(name)[0])
    return "\n".join(f"- {_listed(group)}" for _, group in groups)


def _refusals() -> str:
    groups = itertools.groupby(sorted(tfjs.REFUSED, key=tfjs.REFUSED.__getitem__), tfjs.REFUSED.__getitem__)
    return "\n".join(f"| {_listed(names)} | {reason[0].upper()}{reason[1:]} |" for reason, names in groups)


def page() -> str:
    custom = {name for name, (operator,) in tflite.OPERATORS.items() if operator.custom}
    defined = defined_operators() - onnx.OPERATORS.keys()
    return f"""\
<!-- Written by `python scripts/operator_page.py`. Do not edit. -->

# Operators

| Format | Operators |
|---|---:|
| [ONNX](#onnx) | {len(onnx.OPERATORS) + len(defined)} |
| [TensorFlow.js](#tensorflowjs) | {len(tfjs.OPERATORS)} |
| [Keras layers](#keras-layers) | {len(KERAS_LAYERS)} |
| [TFLite](#tflite) | {len(tflite.OPERATORS)} |

A listed operator may still refuse a rare attribute or type. `anygpu inspect MODEL` lists all that a model lacks, and
needs no GPU. [Architecture](architecture.md) says how to add an operator.

## ONNX

Up to opset {NEWEST_OPSET}. A model's own functions are replaced by their bodies. [ONNX](onnx.md) has more.

{_by_letter(onnx.OPERATORS)}

These run as the graphs that ONNX defines them by: {_listed(defined)}.

## TensorFlow.js

These are the operators of graph models.

{_by_letter(tfjs.OPERATORS)}

### Refused by design

| Operators | Reason |
|---|---|
{_refusals()}

## Keras layers

These are the layers of TensorFlow.js's layers models, by their class names in the file.
[TensorFlow.js](tfjs.md#layers-models) has more.

{_by_letter(KERAS_LAYERS)}

Activations: {_listed(layers.ACTIVATIONS)}.

Operations between layers, by the names that Keras 3 and Keras 2 give them: {_listed(layers.OPERATIONS)}.

## TFLite

{_by_letter(set(tflite.OPERATORS) - custom)}

Custom operators: {_listed(custom)}.
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if the page is stale")
    if not parser.parse_args().check:
        PAGE.write_text(page(), encoding="utf-8", newline="\n")
    elif PAGE.read_text(encoding="utf-8") != page():
        print("docs/operators.md is stale. Run `python scripts/operator_page.py`.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
