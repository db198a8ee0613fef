"""model.d.ts: the interface's types, with this model's names and shapes."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from anygpu.export.assets import asset


def declarations(model: Mapping[str, Any]) -> str:
    """Names enter only as JSON strings, and dimensions' names not at all."""

    def members(tensors: Sequence[Mapping[str, Any]], generic: str) -> str:
        lines = []
        for tensor in tensors:
            sizes = ", ".join(str(size) if isinstance(size, int) else "number" for size in tensor["shape"])
            lines.append(f"  {json.dumps(tensor['name'])}: {generic}<{tensor['array']}, [{sizes}]>;\n")
        return "".join(lines)

    own = f"export interface Inputs {{\n{members(model['inputs'], 'Input')}}}\n\n"
    own += f"export interface Outputs {{\n{members(model['outputs'], 'Output')}}}\n\n"
    own += "export function load(options?: LoadOptions): Promise<Model<Inputs, Outputs>>;\n\n"
    return own + asset("interface.d.ts").decode()
