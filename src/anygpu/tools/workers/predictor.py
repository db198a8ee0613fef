"""A model as a function on batches of columns, which is what Ray Data's `map_batches` takes."""

import os
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from anygpu.api.feeds import host_array, unknown_name
from anygpu.api.gaps import pandas_has_nulls
from anygpu.api.loading import load
from anygpu.api.model import Model
from anygpu.api.tensors.arguments import one_of, whole
from anygpu.errors import InputError, quoted
from anygpu.frontends.containers import require_tensors
from anygpu.graph.dtypes import Array
from anygpu.graph.precision import PrecisionName
from anygpu.runtime import DeviceChoice
from anygpu.support.threads import new_lock
from anygpu.tools.workers import cards
from anygpu.tools.workers.rows import run_rows

# Ray unpickles an instance anew for each task, so a worker keeps the models of the latest few.
_MOST_KEPT = 4
_kept: dict[tuple[str, tuple[str, ...]], Model] = {}
_keeping = new_lock()


class Predictor:
    """Adds a model's outputs to each batch, as columns. It can be pickled, and loads the model in its first call.

    `source`, `device`, `outputs` and `precision` are as for `anygpu.load`. In a worker of Ray, the devices None, "gpu"
    and "webgpu" mean the card that Ray assigned.
    `columns` gives the column for each input, where that is not the input's name. `drop_inputs` leaves those out.
    `batch_size` is the most rows in one run, for a model that leaves that open.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | bytes,
        device: DeviceChoice = None,
        outputs: Sequence[str] | None = None,
        precision: PrecisionName = "f32",
        *,
        columns: Mapping[str, str] | None = None,
        batch_size: int | None = None,
        drop_inputs: bool = False,
    ) -> None:
        one_of("Predictor", "precision", precision, ("f32", "f16"))
        if not isinstance(source, str | os.PathLike | bytes):
            raise InputError(f"Predictor: a model is a path, a URL or bytes, not {type(source).__name__}.")
        if not isinstance(columns, Mapping | None):
            raise InputError(f"Predictor: columns is a dict from inputs to columns, not a {type(columns).__name__}.")
        self._source, self._device, self._outputs, self._precision = source, device, outputs, precision
        self._columns, self._drop_inputs = dict(columns or {}), drop_inputs
        self._batch_size = None if batch_size is None else whole("Predictor", "batch_size", batch_size, 1)
        # A worker may start in another folder.
        self._full_path = None if isinstance(source, bytes) else Path(source).absolute()
        self._identity = uuid.uuid4().hex
        self._model: Model | None = None
        self._lock = new_lock()

    @property
    def model(self) -> Model:
        """The model in this process. Asking for it loads it."""
        with self._lock:
            if self._model is None:
                gpu_ids = cards.assigned_ids()
                self._model = self._load(None) if gpu_ids is None else self._kept_model(gpu_ids)
            return self._model

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """`batch` is a dict of columns, or a DataFrame. An output replaces a column of the same name."""
        if not hasattr(batch, "items"):
            raise InputError(
                f'a Predictor takes a dict of columns, not a {type(batch).__name__}. Use batch_format="numpy".'
            )
        table = dict(batch.items())
        with self._lock:
            fed = self._fed_columns(table)
            arrays = {name: _column(column, table[column]) for name, column in fed.items()}
            if len(counts := {len(array) for array in arrays.values()}) > 1:
                raise InputError(f"the columns {', '.join(map(quoted, fed.values()))} differ in length.")
            if counts == {0}:
                results = {info.name: np.empty(0, info.dtype) for info in self.model.outputs}
            else:
                results = run_rows(self.model, arrays, self._batch_size)
        dropped = fed.values() if self._drop_inputs else ()
        return {name: _passed_on(column) for name, column in table.items() if name not in dropped} | results

    def close(self) -> None:
        """Give back the model's memory. A later call loads it again."""
        with self._lock, _keeping:
            model, self._model = self._model, None
            shared = [key for key, kept in _kept.items() if kept is model]
            for key in shared:
                # Other copies may be using it. It is collected after the last.
                del _kept[key]
            if model is not None and cards.assigned_ids() is None:
                model.close()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_model", "_lock")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _model=None, _lock=new_lock())

    def _load(self, gpu_ids: Sequence[str] | None) -> Model:
        # Unlike Path's, this test takes a URL that is too long for a file's name.
        is_here = self._full_path is not None and os.path.exists(self._full_path)  # noqa: PTH110
        source = self._full_path if self._full_path and is_here and self._source else self._source
        model = load(source, cards.worker_device(self._device, gpu_ids), self._outputs, self._precision)
        require_tensors((*model.inputs, *model.outputs), "a Predictor")
        return model

    def _kept_model(self, gpu_ids: tuple[str, ...]) -> Model:
        key = self._identity, gpu_ids
        with _keeping:
            _kept[key] = model = _kept.pop(key, None) or self._load(gpu_ids)
            if len(_kept) > _MOST_KEPT:
                del _kept[next(iter(_kept))]
            return model

    def _fed_columns(self, table: Mapping[str, Any]) -> dict[str, str]:
        """The column for each input."""
        model = self.model
        names = [info.name for info in (*model.inputs, *model.optional_inputs)]
        for name in self._columns:
            if name not in names:
                raise InputError(unknown_name("input", name, names))
        fed = {info.name: info.name for info in model.inputs} | self._columns
        for name, column in fed.items():
            if column not in table:
                raise InputError(
                    f"there is no column {quoted(column)} for input {quoted(name)}. The batch has "
                    f'{", ".join(map(quoted, table)) or "none"}. Name one with columns={{{quoted(name)}: "..."}}.'
                )
        if not fed:
            raise InputError("the model has no input for a column to feed.")
        return fed


def _passed_on(column: Any) -> Any:
    if not hasattr(column, "iloc"):
        return column
    # To hold NaN, pandas would make floats of integers, which rounds large ids.
    return column.to_numpy(object, na_value=None) if pandas_has_nulls(column) else column.to_numpy()


def _column(name: str, values: Any) -> Array:
    """An array of numbers, or of objects if the rows differ in shape."""
    subject = f"column {quoted(name)}"
    try:
        if not isinstance(values, list | tuple):
            array = host_array(values, subject=subject)
            if array.dtype != object and array.ndim:
                return array
            values = array
        rows = [host_array(row, subject=subject) for row in values]
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{subject} does not hold rows of numbers: {error}") from error
    if any(row.dtype == object for row in rows):
        raise InputError(f"{subject} has a row that is missing, or is not an array of numbers.")
    return np.stack(rows) if len({row.shape for row in rows}) == 1 else np.fromiter(rows, object)
