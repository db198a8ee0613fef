"""Weights, names and damaged files."""

import copy
import json

import numpy as np
import pytest
import tfjs_graph_cases
from tfjs_graph_cases import floats, framed
from tfjs_graphs import FLOAT, Graph, Stored, assert_same, check, shape

import anygpu
from anygpu.frontends import read
from anygpu.graph import ancestors, ir


def network():
    g = Graph()
    hidden = g.MatMul(g.input(floats(2, 3), "x", sizes=(-1, 3)), Stored(floats(3, 5)), name="hidden")
    g.Split(1, g.Relu(hidden, name="y"), num_split=5, name="parts")
    return g.giving("y")


def signed(place):
    g = network()
    outputs = {"scores": {"name": "y:0", "dtype": "DT_FLOAT", "tensorShape": shape(-1, 5)["shape"]}}
    signature = {"signature": {"inputs": {"image": {"name": "x:0"}}, "outputs": outputs}}
    g.extras = signature if place == "top" else {"userDefinedMetadata": signature}
    return g


def load(path, **options):
    return anygpu.load(path, device="numpy", **options)


def test_every_kind_of_weight_across_unaligned_shards(tmp_path):
    g, steps = Graph(), np.array([0, 1, 77, 255, 30])
    names = [g.constant([True, False, True]), g.constant(np.zeros((0, 2))), g.constant(floats(3))]
    g.weight(b"\x02\0\0\0hi\x01\0\0\0!", dtype="string", shape=[2])
    for dtype, stored, scale, least in [
        ("float32", "uint8", 0.013, -1.7),
        ("float32", "uint16", 2, -3),
        ("int32", "uint8", 0.5, -20),
        ("int32", "uint16", 1, 0),
    ]:
        quantization = {"dtype": stored, "scale": scale, "min": least}
        names.append(g.weight(steps.astype(stored).tobytes(), dtype=dtype, shape=[5], quantization=quantization))
    half = floats(5).astype(np.float16).tobytes()
    names += [g.weight(half, dtype="float32", shape=[5], quantization={"dtype": "float16"}), g.Imag([1 + 2j, -3j])]
    g.giving(g.Neg(floats(1)), *map(g.Identity, names))
    assert_same(load(g.save(tmp_path, shard_bytes=7), outputs=g.outputs).run(g.feeds), g.expected())


@pytest.mark.parametrize("place", ["top", "metadata"])
def test_signature_keys_and_port_spellings(tmp_path, place):
    g = signed(place)
    path, x = g.save(tmp_path), g.feeds["x"]
    model = load(path)
    assert [(info.name, info.shape) for info in (*model.inputs, *model.outputs)] == [("x", ("?", 3)), ("y", ("?", 5))]
    for name in ("x", "x:0", "image"):
        assert_same(model.run({name: x}), g.expected())
    for name in ("y", "y:0", "scores"):
        assert [info.name for info in read(path, [name]).outputs] == ["y"]


def test_inner_nodes_and_later_ports_are_outputs(tmp_path):
    check(network().giving("hidden", "parts:3", "x"), tmp_path)
    assert [info.name for info in read(tmp_path).outputs] == ["parts"]
    with pytest.raises(anygpu.InputError, match=r'no tensor named "hiden"\. Did you mean "hidden"'):
        read(tmp_path, ["hiden"])
    with pytest.raises(anygpu.ModelError, match='"parts" has no output 7'):
        load(tmp_path, outputs=["parts:7"])(floats(2, 3))


def test_free_sizes(tmp_path):
    g = network()
    with anygpu.load(g.save(tmp_path), device="numpy", outputs=g.outputs) as model:
        for rows in (2, 5, 1):
            feeds = {"x": floats(rows, 3).astype(np.float32)}
            assert_same(model.run(feeds), g.expected(feeds))


def test_a_default_can_be_replaced(tmp_path):
    g = Graph()
    g.Mul(g.input(3.0, "x"), g.PlaceholderWithDefault(2.0, name="scale", dtype=FLOAT, shape=shape()), name="y")
    model, x = load(g.save(tmp_path)), np.float32(3)
    assert (model.run({"x": x})["y"], model.run({"x": x, "scale": np.float32(5)})["y"]) == (6, 15)


@pytest.mark.parametrize("name", ["model.json", "other.json", "model.onnx"])
def test_byte_order_mark_and_crlf_under_any_name(tmp_path, name):
    g = signed("top")
    path = g.save(tmp_path).rename(tmp_path / name)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    for source in (path, tmp_path) if name.endswith(".json") else (path,):
        assert_same(load(source).run(g.feeds), g.expected())


def test_shards_are_fetched(tmp_path):
    fetched = []
    read(network().save(tmp_path, shard_bytes=40), None, fetched.append)
    assert fetched == ["shard0.bin", "shard1.bin"]


def test_a_deep_graph_needs_no_recursion(tmp_path):
    g = Graph()
    x = g.input([1.0])
    for _ in range(1500):
        x = g.Neg(g.Identity(x))
    assert load(g.save(tmp_path))(np.ones(1, np.float32)) == [1]


def test_batch_spreading_becomes_dilation(tmp_path):
    g = Graph()
    g.giving(*tfjs_graph_cases.dilated(g, False, 2))
    inputs = {name: ir.placeholder(name, x.shape, x.dtype, ir.Pin(None)) for name, x in g.feeds.items()}
    nodes = ancestors(read(g.save(tmp_path)).trace(inputs).values())
    assert [node.primitive.dilations for node in nodes if node.primitive.name == "conv"] == [(2, 2)]


@pytest.mark.parametrize("shard", ["shard0.bin", "shard1.bin", "shard2.bin"])
def test_short_and_missing_shards_are_named(tmp_path, shard):
    path = network().save(tmp_path, shard_bytes=24)
    (tmp_path / shard).write_bytes((tmp_path / shard).read_bytes()[:-3])
    with pytest.raises(anygpu.ModelError, match=rf'model\.json.*"{shard}" are truncated'):
        read(path)
    (tmp_path / shard).unlink()
    with pytest.raises(anygpu.ModelError, match=f'"{shard}", which is missing'):
        read(path)


def test_a_shard_outside_the_folder_is_refused(tmp_path):
    g, path = network(), tmp_path / "inner" / "model.json"
    g.save(tmp_path)
    path.parent.mkdir()
    for shard in ("../shard0.bin", str(tmp_path / "shard0.bin")):
        path.write_text(json.dumps(g.document([shard])))
        with pytest.raises(anygpu.ModelError, match="not inside the model's folder"):
            read(path)
    with pytest.raises(anygpu.ModelError, match="given as bytes"):
        read(json.dumps(g.document()).encode())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        ('{"modelTopology": {"node": [', "not valid JSON"),
        ('{"hidden_size": 384}', 'no "modelTopology"'),
        ('{"modelTopology": {}}', "no nodes"),
        ('{"modelTopology": {"node": [{"name": "a"}]}}', '"op" is missing'),
        ('{"modelTopology": {"node": [{"name": "a", "op": "Abs", "input": ["b"]}]}}', 'reads "b"'),
        ('{"modelTopology": {"node": [{"name": "a", "op": "Abs"}]}}', "has 0 inputs"),
        ('{"modelTopology": {"node": [{"name": "a", "op": "Abs", "input": [1]}]}}', r'input\[0\]" should be a string'),
        ('{"format": "layers-model", "modelTopology": {}}', '"class_name" is missing'),
        ('{"modelTopology": {"model_config": {}}}', '"class_name" is missing'),
    ],
)
def test_bad_documents(tmp_path, text, message):
    (tmp_path / "model.json").write_text(text)
    with pytest.raises(anygpu.Error, match=rf'model\.json".*{message}'):
        read(tmp_path)


def test_a_cycle_is_an_error(tmp_path):
    g = Graph()
    g.Neg(g.Identity(g.Identity("a"), name="a"))
    with pytest.raises(anygpu.ModelError, match="depends on itself"):
        read(g.save(tmp_path))


def test_all_that_is_unsupported_is_listed_at_once(tmp_path):
    g = Graph()
    x = g.input(floats(2, 2), "x")
    g.Frobnicate(g.StringSplit(g.Placeholder(dtype={"type": "DT_STRING"}), x), name="custom")
    g.Relu(x, threshold=0.5)
    g.MirrorPad(x, [[1, 1], [1, 1]], mode="WRAP")
    g.FusedBatchNormV3(x, x, x, x, x, is_training=True)
    framed(g, "loop", [x], lambda x: g.Less(g.Sum(x, [0, 1]), 9.0), lambda x: [g.RandomUniform(g.Shape(x))])
    g.Abs(x, name="fine")
    with pytest.raises(anygpu.UnsupportedError) as caught:
        load(g.save(tmp_path))
    named = ['Frobnicate (node "custom")', "StringSplit, as strings", 'type "string"', '"threshold"', '"WRAP"']
    for part in (*named, "is_training", "random numbers inside a loop"):
        assert part in str(caught.value)
    assert not read(tmp_path, ["fine"]).unsupported


def test_shapes_that_do_not_fit_name_the_node(tmp_path):
    g = Graph()
    g.Reshape(g.input(floats(2, 3), sizes=(-1, 3)), [6], name="flat")
    with pytest.raises(anygpu.InputError, match=r'node "flat" \(Reshape\)'):
        load(g.save(tmp_path))(np.zeros((3, 3), np.float32))


def fields(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from fields(value[key])


@pytest.mark.parametrize("name", ["dilated", "frames_around_a_branch", "if_functions", "lists"])
def test_any_damaged_field_loads_or_raises_an_anygpu_error(tmp_path, name):
    g = next(graph for case, graph, _ in tfjs_graph_cases.CASES if case == name)
    path, random = g.save(tmp_path), np.random.default_rng(0)
    intact, refused = json.loads(path.read_text()), 0
    for _ in range(100):
        document = copy.deepcopy(intact)
        places = list(fields(document))
        owner, key = places[random.integers(len(places))]
        owner[key] = [None, -1, "x", [], {}, [1.5], "1"][random.integers(7)]
        path.write_text(json.dumps(document))
        try:
            load(path).run(g.feeds)
        except anygpu.Error:
            refused += 1
    assert refused > 50
