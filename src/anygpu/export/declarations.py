"""model.d.ts: the interface's types, with this model's names and shapes."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from anygpu.export.assets import asset


def declarations(model: Mapping[str, Any]) -> str:
    own = _interface("Inputs", model["inputs"], "Input") + _interface("Outputs", model["outputs"], "Output")
    own += "export function load(options?: LoadOptions): Promise<Model<Inputs, Outputs>>;\n\n"
    return own + asset("interface.d.ts").decode()


def decoder_declarations(model: Mapping[str, Any]) -> str:
    own = _interface("Feeds", model["inputs"], "Input")
    own += "export function load(options?: LoadOptions): Promise<LanguageModel>;\n\n"
    return own + asset("decoder.d.ts").decode() + asset("interface.d.ts").decode()


def _interface(name: str, tensors: Sequence[Mapping[str, Any]], generic: str) -> str:
    """Names enter only as JSON strings, and dimensions' names not at all."""
    lines = []
    for tensor in tensors:
        sizes = ", ".join(str(size) if isinstance(size, int) else "number" for size in tensor["shape"])
        lines.append(f"  {json.dumps(tensor['name'])}: {generic}<{tensor['array']}, [{sizes}]>;\n")
    return f"export interface {name} {{\n{''.join(lines)}}}\n\n"
