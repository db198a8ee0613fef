"""model.d.ts: the interface's types, with this model's names and shapes."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from anygpu.web.assets import asset

_ARRAYS = {
    "bool": "Uint8Array",
    "uint8": "Uint8Array",
    "int8": "Int8Array",
    "uint16": "Uint16Array",
    "int16": "Int16Array",
    "int32": "Int32Array",
    "int64": "Int32Array",
    "uint32": "Uint32Array",
    "uint64": "Uint32Array",
}


def declarations(model: Mapping[str, Any]) -> str:
    """Names enter only as JSON strings, and dimensions' names not at all."""

    def members(tensors: Sequence[Mapping[str, Any]], generic: str) -> str:
        lines = []
        for tensor in tensors:
            sizes = ", ".join(str(size) if isinstance(size, int) else "number" for size in tensor["shape"])
            array = _ARRAYS.get(tensor["dtype"], "Float32Array")
            lines.append(f"  {json.dumps(tensor['name'])}: {generic}<{array}, [{sizes}]>;\n")
        return "".join(lines)

    own = f"export interface Inputs {{\n{members(model['inputs'], 'Input')}}}\n\n"
    own += f"export interface Outputs {{\n{members(model['outputs'], 'Output')}}}\n\n"
    own += "export function load(options?: LoadOptions): Promise<Model<Inputs, Outputs>>;\n\n"
    return own + asset("runtime/interface.d.ts").decode()
