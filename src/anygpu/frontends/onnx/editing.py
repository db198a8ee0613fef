"""What ONNX Runtime's session options do to a model before it runs: they fix its sizes, and replace its weights."""

import contextlib
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, EncodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import checker, external_data_helper, numpy_helper, shape_inference

from anygpu.errors import InputError, ModelError, UnsupportedError, quoted
from anygpu.frontends.onnx.declarations import declared_info, settle_head_sizes, unwrapped
from anygpu.frontends.onnx.files import parse_model
from anygpu.frontends.source import TensorInfo
from anygpu.graph.dtypes import Array


def inferred_infos(
    model: Path | bytes, by_name: Mapping[str, int], by_denotation: Mapping[str, int]
) -> dict[str, TensorInfo]:
    """The inputs and outputs, with these sizes fixed, and with what ONNX's inference adds to their declarations.

    A size with no name is "" here, since some files name their sizes "?" and programs tell the two apart.
    """
    proto = parse_model(model)[0]
    graph = proto.graph
    settle_head_sizes(graph, {value.name: value for value in (*graph.value_info, *graph.output, *graph.input)})
    names = set()
    for value in (*graph.input, *graph.output):
        for dim in _dims(value):
            names.add(dim.dim_param)
            size = by_name.get(dim.dim_param, by_denotation.get(dim.denotation.lower()))
            if size is not None and not dim.HasField("dim_value"):
                dim.dim_value = size
    with contextlib.suppress(shape_inference.InferenceError, checker.ValidationError, ValueError):
        graph = shape_inference.infer_shapes(proto, data_prop=True).graph
    return {value.name: _info(value, names - {""}) for value in (*graph.output, *graph.input)}


def _info(value: onnx.ValueInfoProto, names: Set[str]) -> TensorInfo:
    """Inference makes up a name for each size that it does not know. Only the file's own `names` are kept."""
    info = declared_info(value)
    if info.shape is None:
        return info
    sizes = zip(info.shape, _dims(value))
    return replace(info, shape=tuple(x if isinstance(x, int) or dim.dim_param in names else "" for x, dim in sizes))


def _dims(value: onnx.ValueInfoProto) -> Sequence[onnx.TensorShapeProto.Dimension]:
    return list(unwrapped(value.type)[0].tensor_type.shape.dim)


def with_weights(model: Path | bytes, weights: Mapping[str, Array], files: Mapping[str, bytes], folder: str) -> bytes:
    """The model in one piece. Its external data comes from `files`, else from `folder`, else from beside it."""
    try:
        proto = onnx.load_model_from_string(model.read_bytes() if isinstance(model, Path) else model)
        for tensor in proto.graph.initializer:
            if tensor.name in weights:
                _overwrite(tensor, weights[tensor.name])
            elif external_data_helper.uses_external_data(tensor):
                place = external_data_helper.ExternalDataInfo(tensor)
                if (content := files.get(place.location)) is not None:
                    tensor.raw_data = content[place.offset or 0 :][: place.length]
                    tensor.data_location = onnx.TensorProto.DEFAULT
        if folder or isinstance(model, Path):
            onnx.load_external_data_for_model(proto, folder or str(Path(str(model)).parent))
        return bytes(proto.SerializeToString())
    except EncodeError as error:
        raise UnsupportedError(
            "a model of over 2 GB cannot be given other weights, or be saved in one file."
        ) from error
    except (OSError, DecodeError, ValueError, checker.ValidationError) as error:
        raise ModelError(f"the model cannot be read with the weights that its options name: {error}") from error


def _overwrite(tensor: onnx.TensorProto, array: Array) -> None:
    given = numpy_helper.from_array(array, tensor.name)
    if (given.data_type, given.dims) != (tensor.data_type, tensor.dims):
        kind = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        raise InputError(
            f"initializer {quoted(tensor.name)} is {kind} of shape {tuple(tensor.dims)}, "
            f"but the options give {array.dtype} of shape {array.shape}."
        )
    tensor.CopyFrom(given)
