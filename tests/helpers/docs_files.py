"""Small models and inputs, under the names that the docs use."""

import chat_models
import ml_dtypes
import numpy as np
import tfjs_graphs
import tflite_models
from onnx import TensorProto
from onnx.parser import parse_model
from onnx_models import build, floats, integers, node
from PIL import Image

SIDE, CLASSES = 8, 8
X = floats(1, 3, SIDE, SIDE)
PIXELS = integers(0, 256, 1, SIDE, SIDE, 3, dtype=np.uint8)
_WHISPER_WORDS, _WHISPER_END = 51865, 50257


def classifier(example=X):
    """Takes any batch."""
    nodes = [node("Flatten", "x", "row"), node("MatMul", "row w", "y")]
    return build(nodes, {"x": (np.float32, ["batch", *example.shape[1:]])}, ["y"], {"w": floats(example.size, CLASSES)})


def _text_model(*names):
    nodes = [node("Gather", "table input_ids", "last_hidden_state")]
    inputs = dict.fromkeys(names, (np.int64, ["batch_size", "sequence_length"]))
    return build(nodes, inputs, ["last_hidden_state"], {"table": floats(30522, 4)})


def _decoder():
    """It ends the text with its second token."""
    nodes = [
        node("Gather", "table input_ids", "words"),
        node("Add", "words encoder_hidden_states", "x"),
        node("Concat", "past_key x", "present_key", axis=1),
        node("MatMul", "x out", "logits"),
    ]
    shapes = {"encoder_hidden_states": ["batch", 1, 2], "past_key": ["batch", "past", 2]}
    inputs = {"input_ids": (np.int64, ["batch", "new"])} | {name: (np.float32, x) for name, x in shapes.items()}
    table, out = np.tile(np.float32([1, 0]), (_WHISPER_WORDS, 1)), np.zeros((2, _WHISPER_WORDS), np.float32)
    table[7], out[0, 7], out[1, _WHISPER_END] = [0, 1], 1, 1
    return build(nodes, inputs, ["logits", "present_key"], {"table": table, "out": out})


def _with_containers():
    return parse_model("""<ir_version: 9, opset_import: ["": 18]>
        crops (seq(float[n]) boxes, optional(float[n]) mask) => (seq(float[n]) crops) { crops = Identity(boxes) }
    """).SerializeToString()


def _bfloat16():
    return build([node("Cast", "x", "y", to=TensorProto.FLOAT)], {"x": X.astype(ml_dtypes.bfloat16)}, ["y"])


def _tflite():
    graph = tflite_models.Graph()
    y = graph.add("TANH", [x := tflite_models.fed(X)])
    return tflite_models.packed(tflite_models.build(graph, signatures=[("encode", 0, {"x": x}, {"embedding": y})]))


# What stands in for each model of the Hugging Face hub.
HUB = {
    "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx": lambda: _text_model(
        "input_ids", "attention_mask", "token_type_ids"
    ),
    "hf://Xenova/whisper-tiny/onnx/decoder_model_merged.onnx": _decoder,
}
HUB_FOLDERS = {"hf://HuggingFaceTB/SmolLM2-135M-Instruct": "model"}
# `model` and model.onnx are a classifier, except for code that holds one of these texts.
OTHER_MODELS = {
    "input_ids=": lambda: _text_model("input_ids", "mask"),
    "feeds.npz": lambda: _text_model("input_ids", "mask"),
    '"boxes"': _with_containers,
    "bfloat16": _bfloat16,
}


def variables():
    """What the pages take as given, besides `model`."""
    given = {
        "x": X,
        "pixels": PIXELS,
        "first": floats(4),
        "second": floats(4),
        "heard": np.zeros((1, 1, 2), np.float32),
    }
    return given | {"feeds": {"x": X}, "example": {"x": X}, "source": "model.onnx", "folder": "exported"}


def write_files(folder):
    (folder / "resnet18.onnx").write_bytes(classifier())
    (folder / "classifier.onnx").write_bytes(classifier(PIXELS))
    (folder / "model.tflite").write_bytes(_tflite())
    (folder / "classes.txt").write_text("".join(f"class {number}\n" for number in range(CLASSES)))
    chat_models.write_gguf(chat_models.write_folder(folder / "model", [b"Par", b"is."]))
    graph = tfjs_graphs.Graph()
    graph.Identity(graph.Split(-1, graph.Relu(graph.input(X, "input")), num_split=2, name="split"), name="Identity")
    for name in ("detector", "nanodet"):
        (folder / name).mkdir()
        graph.save(folder / name)

    ids = integers(0, 100, 1, 5)
    for name, array in {"x": X, "i": ids, "m": np.ones_like(ids)}.items():
        np.save(folder / f"{name}.npy", array)
    np.savez(folder / "feeds.npz", input_ids=ids, mask=np.ones_like(ids))
    (folder / "photos").mkdir()
    for name in ("cat.jpg", "photo.jpg", "photos/a.jpg", "photos/b.jpg"):
        Image.fromarray(PIXELS[0]).save(folder / name)
