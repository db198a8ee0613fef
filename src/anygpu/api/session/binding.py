"""`IOBinding`: a session's inputs and outputs, named once for many runs."""

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from anygpu.api.feeds import unknown_name
from anygpu.api.session.descriptions import type_name
from anygpu.api.session.errors import InvalidArgument, RuntimeException
from anygpu.api.session.values import OrtValue, at_address, is_value, on_host
from anygpu.errors import quoted

if TYPE_CHECKING:
    from anygpu.api.session.inference import InferenceSession


class IOBinding:
    """A run reads the bound inputs as they are then, and writes into the bound outputs."""

    def __init__(self, session: "InferenceSession") -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Any] = {}
        # The outputs whose memory is the caller's, and which therefore cannot take another shape.
        self._fixed: set[str] = set()

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        model = self._session.model
        _require_known("input", name, [info.name for info in (*model.inputs, *model.optional_inputs)])
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, _required_value(ortvalue))

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self.bind_cpu_input(name, at_address(device_type, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        _require_known("output", name, [info.name for info in self._session.model.outputs])
        self._outputs[name] = _required_value(ortvalue)
        (self._fixed.add if ortvalue.has_value() else self._fixed.discard)(name)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None:
            self.bind_ortvalue_output(name, OrtValue(None, device_type))
        elif element_type is None or shape is None:
            raise InvalidArgument(f"output {quoted(name)} has a buffer_ptr, so it needs element_type and shape too.")
        else:
            self.bind_ortvalue_output(name, at_address(device_type, element_type, shape, buffer_ptr))

    def get_outputs(self) -> list[OrtValue]:
        """In the order of binding. The next run writes into the same values, unless they are bound again."""
        return list(self._outputs.values())

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [copy.deepcopy(x.numpy()) if x.device_name() == "cpu" else x.numpy() for x in self._outputs.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()

    def synchronize_inputs(self) -> None:
        """There is nothing to wait for: work on the GPU is done in order, and reading a value waits for it."""

    synchronize_outputs = synchronize_inputs

    def _run(self, run_options: object) -> None:
        if not self._outputs:
            raise RuntimeException("no output is bound. Call bind_output first.")
        on_device = any(isinstance(x, OrtValue) and x.device_name() != "cpu" for x in self._outputs.values())
        results = self._session._run(list(self._outputs), self._inputs, run_options, on_device)
        fitting = {name: _fits(value, result) for (name, value), result in zip(self._outputs.items(), results)}
        for (name, value), result in zip(self._outputs.items(), results):
            if name in self._fixed and not fitting[name]:
                raise RuntimeException(
                    f"output {quoted(name)} is {_described(OrtValue(result, 'gpu'))}, "
                    f"but it is bound to {_described(value)}."
                )
        for (name, value), result in zip(self._outputs.items(), results):
            if not fitting[name]:
                self._outputs[name] = self._session._value(result, value.device_name())
            else:
                value.update_inplace(result if isinstance(value, OrtValue) else on_host(result))


def _require_known(what: str, name: str, names: Sequence[str]) -> None:
    if name not in names:
        raise RuntimeException(unknown_name(what, name, names))


def _required_value(value: Any) -> Any:
    if not is_value(value):
        raise InvalidArgument(f"expected an OrtValue, not {type(value).__name__}. Try OrtValue.ortvalue_from_numpy.")
    return value


def _fits(value: Any, result: Any) -> bool:
    if not value.is_tensor() or result is None or isinstance(result, list):
        return False
    return (value.data_type(), tuple(value.shape())) == (type_name(result.dtype), result.shape)


def _described(value: Any) -> str:
    return f"{value.data_type()} with shape {tuple(value.shape())}" if value.is_tensor() else "no tensor"
