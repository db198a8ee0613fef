"""How weights are stored, and what is said about files that are not sound ONNX models."""

import io
import pickle
import zipfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_models import Stored, assert_same, build, floats, graph, model_proto, node, run, single_operator

import anygpu
from anygpu.frontends import read

WEIGHT = floats(2, 3)


def holding(tensor):
    """A model whose output is its one weight, "w"."""
    model = model_proto([node("Identity", "w", "y")], {}, ["y"])
    (model.graph.initializer if isinstance(tensor, TensorProto) else model.graph.sparse_initializer).append(tensor)
    return model.SerializeToString()


def external(folder, location, **entries):
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=WEIGHT.shape, data_location=TensorProto.EXTERNAL)
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(holding(tensor))
    return folder / "model.onnx"


def sparse(indices):
    values = numpy_helper.from_array(np.float32([5, 7]), "w")
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), [2, 2])


@pytest.mark.parametrize("dtype", ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"])
def test_weights_in_typed_fields_and_as_bytes(dtype):
    array = np.array([[0, 1, 2], [-3, 100, 2**62 + 1 if dtype[1:] == "8" else 7]]).astype(dtype)
    typed = helper.make_tensor("w", helper.np_dtype_to_tensor_dtype(array.dtype), array.shape, array)
    for tensor in (typed, numpy_helper.from_array(array, "w")):
        assert_same(run(holding(tensor), {}, "numpy"), [array])


@pytest.mark.parametrize("indices", [[1, 2], [[0, 1], [1, 0]]])
def test_sparse_weights(indices):
    as_node = build([node("Constant", "", "y", sparse_value=sparse(indices))], {}, ["y"])
    for model in (holding(sparse(indices)), as_node):
        assert_same(run(model, {}, "numpy"), [[[0.0, 5.0], [7.0, 0.0]]])


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (TensorProto(name="w", data_type=1, dims=[3], raw_data=bytes(8)), "holds 8 bytes, but its shape needs 12"),
        (TensorProto(name="w", data_type=1, dims=[3], float_data=[1]), "holds 1 values, but its shape needs 3"),
        (TensorProto(name="w", data_type=1, dims=[-1]), "has a negative size"),
        (sparse([1, 4]), "has indices that do not fit"),
    ],
)
def test_damaged_weights(tensor, message):
    with pytest.raises(anygpu.ModelError, match=f'"w" {message}'):
        read(holding(tensor))


def test_external_data_at_an_offset(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "w.bin").write_bytes(b"abc" + WEIGHT.tobytes() + b"rest")
    assert_same(run(external(tmp_path, "data/w.bin", offset=3, length=24), {}, "numpy"), [WEIGHT])


def test_external_data_behind_links_as_in_the_hugging_face_cache(tmp_path):
    model = external(tmp_path / "blobs", "w.bin")
    (tmp_path / "blobs" / "0123").write_bytes(WEIGHT.tobytes())
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    (snapshot / "model.onnx").symlink_to(model)
    (snapshot / "w.bin").symlink_to("../blobs/0123")
    assert_same(run(snapshot / "model.onnx", {}, "numpy"), [WEIGHT])


@pytest.mark.parametrize("location", ["../w.bin", "inner/../../w.bin", "{outside}/w.bin", ""])
def test_external_data_must_be_inside_the_folder(tmp_path, location):
    (tmp_path / "w.bin").write_bytes(WEIGHT.tobytes())
    with pytest.raises(anygpu.ModelError, match="not inside the model's folder"):
        read(external(tmp_path / "model", location.format(outside=tmp_path)))


def test_external_data_that_cannot_be_had(tmp_path):
    model = external(tmp_path, "w.bin")
    with pytest.raises(anygpu.ModelError, match=r'"w\.bin", which is missing'):
        read(model)
    (tmp_path / "w.bin").write_bytes(bytes(20))
    with pytest.raises(anygpu.ModelError, match=r'"w\.bin", which is truncated: it has 20 bytes'):
        read(model)
    with pytest.raises(anygpu.ModelError, match="given as bytes"):
        read(model.read_bytes())
    with pytest.raises(anygpu.ModelError, match='invalid offset "-4"'):
        read(external(tmp_path, "w.bin", offset=-4))


def archive():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as file:
        file.writestr(zipfile.ZipInfo("model/data.pkl"), b"weights")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("kind", "data"),
    {
        "empty": b"",
        "PNG": b"\x89PNG\r\n\x1a\n" + bytes(30),
        "zip archive": archive(),
        "pickle": pickle.dumps({"weight": [1.0]}, 2),
        "git-LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n",
        "HTML": b"\n<!DOCTYPE html><html><title>Sign in</title></html>",
        "JSON": b'[{"hidden_size": 384}]',
        "safetensors": b'\x10\0\0\0\0\0\0\0{"a": {}}',
        "text": b"Entry not found",
        "no format": bytes(range(255, 0, -1)),
    }.items(),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_foreign_files_are_named(tmp_path, kind, data):
    path = tmp_path / "model.onnx"
    path.write_bytes(data)
    with pytest.raises(anygpu.ModelError, match=rf'model\.onnx" .*{kind}.*expected an ONNX, TensorFlow.js or TFLite'):
        read(path)


def test_missing_file_and_folder(tmp_path):
    with pytest.raises(anygpu.ModelError, match=r'absent\.onnx" does not exist'):
        read(tmp_path / "absent.onnx")
    (tmp_path / "inside.onnx").touch()
    with pytest.raises(anygpu.ModelError, match=r'is a folder.*"inside\.onnx"'):
        read(tmp_path)


def small_network():
    nodes = [
        node("Conv", "x w b", "c", pads=[1, 1], auto_pad="NOTSET", name="conv"),
        node("MaxPool", "c", "p", kernel_shape=[2]),
        node("Reshape", "p shape", "r"),
        node("Softmax", "r", "y", axis=-1),
    ]
    weights = {"w": floats(1, 1, 2), "b": floats(1), "shape": [1, -1]}
    return build(nodes, {"x": (np.float32, [1, 1, "width"])}, ["y"], weights)


def test_a_file_cut_anywhere_is_truncated():
    data = small_network()
    for length in range(1, len(data)):
        with pytest.raises(anygpu.ModelError, match="truncated"):
            read(data[:length])


def test_a_damaged_byte_raises_only_anygpu_errors():
    data, refused = small_network(), 0
    for position in range(len(data)):
        for flipped in (0x01, 0x04, 0x80):
            damaged = data[:position] + bytes([data[position] ^ flipped]) + data[position + 1 :]
            try:
                run(damaged, {"x": floats(1, 1, 4)}, "numpy")
            except anygpu.Error:
                refused += 1
    assert refused > len(data)


def test_large_weights_are_views_of_the_files_bytes():
    weights = floats(130, 130)
    model = onnx.load_from_string(single_operator("MatMul", floats(2, 130), Stored(weights))[0])
    model.graph.initializer[0].data_location = onnx.TensorProto.DEFAULT
    data = model.SerializeToString()
    (stored,) = read(data).program.weights.values()
    np.testing.assert_array_equal(stored.primitive.value, weights)
    assert np.shares_memory(stored.primitive.value, np.frombuffer(data, np.uint8))
    for length in (len(data) // 2, len(data) - 30):
        with pytest.raises(anygpu.ModelError, match="truncated"):
            read(data[:length])


def test_each_large_weight_keeps_its_own_bytes():
    weights = {"small": floats(1), "a": floats(130, 130), "tiny": floats(130), "b": 3 * floats(130, 130)}
    inner = {
        f"{side}_branch": graph([node("Neg", "a", side)], {}, [side], {"a": 2 * weights["a"]})
        for side in ("then", "else")
    }
    nodes = [node("Sum", list(weights), "y"), node("If", "flag", "z", **inner)]
    feeds = {"flag": np.array(True)}
    results = run(build(nodes, feeds, ["y", "z"], weights), feeds, "numpy")
    assert_same(results, [sum(weights.values()), -2 * weights["a"]])
