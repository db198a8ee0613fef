"""Changes to a TensorFlow.js model that leave it JSON."""

import base64
import json
import math

import numpy as np

from anygpu.frontends.tfjs import OPERATORS, layers
from fuzzing.values import change_elements, change_list, integer, number

_TYPES = ("DT_FLOAT", "DT_INT32", "DT_BOOL", "DT_INT64", "DT_STRING", "DT_COMPLEX64")
_STORED = {"float32": "<f4", "int32": "<i4", "bool": "u1", "complex64": "<c8"}
_WORDS = ("", "SAME", "VALID", "EXPLICIT", "NCHW", "NHWC", "Relu", "Prelu", "BiasAdd", "REFLECT", "ij,jk->ik")
_LAYER_WORDS = ("same", "valid", "causal", "channels_first", "softmax", "sum", "nearest", "one_hot", "int32") * 9
_OTHERS = (None, True, 0, -1, 1.5, "", "..", "../model.json", "model.json", "\ud800", "\0", [], [[]], [1], {}, {"": {}})


def mutate(random, files, feeds):
    document = json.loads(files["model.json"])
    entries = document["weightsManifest"][0]["weights"]
    functions = document["modelTopology"]["library"]["function"]
    nodes = random.choice([document["modelTopology"]["node"], *(function["nodeDef"] for function in functions)])
    operators = [node for node in nodes if node["op"] not in ("Const", "Placeholder")]
    kind = random.random()
    if kind < 0.3 and entries:
        _weight(random, entries, files)
    elif kind < 0.55 and nodes:
        _leaf(random, random.choice([*nodes, *operators * 3])["attr"])
    elif kind < 0.7 and operators:
        inputs = random.choice(operators)["input"]
        place = random.randint(0, len(inputs))
        edge = random.choice(("{}", "{}", "{}", "{}:1", "^{}")).format(random.choice(nodes)["name"])
        inputs[place : place + 1] = [edge] * random.choice((1, 1, 1, 0, 2))
    elif kind < 0.8 and operators:
        node = random.choice(operators)
        node["op"] = random.choice(sorted(OPERATORS))
        node["attr"] = random.choice((node["attr"], {}))
    else:
        _anywhere(random, document)
        files["model.json"] = json.dumps(document).encode()
        # No further change can count on the document's layout.
        return False
    files["model.json"] = json.dumps(document).encode()
    return True


def mutate_layers(random, files, feeds):
    document = json.loads(files["model.json"])
    # Most of a config is about training.
    training = {
        id(holder) for outer, key in _places(document) if "izer" in str(key) for holder, _ in _places(outer[key])
    }
    places = [(holder, key) for holder, key in _places(document) if id(holder) not in training]
    kind, values = random.random(), [holder[key] for holder, key in places]
    if kind < 0.2:
        holder, key = random.choice([place for place in places if place[1] == "class_name"])
        holder[key] = random.choice(sorted({*layers.LAYERS, *layers.CELLS, *layers.STRUCTURAL, *layers.OPERATIONS}))
    elif kind < 0.8:
        holder, key = random.choice([place for place, x in zip(places, values) if not isinstance(x, dict | None)])
        if isinstance(old := holder[key], list):
            change_list(random, old)
        elif isinstance(old, str):
            holder[key] = random.choice([*_LAYER_WORDS, *(x for x in values if isinstance(x, str))])
        else:
            holder[key] = not old if isinstance(old, bool) else number(random, old)
    else:
        _anywhere(random, document)
    files["model.json"] = json.dumps(document).encode()
    return kind < 0.8 and any(key == "class_name" for _, key in _places(document))


def _anywhere(random, document):
    holder, key = random.choice(list(_places(document)))
    if isinstance(holder[key], list) and random.random() < 0.5:
        change_list(random, holder[key])
    elif random.random() < 0.3:
        del holder[key]
    else:
        holder[key] = random.choice(_OTHERS)


def _places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)) if isinstance(holder, list) else ():
        yield holder, key
        yield from _places(holder[key])


def _leaf(random, attributes):
    places = [(holder, key) for holder, key in _places(attributes) if not isinstance(holder[key], dict)]
    if not places:
        return
    holder, key = random.choice(places)
    old = holder[key]
    if isinstance(old, list):
        change_list(random, old)
    elif isinstance(old, bool):
        holder[key] = not old
    elif not isinstance(old, str):
        holder[key] = number(random, old)
    elif old.removeprefix("-").isdecimal():
        holder[key] = str(integer(random, int(old)))
    else:
        holder[key] = (
            random.choice(_TYPES) if old in _TYPES else base64.b64encode(random.choice(_WORDS).encode()).decode()
        )


def _weight(random, entries, files):
    """Changes a weight's values, shape or type, and stores as many bytes as it then needs."""
    data, arrays = files["shard0.bin"] + files["shard1.bin"], []
    for entry in entries:
        arrays.append(np.frombuffer(data, _STORED[entry["dtype"]], math.prod(entry["shape"])).copy())
        data = data[arrays[-1].nbytes :]
    place = random.randrange(len(entries))
    entry, kind = entries[place], random.random()
    if kind < 0.6:
        change_elements(random, arrays[place])
    elif kind < 0.85:
        entry["shape"].insert(random.randint(0, len(entry["shape"])), random.randrange(4))
        if random.random() < 0.7:
            del entry["shape"][random.randrange(len(entry["shape"]))]
        arrays[place] = np.resize(arrays[place], entry["shape"])
    else:
        entry["dtype"] = random.choice(sorted(_STORED))
        with np.errstate(all="ignore"):
            arrays[place] = arrays[place].real.astype(_STORED[entry["dtype"]])
    files["shard0.bin"], files["shard1.bin"] = b"".join(array.tobytes() for array in arrays), b""
