"""Reads the .pt2 files that `torch.export.save` writes.

`torch.export.load` runs code from a file: it unpickles, evaluates sizes and guards as Python, and imports the modules
that a file names. So it is not used. The graph's JSON is replayed on ATen's operators alone, and exported again.
"""

import io
import json
import math
import pickle
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from anygpu import limits
from anygpu.errors import ModelError, UnsupportedError, quoted
from anygpu.frontends import disk
from anygpu.frontends.source import Source
from anygpu.frontends.torch import names
from anygpu.frontends.torch.conditions import Conditions
from anygpu.frontends.torch.exporting import export_flat
from anygpu.frontends.torch.formulas import Formula
from anygpu.frontends.torch.reader import Description, read_program
from anygpu.frontends.torch.replay import DTYPES, Json, StoredModule, only, require_known

_SCHEMA = 8
# PyTorch compresses nothing, and weights hardly shrink.
_MOST_INFLATION, _SMALL_ARCHIVE = 100, 1 << 26
_DAMAGE = (
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    RecursionError,
    RuntimeError,
    TypeError,
    ValueError,
    zlib.error,
)


def read_pt2(model: Path | bytes, outputs: Sequence[str] | None) -> Source:
    subject = quoted(model) if isinstance(model, Path) else "the model"
    try:
        with disk.open_regular(model) if isinstance(model, Path) else io.BytesIO(model) as file:
            stored, weights = _contents(zipfile.ZipFile(file), subject)
        module = StoredModule(stored["graph_module"], weights)
        described, examples, axes = _interface(stored)
        program = export_flat(module, examples, axes)
        if len(described.outputs or ()) != program.call_spec.out_spec.num_leaves:
            raise ValueError("its graph and its signature differ in their outputs")
    except OSError as error:
        raise ModelError(f"{subject} cannot be read: {error.strerror}.") from error
    except (zipfile.BadZipFile, *_DAMAGE) as error:
        raise ModelError(f"{subject} is a damaged .pt2 file: {type(error).__name__}: {error}") from error
    return read_program(program, outputs, described)


def _contents(archive: zipfile.ZipFile, subject: str) -> tuple[Json, dict[str, Any]]:
    entries = archive.infolist()
    if sum(x.file_size for x in entries) > _SMALL_ARCHIVE + _MOST_INFLATION * sum(x.compress_size for x in entries):
        raise ModelError(f"{subject} unpacks to over {_MOST_INFLATION} times its size.")
    files = archive.namelist()
    # Up to PyTorch 2.7, everything lay at the top.
    if is_old := "serialized_exported_program.json" in files:
        stored = json.loads(archive.read("serialized_exported_program.json"))
    else:
        found = [match for file in files if (match := re.fullmatch(r"((?:[^/]*/)*?)models/([^/.][^/]*)\.json", file))]
        if not found:
            raise ModelError(f"{subject} {_other_kind(files)}")
        if len(found := [match for match in found if match[2] == "model"] or found) > 1:
            raise UnsupportedError(f"{subject} holds {len(found)} programs. Save each with torch.export.save.")
        stored = json.loads(archive.read(found[0][0]))
    if (version := stored["schema_version"]["major"]) != _SCHEMA:
        raise UnsupportedError(f"{subject} has version {version} of PyTorch's schema, and anygpu reads {_SCHEMA}.")
    require_known(stored["graph_module"]["graph"])
    weights: dict[str, Any] = {}
    for kind, old_name in (("weights", "state_dict"), ("constants", "constants")):
        if is_old:
            weights |= _unpickled(archive.read(f"serialized_{old_name}.pt"), subject)
            continue
        folder, name = f"{found[0][1]}data/{kind}/", found[0][2]
        if f"{folder}{name}.pt" in files:
            weights |= _unpickled(archive.read(f"{folder}{name}.pt"), subject)
        else:
            weights |= _raw(archive, folder, json.loads(archive.read(f"{folder}{name}_{kind}_config.json"))["config"])
    if any(file.endswith("/byteorder") and archive.read(file) != b"little" for file in files):
        raise UnsupportedError(f"{subject} was written on a big-endian machine.")
    return stored, weights


def _other_kind(files: Sequence[str]) -> str:
    if any("aotinductor/" in file for file in files):
        return "holds machine code from AOTInductor, and no program. Save the program with torch.export.save."
    if any(file.endswith("data.pkl") for file in files):
        return (
            "is a pickle from torch.save or TorchScript, which anygpu does not read. Load it with PyTorch, and pass "
            "the module to anygpu.from_torch(module, args)."
        )
    return "is a ZIP archive with no model that anygpu reads. If one lies inside, unpack it first."


def _raw(archive: zipfile.ZipFile, folder: str, config: Mapping[str, Json]) -> dict[str, Any]:
    storages: dict[str, bytearray] = {}
    tensors = {}
    for name, entry in config.items():
        if entry["use_pickle"]:
            raise UnsupportedError(f"weight {quoted(name)} is a pickled object, which anygpu does not read.")
        meta, path = entry["tensor_meta"], entry["path_name"]
        shape, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
        if path not in storages:
            storages[path] = bytearray(archive.read(folder + path))
        limits.require_foldable(shape, len(storages[path]), f"weight {quoted(name)}")
        if not math.prod(shape):
            tensors[name] = torch.empty(shape, dtype=DTYPES[meta["dtype"]])
        elif not storages[path]:
            raise ModelError(f"weight {quoted(name)} has no values. It may have been saved from the meta device.")
        else:
            flat = torch.frombuffer(storages[path], dtype=DTYPES[meta["dtype"]])
            tensors[name] = flat.as_strided(shape, strides, meta["storage_offset"]["as_int"])
    return tensors


def _unpickled(data: bytes, subject: str) -> dict[str, Any]:
    """Before PyTorch 2.9, weights were pickled. Its restricted reader builds tensors and runs nothing."""
    try:
        return dict(torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)) if data else {}
    except pickle.UnpicklingError as error:
        raise UnsupportedError(
            f"{subject} holds pickled objects other than tensors, which anygpu does not read."
        ) from error


def _interface(stored: Json) -> tuple[Description, list[Any], list[list[int]]]:
    """Also gives an example of each input, and its open axes."""

    def bound(value: Any) -> int | None:
        return None if value is None else int(value)

    module, graph = stored["graph_module"], stored["graph_module"]["graph"]
    signature = module["module_call_graph"][0]["signature"]
    taken, given = (
        names.Tree.of_json(json.loads(signature[key])[1], module.get("treespec_namedtuple_fields", {}))
        for key in ("in_spec", "out_spec")
    )
    inputs = names.input_names(taken, signature.get("forward_arg_names"))
    ranges = {name: (bound(x["min_val"]), bound(x["max_val"])) for name, x in stored["range_constraints"].items()}

    def spelled(size: Json) -> int | str:
        return size["as_int"] if "as_int" in size else size["as_expr"]["expr_str"]  # type: ignore[no-any-return]

    def example(size: Json) -> int:
        if hint := size if "as_int" in size else size["as_expr"].get("hint"):
            return int(hint["as_int"])
        formula = Formula(size["as_expr"]["expr_str"])
        return int(formula.value({name: max(ranges[name][0] or 0, 2) for name in formula.symbols}))

    examples, sizes = [], {}
    specs = zip(module["signature"]["input_specs"], graph["inputs"], strict=True)
    arguments = [only(argument) for spec, argument in specs if only(spec)[0] in ("user_input", "constant_input")]
    for name, (kind, argument) in zip(inputs, arguments, strict=True):
        if kind == "as_tensor":
            meta = graph["tensor_values"][argument["name"]]
            limits.require_axes(shape := list(map(example, declared := meta["sizes"])), f"input {quoted(name)}")
            # No memory is taken for what is never written.
            examples.append(torch.empty(shape, dtype=DTYPES[meta["dtype"]]))
        elif kind == "as_sym_int":
            declared = [graph["sym_int_values"][argument["as_name"]]]
            examples.append(example(declared[0]))
        else:
            declared = []
            examples.append(None)
        sizes[name] = list(map(spelled, declared))
    conditions = Conditions.of(sizes, ranges, stored.get("guards_code", ()))
    axes = [[axis for axis, size in enumerate(shape) if isinstance(size, str)] for shape in sizes.values()]
    return Description(inputs, names.output_names(given), [conditions]), examples, axes
