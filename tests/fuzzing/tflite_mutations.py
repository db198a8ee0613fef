"""Changes to a TFLite model, made in place in its flatbuffer."""

from collections import defaultdict

import numpy as np
import tflite

from fuzzing.values import change_elements, integer

_DTYPES = {tflite.TensorType.FLOAT32: "<f4", tflite.TensorType.INT32: "<i4", tflite.TensorType.INT64: "<i8"}
_SHARES = {"size": 4, "type": 2, "edge": 3, "operator": 2, "option": 5, "value": 5, "scale": 1, "length": 3, "word": 1}
_LAST_OPERATOR = 161


def mutate(random, files, feeds):
    data = np.frombuffer(bytearray(files["model.tflite"]), np.uint8)
    model = tflite.Model.GetRootAs(data.data)
    sites = _sites(model, data)
    (kind,) = random.choices(list(sites), [_SHARES[kind] for kind in sites])
    site = random.choice(sites[kind])
    match kind:
        case "type":
            site[0] = random.choice((0, 0, 1, 2, 2, 3, 4, 6, 7, 9, random.randrange(20)))
        case "edge":
            site[random.randrange(site.size)] = random.randint(-1, model.Subgraphs(0).TensorsLength())
        case "operator":
            number, (narrow, wide, options) = random.randint(0, _LAST_OPERATOR), site
            narrow[0], wide[0], options[:] = min(number, 127), number, options * random.randrange(2)
        case "length":
            site[0] = max(0, int(site[0]) + random.choice((-2, -1, -1, 1, 40)))
        case "option" if site.itemsize == 1:
            site[0] = random.choice((0, 1, 2, 3, 5, 255))
        case "word":
            site[0] = integer(random, int(site[0]), 32)
        case _:
            change_elements(random, site)
    files["model.tflite"] = data.tobytes()
    # After these, no further change can count on the file's layout.
    return kind not in ("length", "word")


def _sites(model, data):
    """Views of the file's bytes, by what they mean."""
    sites = defaultdict(list)

    def field(table, slot, dtype):
        start = table.Pos + (offset := table.Offset(4 + 2 * slot))
        return data[start : start + np.dtype(dtype).itemsize * bool(offset)].view(dtype)

    def add(kind, view):
        if isinstance(view, np.ndarray) and view.size:
            sites[kind].append(view)

    def add_vector(kind, view):
        add(kind, view)
        if isinstance(view, np.ndarray):
            start = view.ctypes.data - data.ctypes.data
            add("length", data[max(start - 4, 0) : max(start, 0)].view("<u4"))

    def add_table(table):
        """Without the schema, a field is a word if it is aligned and no other begins inside it."""
        slots = range(32)
        offsets = {table.Offset(4 + 2 * slot) for slot in slots}
        for slot in slots:
            offset = table.Offset(4 + 2 * slot)
            is_word = (table.Pos + offset) % 4 == 0 and not offsets & {offset + 1, offset + 2, offset + 3}
            add("option", field(table, slot, "<i4" if is_word else "u1"))

    sites["word"] = data[8 : data.size & ~3].view("<i4").reshape(-1, 1)
    for graph in map(model.Subgraphs, range(model.SubgraphsLength())):
        for ends in (graph.InputsAsNumpy(), graph.OutputsAsNumpy()):
            add_vector("edge", ends)
        for tensor in map(graph.Tensors, range(graph.TensorsLength())):
            add_vector("size", tensor.ShapeAsNumpy())
            add("type", field(tensor._tab, 1, "u1"))
            if isinstance(values := model.Buffers(tensor.Buffer()).DataAsNumpy(), np.ndarray):
                dtype = np.dtype(_DTYPES.get(tensor.Type(), "u1"))
                add("value", values[: values.size - values.size % dtype.itemsize].view(dtype))
            if (parameters := tensor.Quantization()) is not None:
                add_vector("scale", parameters.ScaleAsNumpy())
                add_vector("scale", parameters.ZeroPointAsNumpy())
                add("scale", field(parameters._tab, 6, "<i4"))
        for call in map(graph.Operators, range(graph.OperatorsLength())):
            for ends in (call.InputsAsNumpy(), call.OutputsAsNumpy()):
                add_vector("edge", ends)
            code = model.OperatorCodes(call.OpcodeIndex())._tab
            sites["operator"].append((field(code, 0, "i1"), field(code, 3, "<i4"), field(call._tab, 3, "u1")))
            add_vector("value", call.CustomOptionsAsNumpy())
            for table in filter(None, (call.BuiltinOptions(), call.BuiltinOptions2())):
                add_table(table)
    return sites
