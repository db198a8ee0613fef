"""ONNX's standard backend interface. The module serves as a backend too: `BackendTest(anygpu.backend)`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TypeProto, defs, helper
from onnx.backend import base

from anygpu.api.feeds import host_array
from anygpu.api.loading import load
from anygpu.api.model import Model
from anygpu.api.opening import read_model
from anygpu.errors import DeviceError, Error, InputError
from anygpu.runtime import DeviceChoice, select
from anygpu.runtime.devices import or_default

__all__ = ["Backend", "PreparedModel", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class PreparedModel(base.BackendRep):
    """`model` is the `anygpu.Model` behind it."""

    def __init__(self, model: Model, output_names: Sequence[str]) -> None:
        self.model, self._output_names = model, output_names
        self._outputs = base.namedtupledict("Outputs", output_names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a dict, a list in the model's order, or one array. The outputs go by position or by name."""
        results = self.model.run(_named(inputs, [info.name for info in self.model.inputs]))
        return self._outputs(*(results[name] for name in self._output_names))


class Backend(base.Backend):
    """ONNX's default device, "CPU", says where the caller's arrays are.

    ANYGPU_DEVICE, or else the best WebGPU adapter, computes. Any device of `anygpu.load` may be named instead.
    """

    @classmethod
    def supports_device(cls, device: DeviceChoice) -> bool:
        try:
            select(_choice(device))
        except DeviceError:
            return False
        return True

    @classmethod
    def is_compatible(cls, model: ModelProto, device: DeviceChoice = "CPU", **kwargs: Any) -> bool:
        try:
            return not read_model(model.SerializeToString()).unsupported and cls.supports_device(device)
        except Error:
            return False

    @classmethod
    def prepare(cls, model: ModelProto, device: DeviceChoice = "CPU", **kwargs: Any) -> PreparedModel:
        """Keywords other than `precision` are ignored: ONNX's test runner passes its own along."""
        if not isinstance(model, ModelProto):
            raise InputError(f"the backend takes an onnx.ModelProto, not {type(model).__name__}. Try anygpu.load.")
        loaded = load(model.SerializeToString(), _choice(device), precision=kwargs.get("precision", "f32"))
        return PreparedModel(loaded, [value.name for value in model.graph.output])

    @classmethod
    def run_model(cls, model: ModelProto, inputs: Any, device: DeviceChoice = "CPU", **kwargs: Any) -> tuple[Any, ...]:
        prepared = cls.prepare(model, device, **kwargs)
        with prepared.model:
            return prepared.run(inputs)

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: DeviceChoice = "CPU",
        outputs_info: object = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """`inputs` has a value for each input that the node names. `opset_version` is the newest by default."""
        feeds = _named(inputs, list(filter(None, node.input)))
        graph = helper.make_graph(
            [node],
            node.op_type,
            [helper.make_value_info(name, _type_of(value)) for name, value in feeds.items()],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        opset = helper.make_opsetid("", kwargs.pop("opset_version", defs.onnx_opset_version()))
        return cls.run_model(helper.make_model(graph, opset_imports=[opset]), feeds, device, **kwargs)


def _choice(device: DeviceChoice) -> DeviceChoice:
    is_default = isinstance(device, str) and device.partition(":")[0] == "CPU"
    return (or_default(None) or "webgpu") if is_default else device


def _named(inputs: Any, names: Sequence[str]) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        raise InputError(f"the model takes {len(names)} input(s), but got {len(values)}.")
    return dict(zip(names, values))


def _type_of(value: Any) -> TypeProto:
    if value is None:
        return helper.make_optional_type_proto(TypeProto())
    if isinstance(value, list) and all(isinstance(item, np.ndarray) for item in value):
        return helper.make_sequence_type_proto(_type_of(value[0] if value else np.float32(0)))
    dtype = host_array(value, subject="an input").dtype
    try:
        return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), None)
    except (KeyError, ValueError) as error:
        raise InputError(f"an input has dtype {dtype}, which ONNX does not have.") from error


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
