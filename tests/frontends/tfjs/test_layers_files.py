"""Layers models as people save them, and what is said of those that cannot run."""

import io
import json
import zipfile

import numpy as np
import pytest
import tfjs_oracle
from command_line import command  # noqa: F401
from layers_models import Saved, from_keras, from_tfjs
from onnx_models import floats

import anygpu
from anygpu import limits
from anygpu.errors import LimitError


def classifier(form="h5"):
    return from_keras("2.19.0", "classifier", form)


def layers_of(document):
    return document["modelTopology"]["model_config"]["config"]["layers"]


def changed(saved, class_name, **changes):
    """The first layer of that class gets other settings, or another class."""
    document = saved.document
    layer = next(layer for layer in layers_of(document) if layer["class_name"] == class_name)
    layer["class_name"] = changes.pop("to", class_name)
    layer["config"] |= changes
    return saved.with_document(document)


def test_teachable_machines_folder_and_zip(tmp_path):
    saved = from_tfjs("teachable machine")
    saved = saved._replace(files={"metadata.json": b'{"labels": ["a", "b", "c"]}', **saved.files})
    (tmp_path / "tm-my-image-model.zip").write_bytes(saved.zipped())
    for source in (saved.write(tmp_path), tmp_path / "model.json", tmp_path / "tm-my-image-model.zip"):
        saved.check("numpy", source)
    # As macOS packs a folder.
    packed = saved._replace(files=saved.files | {"../__MACOSX/model/._model.json": b"\0"})
    saved.check("numpy", packed.zipped("my model/"))


def test_names_and_shapes_and_inner_outputs():
    saved = from_tfjs("teachable machine")
    model = anygpu.load(saved.zipped(), "numpy")
    assert [(x.name, x.shape) for x in (*model.inputs, *model.outputs)] == [
        ("input_1", ("batch", 16, 16, 3)),
        ("sequential_3", ("batch", 3)),
    ]
    inner = anygpu.load(saved.zipped(), "numpy", outputs=["out_relu", "sequential_1"])
    picture, features = inner.run(saved.feeds(model)[1]).values()
    np.testing.assert_allclose(picture.mean((1, 2)), features, rtol=1e-5, atol=1e-6)
    with pytest.raises(anygpu.InputError, match='Did you mean "out_relu"'):
        anygpu.load(saved.zipped(), "numpy", outputs=["out_relo"])


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float16"])
def test_quantised_weights(dtype):
    saved = from_tfjs("bidirectional LSTM")
    document, values = saved.document, np.frombuffer(saved.files["weights.bin"], np.float32)
    scale = 1.0 if dtype == "float16" else 1.6 / np.iinfo(dtype).max
    codes = (values if dtype == "float16" else np.round((values + 0.8) / scale)).astype(dtype).tobytes()
    for entry in document["weightsManifest"][0]["weights"]:
        entry["quantization"] = {"dtype": dtype} | ({} if dtype == "float16" else {"scale": scale, "min": -0.8})
    runs = [inputs for inputs, _ in saved.runs]
    results = tfjs_oracle.run_layers_model(document, codes, runs)
    Saved({"weights.bin": codes}, list(zip(runs, results))).with_document(document).check("numpy")


def test_the_oldest_sequential_is_a_list_with_no_input_layer():
    document = (saved := classifier()).document
    first, second, *rest = layers_of(document)
    second["config"]["batch_input_shape"] = first["config"]["batch_input_shape"]
    document["modelTopology"]["model_config"]["config"] = [second, *rest]
    runs = [(list(feeds.values()), results) for feeds, results in saved.runs]
    saved.with_document(document)._replace(runs=runs).check("numpy")


def test_a_config_of_keras_3_with_no_version():
    document = (saved := from_keras("3.11.3", "activations")).document
    saved.with_document(document | {"modelTopology": document["modelTopology"]["model_config"]}).check("numpy")


def test_a_file_that_was_mended_for_tensorflow_js():
    text = (saved := from_keras("3.11.3", "classifier")).files["model.json"]
    text = text.replace(b'"batch_shape"', b'"batchInputShape"').replace(b'"sequential/', b'"')
    saved._replace(files=saved.files | {"model.json": text}).check("numpy")
    assert anygpu.load(Saved(saved.files | {"model.json": text}, []).zipped(), "numpy").inputs[0].shape[1:] == (9, 8, 3)


def test_weights_that_were_saved_on_windows():
    text = (saved := classifier("keras")).files["model.json"].replace(b'"layers/', b'"layers\\\\')
    assert text != saved.files["model.json"]
    saved._replace(files=saved.files | {"model.json": text}).check("numpy")


def test_state_lasts_until_a_reset():
    saved = from_keras("3.11.3", "stateful")
    model = anygpu.load(saved.zipped(), "numpy")
    for _ in range(2):
        saved.assert_results([model.run(feeds) for feeds in saved.feeds(model)])
        model.reset()
    with pytest.raises(anygpu.ModelError, match="stateful layer needs a fixed batch size"):
        anygpu.load(changed(saved, "InputLayer", batch_shape=[None, None, 3]).zipped(), "numpy")


def test_all_that_is_lacking_is_listed_at_once(command, tmp_path):  # noqa: F811
    saved = changed(classifier(), "Rescaling", to="Lambda")
    saved = changed(changed(saved, "Conv2D", lora_rank=2, padding="full"), "Dense", activation="my\x1bown")
    lacks = ['layer "Lambda"', 'padding "full"', 'setting "lora_rank"', r'activation "my\u001bown"']
    with pytest.raises(anygpu.UnsupportedError) as raised:
        anygpu.load(saved.zipped(), "numpy")
    shown = command("inspect", str(saved.write(tmp_path))).out
    assert all(lack in text for lack in lacks for text in (str(raised.value), shown))
    # What comes before them still runs.
    anygpu.load(tmp_path, "numpy", outputs=["random_flip"])


def test_inspect(command, tmp_path):  # noqa: F811
    record = command("inspect --json", str(classifier().write(tmp_path))).json
    assert (record["format"], record["operators"]["Dense"], record["unsupported"]) == ("tfjs", 2, [])
    assert record["outputs"][0]["shape"] == ["batch", 3]


def test_a_layer_that_always_trains_is_refused():
    document = (saved := from_keras("2.19.0", "norms")).document
    layers_of(document)[1]["inbound_nodes"][0][0][3] = {"training": True}
    with pytest.raises(anygpu.UnsupportedError, match="BatchNormalization called with training=True"):
        anygpu.load(saved.with_document(document).zipped(), "numpy")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "renamed"}, 'layer "renamed" .*its kernel is not in the weights manifest'),
        ({"name": "dense_1"}, 'two layers of one model are named "dense_1"'),
        ({"units": "five"}, 'setting "units" has the wrong kind of value'),
        ({"units": 6}, r"its kernel has shape \(36, 5\), but .* need \(36, 6\)"),
    ],
)
def test_a_config_that_does_not_fit(changes, message):
    with pytest.raises(anygpu.Error, match=message):
        changed(classifier(), "Dense", **changes).check("numpy")


def test_a_cycle_is_an_error():
    document = (saved := from_keras("2.19.0", "norms")).document
    layer = layers_of(document)[1]
    layer["inbound_nodes"][0][0][0] = layer["name"]
    with pytest.raises(anygpu.ModelError, match="depends on its own result"):
        anygpu.load(saved.with_document(document).zipped(), "numpy")


@pytest.mark.parametrize("token", [4, -1])
def test_a_token_outside_the_table_is_an_error(token):
    model = anygpu.load(from_keras("2.19.0", "bidirectional_lstm").zipped(), "numpy")
    with pytest.raises(anygpu.InputError, match='"embedding"'):
        model(np.float32([[1, token]]))


def test_bad_archives():
    saved = classifier()
    with pytest.raises(anygpu.ModelError, match="missing from the archive"):
        anygpu.load(saved._replace(files={"model.json": saved.files["model.json"]}).zipped(), "numpy")
    with pytest.raises(anygpu.ModelError, match="holds 2 files named"):
        anygpu.load(saved._replace(files=saved.files | {"old/model.json": b"{}"}).zipped(), "numpy")
    data = bytearray(saved.zipped())
    data[zipfile.ZipFile(io.BytesIO(data)).getinfo("model.json").header_offset + 99] ^= 0xFF
    with pytest.raises(anygpu.ModelError, match="cannot be unpacked"):
        anygpu.load(bytes(data), "numpy")


def doubling(depth):
    """Each model calls the one inside it twice."""
    inner = {"class_name": "ReLU", "config": {"name": "inner"}}
    for _ in range(depth):
        first = {"class_name": "InputLayer", "config": {"name": "x", "batch_input_shape": [1]}, "inbound_nodes": []}
        second = inner | {"inbound_nodes": [[["x", 0, 0]], [["inner", 0, 0]]]}
        ends = {"input_layers": [["x", 0, 0]], "output_layers": [["inner", 1, 0]]}
        inner = {"class_name": "Functional", "config": {"name": "inner", "layers": [first, second], **ends}}
    return json.dumps({"modelTopology": inner}).encode()


def test_limits(monkeypatch):
    x = floats(1)
    np.testing.assert_array_equal(anygpu.load(doubling(3), "numpy")(x), np.maximum(x, 0))
    with pytest.raises(LimitError, match="NESTING"):
        anygpu.load(doubling(40), "numpy")
    monkeypatch.setattr(limits, "NODES", 500)
    with pytest.raises(LimitError, match="NODES"):
        anygpu.load(doubling(25), "numpy")
    with pytest.raises(LimitError, match="ELEMENTS"):
        changed(from_keras("2.19.0", "merges"), "RepeatVector", n=10**9).check("numpy")
    monkeypatch.setattr(limits, "FOLDED_ELEMENTS", 1000)
    with pytest.raises(LimitError, match="unpacks to"):
        anygpu.load(Saved({"model.json": doubling(1) + b" " * 10**6}, []).zipped(), "numpy")


@pytest.mark.slow
@pytest.mark.parametrize("is_zipped", [False, True])
def test_plans_are_kept_by_the_content_of_every_file(is_zipped, tmp_path, monkeypatch):
    monkeypatch.setenv("ANYGPU_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("ANYGPU_PLAN_CACHE_MB")
    saved = from_keras("3.11.3", "nested_and_shared")
    feeds, expected = saved.runs[0]

    def loaded(saved):
        with anygpu.load(saved.zipped() if is_zipped else saved.write(tmp_path), "webgpu") as model:
            return model.run(feeds)["far"], model.statistics(feeds).plans

    blank = {name: bytes(len(data)) for name, data in saved.files.items() if name.endswith(".bin")}
    (first, compiled), (second, again), (other, anew) = map(
        loaded, [saved, saved, saved._replace(files=saved.files | blank)]
    )
    assert (compiled, again, anew) == (1, 0, 1)
    np.testing.assert_allclose([first, second], [expected["far"]] * 2, rtol=1e-4, atol=1e-5)
    assert not other.any()
