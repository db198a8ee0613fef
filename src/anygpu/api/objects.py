"""Models that are another library's objects. Nobody holds one of a library that is not loaded, so none is imported."""

import sys
from collections.abc import Sequence
from typing import Any

from anygpu.errors import InputError, ModelError


def in_memory(model: Any, outputs: Sequence[str] | None) -> Any:
    """The bytes of an ONNX proto, the Source of an ExportedProgram, and anything else as it is."""
    if _is_a(model, "onnx", "ModelProto"):
        from google.protobuf.message import EncodeError  # type: ignore[import-untyped]

        try:
            return model.SerializeToString()
        except (EncodeError, ValueError) as error:
            raise ModelError(
                "the ModelProto is over protobuf's limit of 2 GB. Save it with "
                "onnx.save(model, path, save_as_external_data=True), and load that path."
            ) from error
    if _is_a(model, "torch.export", "ExportedProgram"):
        from anygpu.frontends.torch.reader import read_program

        return read_program(model, outputs)
    if _is_a(model, "torch.nn", "Module"):
        raise InputError("a PyTorch module needs an example of its inputs. Use anygpu.from_torch(module, args).")
    return model


def _is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
