"""Runs a model on the rows of a table, whatever batch size the model takes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from anygpu.api.model import Model
from anygpu.errors import DeviceError, Error, InputError, quoted
from anygpu.frontends import TensorInfo
from anygpu.graph.dtypes import Array


def independent_results(model: Model, items: Iterable[Mapping[str, Any]]) -> Iterator[dict[str, Any] | Error]:
    """`map`, where no item sees the state that another left: workers and resumed batches take them in any order."""
    if not model._open()[0].keeps_state:
        yield from model.map(items, return_errors=True)
        return
    for feeds in items:
        model.reset()
        try:
            yield model.run(feeds)
        except DeviceError:
            raise
        except Error as error:
            yield error


def run_rows(model: Model, columns: Mapping[str, Array], batch_size: int | None) -> dict[str, Array]:
    """`columns` is by input, and the results are by output. All have a row for each index of the first axis."""
    infos = [info for info in (*model.inputs, *model.optional_inputs) if info.name in columns]
    count = len(columns[infos[0].name])
    # The inputs whose rows are stacked along their first axis. For the others, a row is the whole input.
    stacked = {info.name: info for info in infos if not _is_whole(info, columns[info.name][0])}
    fixed = [info.shape[0] for info in stacked.values() if info.shape and isinstance(info.shape[0], int)]
    if len(stacked) < len(infos) or (fixed[0] if fixed else batch_size) == 1:
        return _row_by_row(model, columns, count, stacked)
    size = max(1, fixed[0] if fixed else batch_size or count)
    if any(column.dtype == object for column in columns.values()):
        # Rows of different shapes cannot be stacked.
        runs = [np.array([row]) for row in range(count)]
    else:
        runs = [np.arange(start, min(start + size, count)) for start in range(0, count, size)]
    # A fixed batch is filled up with its last row.
    fed = [np.pad(rows, (0, size - len(rows)), "edge") if fixed else rows for rows in runs]
    items = ({name: _taken(column, rows) for name, column in columns.items()} for rows in fed)
    parts: dict[str, list[Array]] = {}
    for result, rows, fed_rows in zip(_results(model, items), runs, fed):
        for name, array in result.items():
            if array.shape[:1] != fed_rows.shape:
                raise InputError(
                    f"output {quoted(name)} has shape {array.shape}, which is not one row for each of the "
                    f"{len(fed_rows)} that were fed. Leave it out with outputs=, or set batch_size=1."
                )
            parts.setdefault(name, []).append(array[: len(rows)])
    return {name: _joined(blocks) for name, blocks in parts.items()}


def _is_whole(info: TensorInfo, row: Any) -> bool:
    return info.shape is not None and np.ndim(row) == len(info.shape)


def _taken(column: Array, rows: Array) -> Array:
    return np.stack(list(column[rows])) if column.dtype == object else column[rows]


def _row_by_row(
    model: Model, columns: Mapping[str, Array], count: int, stacked: Mapping[str, TensorInfo]
) -> dict[str, Array]:
    items = (
        {name: np.asarray(column[row])[None] if name in stacked else column[row] for name, column in columns.items()}
        for row in range(count)
    )
    results = list(_results(model, items))
    # By the declared shape, since a list of detections may happen to have one entry.
    batch_axes = {1, *(info.shape[0] for info in stacked.values() if info.shape)} if stacked else set()
    joined = {}
    for info in model.outputs:
        arrays = [result[info.name] for result in results]
        declared = bool(stacked) if info.shape is None else bool(info.shape) and info.shape[0] in batch_axes
        has_batch_axis = declared and all(array.shape[:1] == (1,) for array in arrays)
        joined[info.name] = _joined(arrays if has_batch_axis else [array[None] for array in arrays])
    return joined


def _results(model: Model, items: Iterable[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    for result in independent_results(model, items):
        if isinstance(result, Error):
            raise result
        yield result


def _joined(blocks: Sequence[Array]) -> Array:
    """Rows of different shapes make an array of objects, as Ray has them."""
    if len({block.shape[1:] for block in blocks}) == 1:
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
    return np.fromiter((row for block in blocks for row in block), object)
