"""Write small Keras models with random weights, and Keras's own results, into tests/frontends/tfjs/keras/.

Keras saves every model in both of its formats, and TensorFlow.js's converter makes a layers model of each file. There
is an archive for each version of Keras. Run this in an environment of its own, since anygpu needs none of these:

    pip install tensorflow-cpu==2.19.1 tf_keras==2.19.0 keras==3.11.3
    pip install --no-deps tensorflowjs==4.22.0
"""

import argparse
import importlib
import importlib.util
import json
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

FOLDER = Path(__file__).resolve().parent.parent / "tests/frontends/tfjs/keras"

# Each takes the `keras` module and its layers, and gives a model.
Case = Callable[[Any, Any], Any]
CASES: dict[str, Case] = {}


def case(make: Case) -> Case:
    CASES[make.__name__] = make
    return make


def side_by_side(keras: Any, shape: tuple[int | None, ...], *layers: Any) -> Any:
    x = keras.Input(shape)
    return keras.Model(x, [layer(x) for layer in layers])


@case
def classifier(keras: Any, layers: Any) -> Any:
    """Compiled and trained, so that its files hold an optimiser too."""
    model = keras.Sequential(
        [
            keras.Input((9, 8, 3)),
            layers.RandomFlip(),
            layers.Rescaling(0.5, -0.25),
            layers.Conv2D(4, 3, activation="relu"),
            layers.BatchNormalization(),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dropout(0.5),
            layers.Dense(5, activation="tanh"),
            layers.Dense(3, activation="softmax"),
        ]
    )
    model.compile("adam", "mse", metrics=["mae"])
    model.train_on_batch(np.ones((2, 9, 8, 3)), np.ones((2, 3)))
    return model


@case
def activations(keras: Any, layers: Any) -> Any:
    names = "elu exponential gelu hard_sigmoid linear mish relu selu sigmoid softmax softplus softsign swish tanh"
    names += " celu glu hard_shrink hard_silu hard_tanh leaky_relu log_sigmoid log_softmax relu6 soft_shrink"
    names += " sparse_plus sparse_sigmoid squareplus tanh_shrink"
    return side_by_side(
        keras,
        (3, 4),
        *(layers.Activation(name) for name in names.split() if hasattr(keras.activations, name)),
        layers.Dense(2, activation=layers.LeakyReLU(0.4)),
        layers.ReLU(0.8, 0.2, 0.3),
        layers.ReLU(6),
        layers.LeakyReLU(0.1),
        layers.ELU(0.7),
        layers.PReLU(shared_axes=[1]),
        layers.Softmax(axis=1),
        layers.Softmax(axis=[1, 2]),
    )


@case
def pictures(keras: Any, layers: Any) -> Any:
    padded = [layers.Conv2DTranspose(2, (3, 4), 2, padding, output_padding=1) for padding in ("same", "valid")]
    return side_by_side(
        keras,
        (7, 6, 4),
        layers.Conv2D(6, (3, 2), 2, "same", groups=2),
        layers.Conv2D(2, 2, dilation_rate=2, use_bias=False),
        layers.DepthwiseConv2D(3, padding="same", depth_multiplier=2, dilation_rate=2),
        layers.SeparableConv2D(3, 3, 2, depth_multiplier=2, activation="elu"),
        layers.Conv2DTranspose(2, 3, 2, "same"),
        layers.Conv2DTranspose(2, (2, 4), 3),
        # Some versions do not save this setting.
        *(layer for layer in padded if "output_padding" in layer.get_config()),
        layers.Conv2DTranspose(2, 3, padding="same", dilation_rate=2),
        layers.AveragePooling2D(3, 2, "same"),
        layers.MaxPooling2D((2, 3), padding="same"),
        layers.GlobalAveragePooling2D(keepdims=True),
        layers.GlobalMaxPooling2D(data_format="channels_first"),
        layers.ZeroPadding2D(((1, 0), (2, 3)), "channels_first"),
        layers.Cropping2D(((1, 0), (0, 2))),
        layers.UpSampling2D((2, 3)),
        layers.UpSampling2D(2, interpolation="bilinear"),
        layers.Resizing(4, 9),
        layers.Resizing(5, 4, "nearest"),
        layers.Resizing(3, 5, crop_to_aspect_ratio=True),
        layers.CenterCrop(4, 3),
        layers.CenterCrop(9, 5),
        layers.Flatten(data_format="channels_first"),
        layers.Permute((3, 1, 2)),
        layers.Reshape((-1, 8)),
        layers.SpatialDropout2D(0.5),
        layers.RandomRotation(0.3),
    )


@case
def lines(keras: Any, layers: Any) -> Any:
    return side_by_side(
        keras,
        (None, 4),
        layers.Conv1D(3, 3, padding="causal", dilation_rate=2),
        layers.DepthwiseConv1D(2, 2),
        layers.SeparableConv1D(3, 3, padding="same"),
        layers.Conv1DTranspose(2, 3, 2),
        layers.MaxPooling1D(),
        layers.AveragePooling1D(3, 1, "same"),
        layers.GlobalMaxPooling1D(),
        layers.ZeroPadding1D((1, 2)),
        layers.Cropping1D((1, 2)),
        layers.UpSampling1D(3),
    )


@case
def volumes(keras: Any, layers: Any) -> Any:
    return side_by_side(
        keras,
        (3, 4, 3, 2),
        layers.Conv3D(2, 2, padding="same"),
        layers.Conv3DTranspose(1, 2, (1, 2, 1)),
        layers.MaxPooling3D(),
        layers.AveragePooling3D(2, padding="same"),
        layers.GlobalAveragePooling3D(),
        layers.GlobalMaxPooling3D(),
        layers.ZeroPadding3D((1, 0, 0)),
        layers.Cropping3D(1),
        layers.UpSampling3D((1, 2, 1)),
    )


@case
def norms(keras: Any, layers: Any) -> Any:
    adapted = layers.Normalization()
    adapted.adapt(np.arange(48.0).reshape(2, 2, 3, 4))
    return side_by_side(
        keras,
        (2, 3, 4),
        layers.BatchNormalization(axis=1, scale=False),
        layers.BatchNormalization(center=False, epsilon=0.1),
        layers.LayerNormalization(),
        layers.LayerNormalization(axis=[1, 3], center=False),
        layers.GroupNormalization(2),
        layers.UnitNormalization(),
        adapted,
        layers.Normalization(mean=[1.0, 2, 3, 4], variance=[4.0, 3, 2, 1], invert=True),
        layers.Rescaling([1.0, 2, 3, 4]),
    )


@case
def merges(keras: Any, layers: Any) -> Any:
    a, b, row = keras.Input((3, 4), name="a"), keras.Input((3, 4), name="b"), keras.Input((4,), name="row")
    kinds = layers.Add, layers.Multiply, layers.Average, layers.Maximum, layers.Minimum
    outputs = [kind()([a, b, row]) for kind in kinds] + [layers.Subtract()([a, b]), layers.Concatenate(1)([a, b])]
    outputs += [layers.Dot(2, normalize=True)([a, b]), layers.Dot((2, 1))([a, row]), layers.Dot(-1)([row, row])]
    outputs += [layers.RepeatVector(2)(row), (a + 3.0) * b / 6.0 - 1.0]
    return keras.Model([a, b, row], outputs)


@case
def nested_and_shared(keras: Any, layers: Any) -> Any:
    """A layer and two models are each called again, on their own results."""
    shared, x = layers.Dense(4), keras.Input((4,))
    inner = keras.Model(x, [shared(layers.Dense(4)(x)), layers.BatchNormalization()(x)])
    tower = keras.Sequential([keras.Input((4,)), layers.Dense(3, activation="relu"), layers.Dense(4)])
    left, right = keras.Input((4,), name="left"), keras.Input((4,), name="right")
    first, second = inner(inner(tower(left))[0])
    outputs = {"near": tower(tower(right)), "far": layers.Add()([first, second]), "wide": layers.Dense(6)(second)}
    twice = layers.Dense(4)
    return keras.Model({"left": left, "right": right}, outputs | {"twice": twice(twice(left))})


@case
def recurrent(keras: Any, layers: Any) -> Any:
    backward = layers.GRU(2, go_backwards=True, return_sequences=True)
    return side_by_side(
        keras,
        (None, 3),
        layers.SimpleRNN(4, activation="relu", go_backwards=True, return_sequences=True),
        layers.GRU(5),
        layers.GRU(3, activation="softmax", reset_after=False),
        layers.GRU(3, reset_after=False, recurrent_activation="hard_sigmoid", return_sequences=True),
        layers.LSTM(4, use_bias=False, dropout=0.5),
        layers.RNN([layers.LSTMCell(3), layers.GRUCell(2), layers.GRUCell(2)], go_backwards=True),
        layers.RNN(layers.SimpleRNNCell(2)),
        layers.Bidirectional(layers.GRU(2), "ave"),
        layers.Bidirectional(layers.LSTM(3, return_sequences=True), backward_layer=backward),
        layers.TimeDistributed(layers.Dense(2)),
        layers.TimeDistributed(keras.Sequential([keras.Input((3,)), layers.Dense(2), layers.Dense(2)])),
    )


@case
def bidirectional_lstm(keras: Any, layers: Any) -> Any:
    return keras.Sequential(
        [
            keras.Input((None,), name="tokens"),
            layers.Embedding(4, 3, mask_zero=True),
            layers.Bidirectional(layers.LSTM(5, return_sequences=True)),
            layers.Dropout(0.5),
            layers.Bidirectional(layers.LSTM(2)),
            layers.Dense(2, activation="sigmoid"),
        ]
    )


@case
def masks(keras: Any, layers: Any) -> Any:
    # Some versions of Keras 3 cannot concatenate masks unless the batch is fixed.
    tokens, others = (
        keras.Input((6,), batch_size=3, dtype="int32", name="tokens"),
        keras.Input((6,), batch_size=3, name="other_tokens"),
    )
    x, y = (layers.Embedding(4, 3, mask_zero=True)(ids) for ids in (tokens, others))
    *_, h, c = layers.LSTM(3, return_state=True)(x)
    rows = layers.Masking(1.0)(layers.Reshape((6, 1))(others))
    inside = keras.Sequential([keras.Input((6, 3)), layers.Dense(2), layers.GRU(2, return_sequences=True)])
    readers = [
        layers.Add()([x, y]),
        layers.Concatenate()([x, y]),
        layers.Conv1D(2, 1)(x),
        layers.TimeDistributed(layers.Dense(2))(x),
        layers.GRU(2, return_sequences=True)(x),
        inside(x),
        rows,
    ]
    outputs = [layers.SimpleRNN(2, return_sequences=True)(reader) for reader in readers]
    outputs += [layers.LSTM(3, return_sequences=True)(y, initial_state=[h, c]), layers.GlobalAveragePooling1D()(x)]
    outputs += layers.Bidirectional(layers.GRU(2, return_sequences=True, return_state=True), None)(x)
    outputs += [layers.GRU(2, return_sequences=True, go_backwards=True, zero_output_for_mask=True)(y)]
    outputs += [kind()([x, y]) for kind in (layers.Multiply, layers.Maximum, layers.Minimum, layers.Average)]
    return keras.Model([tokens, others], outputs)


@case
def masks_in_a_sequence(keras: Any, layers: Any) -> Any:
    """A Sequential's file does not spell its masks out."""
    return keras.Sequential(
        [
            keras.Input((6,), name="tokens"),
            layers.Embedding(4, 3, mask_zero=True),
            layers.LayerNormalization(),
            layers.GRU(3, return_sequences=True),
            layers.TimeDistributed(layers.Dense(2)),
            layers.LSTM(2, return_sequences=True),
            layers.GlobalAveragePooling1D(),
        ]
    )


@case
def stateful(keras: Any, layers: Any) -> Any:
    x = keras.Input((None, 3), batch_size=2)
    deep = layers.GRU(2, stateful=True)(layers.LSTM(4, stateful=True, return_sequences=True)(x))
    return keras.Model(x, [deep, layers.Bidirectional(layers.SimpleRNN(2, stateful=True))(x)])


@case
def convolutional_lstm(keras: Any, layers: Any) -> Any:
    return side_by_side(
        keras,
        (None, 4, 5, 2),
        layers.ConvLSTM2D(2, 3, padding="same", return_sequences=True, go_backwards=True),
        layers.ConvLSTM2D(1, 2, strides=2),
    )


@case
def attention(keras: Any, layers: Any) -> Any:
    x, other, allowed = keras.Input((None, 4)), keras.Input((3, 2)), keras.Input((3, 3), name="tokens_allowed")
    outputs = [
        layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True),
        layers.MultiHeadAttention(2, 2, 3, use_bias=False, output_shape=(5,))(other, value=x),
        layers.MultiHeadAttention(1, 2)(other, other, attention_mask=layers.ReLU(1)(allowed)),
        *layers.MultiHeadAttention(1, 2)(x, other, key=other, return_attention_scores=True),
    ]
    return keras.Model([x, other, allowed], outputs)


@case
def masked_attention(keras: Any, layers: Any) -> Any:
    tokens = keras.Input((6,), name="tokens")
    x = layers.Embedding(4, 4, mask_zero=True)(tokens)
    return keras.Model(
        tokens, layers.GlobalAveragePooling1D()(layers.Add()([x, layers.MultiHeadAttention(2, 2)(x, x)]))
    )


@case
def categories(keras: Any, layers: Any) -> Any:
    tokens, token = keras.Input((6,), dtype="int32", name="tokens"), keras.Input((1,), dtype="int32", name="token")
    outputs = [layers.CategoryEncoding(5, mode)(tokens) for mode in ("multi_hot", "count")]
    return keras.Model([tokens, token], [*outputs, layers.CategoryEncoding(5, "one_hot")(token)])


def converter() -> Any:
    """The package's own start imports several frameworks that these formats do not need."""
    for name in ("tensorflowjs", "tensorflowjs.converters"):
        spec = importlib.util.find_spec(name)
        assert spec is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
    return importlib.import_module("tensorflowjs.converters.keras_h5_conversion")


def convert(model: Any, suffix: str, folder: Path) -> None:
    """As `tensorflowjs_converter` does for `--input_format keras` and `keras_keras`."""
    conversion = converter()
    with tempfile.TemporaryDirectory() as scratch:
        model.save(saved := f"{scratch}/model.{suffix}")
        if suffix == "h5":
            topology, groups = conversion.h5_merged_saved_model_to_tfjs_format(saved)
        else:
            with zipfile.ZipFile(saved) as archive:
                about, config = (json.loads(archive.read(f"{name}.json")) for name in ("metadata", "config"))
                weights = archive.extract("model.weights.h5", scratch)
            topology, groups = conversion.h5_v3_merged_saved_model_to_tfjs_format(weights, about, config)
    folder.mkdir(parents=True)
    conversion.write_artifacts(topology, groups, str(folder))


def name_of(x: Any) -> str:
    """That of its input layer."""
    return str(x._keras_history[0].name)


def feeds_for(x: Any, run: int, random: np.random.Generator) -> Any:
    batch, *sizes = x.shape
    shape = [batch or 2 + run, *(size or 5 + run for size in sizes)]
    if "token" not in name_of(x):
        return random.uniform(-2, 2, shape).astype(np.float32)
    # Zeros are masked. They come first, last and between, but never fill a row.
    tokens = random.integers(0, 4, shape) * (random.random(shape) < 0.7)
    tokens[:, shape[1] // 2] = 2
    return tokens.astype(getattr(x.dtype, "name", x.dtype))


def write(keras: Any, make: Case, folder: Path) -> None:
    keras.backend.clear_session()
    model, random = make(keras, keras.layers), np.random.default_rng(0)
    for weight in model.weights:
        if "float" in str(weight.dtype):
            weight.assign(random.uniform(0.1 if "variance" in weight.name else -0.8, 0.8, weight.shape))
    for layer in model.layers:
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()
    for suffix in ("h5", "keras"):
        convert(model, suffix, folder / suffix)
    arrays: dict[str, Any] = {}
    for run in range(2):
        feeds = {name_of(x): feeds_for(x, run, random) for x in model.inputs}
        given: Any = feeds if isinstance(model.input if len(feeds) > 1 else None, dict) else list(feeds.values())
        results = model(given[0] if len(feeds) == 1 else given, training=False)
        if not isinstance(results, dict):
            results = {str(place): x for place, x in enumerate(results if isinstance(results, list) else [results])}
        arrays |= {f"{run} in {name}": x for name, x in feeds.items()}
        arrays |= {f"{run} out {name}": np.asarray(x) for name, x in results.items()}
    np.savez(folder / "runs.npz", **arrays)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("package", choices=["keras", "tf_keras"])
    keras = importlib.import_module(parser.parse_args().package)
    with tempfile.TemporaryDirectory() as root, tarfile.open(FOLDER / f"{keras.__version__}.tar.xz", "w:xz") as archive:
        for name, make in CASES.items():
            write(keras, make, Path(root, name))
        for file in sorted(Path(root).rglob("*.*")):
            member = tarfile.TarInfo(file.relative_to(root).as_posix())
            member.size = file.stat().st_size
            with file.open("rb") as content:
                archive.addfile(member, content)


if __name__ == "__main__":
    main()
