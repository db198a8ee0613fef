"""Changes to an ONNX model that leave it a protobuf."""

import functools

import numpy as np
from onnx import AttributeProto, ModelProto, NodeProto, TensorProto, defs, helper, numpy_helper

from fuzzing.values import change_elements, change_list, changed_bytes, integer, number

_LOCATIONS = ("", ".", "..", "../model.onnx", "model.onnx", "missing", "-1", "1", "99999999999", "9" * 5000)


def mutate(random, files, feeds):
    model = ModelProto.FromString(files["model.onnx"])
    if random.random() < 0.5:
        _store_inputs(random, model.graph, feeds)
    random.choice(
        (_any_field, _any_field, _attribute, _attribute, _values, _values, _size, _type, _float_type, _edge, _operator)
    )(random, model)
    files["model.onnx"] = model.SerializeToString()
    return True


def _store_inputs(random, graph, feeds):
    """Node tests feed even shapes and axes. As weights, those can be changed, and are folded."""
    for declared in list(graph.input):
        value = feeds.get(declared.name)
        if (
            isinstance(value, np.ndarray)
            and value.dtype.isnative
            and random.random() < (0.9 if value.size <= 8 else 0.3)
        ):
            graph.initializer.append(numpy_helper.from_array(value, declared.name))
            graph.input.remove(declared)


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type is not None:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _messages(inner)


def _on_one(*kinds):
    """The change gets a message of one of these kinds. Where the model has none, any field changes."""

    def decorate(change):
        def on_model(random, model):
            found = [message for message in _messages(model) if message.DESCRIPTOR.name in kinds]
            change(random, random.choice(found), model) if found else _any_field(random, model)

        return on_model

    return decorate


def _any_field(random, model):
    _change_field(random, *random.choice([(m, f) for m in _messages(model) for f, _ in m.ListFields()]), model)


def _change_field(random, message, field, model):
    old = getattr(message, field.name)
    if hasattr(old, "append"):
        if field.message_type is None and old and random.random() < 0.7:
            place = random.randrange(len(old))
            old[place] = _scalar(random, field, old[place], model)
        else:
            change_list(random, old)
    elif field.message_type is not None or random.random() < 0.1:
        message.ClearField(field.name)
    else:
        setattr(message, field.name, _scalar(random, field, old, model))


def _scalar(random, field, old, model):
    if field.enum_type is not None:
        return random.choice(field.enum_type.values).number
    if field.type == field.TYPE_STRING:
        return random.choice(_names(model) if random.random() < 0.7 else _LOCATIONS)
    if field.type == field.TYPE_BYTES:
        return changed_bytes(random, old)
    if field.type == field.TYPE_UINT64:
        return integer(random, old) % 2**64
    return number(random, old, 32 if field.type == field.TYPE_INT32 else 64)


def _names(model):
    nodes = [message for message in _messages(model) if isinstance(message, NodeProto)]
    return ["", *(name for node in nodes for name in (*node.input, *node.output))]


@_on_one("NodeProto")
def _attribute(random, node, model):
    """Changes one, or adds one that the operator may have."""
    known = defs.get_schema(node.op_type).attributes if defs.has(node.op_type) else {}
    absent = sorted(known.keys() - {attribute.name for attribute in node.attribute})
    if absent and (not node.attribute or random.random() < 0.4):
        name, count = random.choice(absent), random.choice((1, 2, 2, 3, 4))
        made = {"INT": integer(random, 1), "FLOAT": number(random, 1.0), "STRING": "other"}
        made |= {"INTS": [integer(random, 1), *[1] * (count - 1)], "FLOATS": [number(random, 1.0)] * count}
        node.attribute.append(helper.make_attribute(name, made.get(known[name].type.name, 1)))
    elif node.attribute:
        attribute = random.choice(node.attribute)
        fields = [field for field, _ in attribute.ListFields() if field.name not in ("name", "type")]
        _change_field(random, attribute, random.choice(fields or AttributeProto.DESCRIPTOR.fields), model)
    else:
        _values(random, model)


@_on_one("TensorProto")
def _values(random, tensor, model):
    if tensor.external_data:
        random.choice(tensor.external_data).value = random.choice(_LOCATIONS)
    elif (array := _array(tensor)) is not None:
        flat = array.reshape(-1).copy()
        change_elements(random, flat)
        tensor.CopyFrom(numpy_helper.from_array(flat.reshape(array.shape), tensor.name))


def _array(tensor):
    """None for a tensor that an earlier change has broken."""
    if tensor.data_type == TensorProto.STRING:
        return None
    try:
        return (
            None if tensor.data_location or np.prod(tensor.dims, dtype=float) > 1e5 else numpy_helper.to_array(tensor)
        )
    except (ValueError, TypeError, KeyError, OverflowError):
        return None


@_on_one("TensorShapeProto", "TensorProto")
def _size(random, shaped, model):
    """A weight keeps as many values as its shape needs."""
    if not isinstance(shaped, TensorProto):
        if shaped.dim and random.random() < 0.6:
            dimension = random.choice(shaped.dim)
            dimension.dim_value = integer(random, dimension.dim_value)
        else:
            change_list(random, shaped.dim) if shaped.dim else shaped.dim.add(dim_value=2)
    elif (array := _array(shaped)) is not None:
        shape = list(array.shape)
        shape.insert(random.randint(0, len(shape)), random.randrange(4))
        if random.random() < 0.7:
            del shape[random.randrange(len(shape))]
        shaped.CopyFrom(numpy_helper.from_array(np.resize(array, shape), shaped.name))


@_on_one("Tensor", "TensorProto")
def _type(random, typed, model):
    if not isinstance(typed, TensorProto):
        typed.elem_type = random.choice((*range(1, 14), random.randrange(30)))
    elif (array := _array(typed)) is not None and array.dtype.kind in "iufb":
        with np.errstate(all="ignore"):
            typed.CopyFrom(numpy_helper.from_array(array.astype(random.choice("?bBhiIlLefd")), typed.name))


def _float_type(random, model):
    """Every float32 becomes another type, so that operands still agree."""
    dtype = np.dtype(random.choice("??bBhiIlLed"))
    for message in list(_messages(model)):
        if message.DESCRIPTOR.name == "Tensor" and message.elem_type == TensorProto.FLOAT:
            message.elem_type = helper.np_dtype_to_tensor_dtype(dtype)
        elif isinstance(message, TensorProto) and (array := _array(message)) is not None and array.dtype == np.float32:
            with np.errstate(all="ignore"):
                message.CopyFrom(numpy_helper.from_array(array.astype(dtype), message.name))


@_on_one("NodeProto")
def _edge(random, node, model):
    names = node.input if random.random() < 0.8 else node.output
    place = random.randint(0, len(names))
    names[place : place + 1] = [random.choice(_names(model))]


@_on_one("NodeProto")
def _operator(random, node, model):
    """Another one that takes as many inputs, or another version of the same."""
    if model.opset_import and random.random() < 0.3:
        model.opset_import[0].version = random.randint(1, 26)
        return
    schema = random.choice([s for s in _schemas() if s.min_input <= len(node.input) <= s.max_input])
    node.op_type, node.domain = schema.name, ""
    for attribute in [attribute for attribute in node.attribute if attribute.name not in schema.attributes]:
        node.attribute.remove(attribute)


@functools.cache
def _schemas():
    return sorted((schema for schema in defs.get_all_schemas() if not schema.domain), key=lambda schema: schema.name)
