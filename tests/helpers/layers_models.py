"""Layers models that TensorFlow.js builds and saves, and those that Keras has saved, each with its writer's results."""

import functools
import io
import json
import tarfile
import zipfile
from typing import NamedTuple

import numpy as np
import tfjs_oracle
from folders import TESTS
from onnx_models import floats

import anygpu

KERAS = TESTS / "frontends/tfjs/keras"
KERAS_VERSIONS = sorted(path.name.removesuffix(".tar.xz") for path in KERAS.iterdir())


class Saved(NamedTuple):
    """Each run has its inputs and its outputs, in a list or by name."""

    files: dict[str, bytes]
    runs: list

    @property
    def document(self):
        return json.loads(self.files["model.json"])

    def with_document(self, document):
        return self._replace(files=self.files | {"model.json": json.dumps(document).encode()})

    def write(self, folder):
        for name, data in self.files.items():
            (folder / name).write_bytes(data)
        return folder

    def zipped(self, prefix=""):
        with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in self.files.items():
                archive.writestr(prefix + name, content)
        return data.getvalue()

    def feeds(self, model):
        names = [info.name for info in model.inputs]
        return [given if isinstance(given, dict) else dict(zip(names, given, strict=True)) for given, _ in self.runs]

    def assert_results(self, results):
        for got, (_, expected) in zip(results, self.runs, strict=True):
            assert not isinstance(got, str), got
            expected = expected if isinstance(expected, dict) else dict(zip(got, expected, strict=True))
            assert got.keys() == expected.keys()
            for name, wanted in expected.items():
                np.testing.assert_allclose(got[name], wanted, rtol=1e-4, atol=1e-5, err_msg=name, strict=True)

    def check(self, device, source=None):
        with anygpu.load(source or self.zipped(), device=device) as model:
            self.assert_results([model.run(feeds) for feeds in self.feeds(model)])


@functools.cache
def _archive(version):
    with tarfile.open(KERAS / f"{version}.tar.xz") as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def keras_cases(version):
    return sorted({name.partition("/")[0] for name in _archive(version)})


def from_keras(version, case, form="h5"):
    """scripts/keras_fixtures.py has the cases. `form` is the suffix of the file that was converted."""
    members, folder = _archive(version), f"{case}/{form}/"
    arrays, runs = np.load(io.BytesIO(members[f"{case}/runs.npz"])), []
    for run in range(2):
        feeds, results = (
            {key.removeprefix(start): x for key, x in arrays.items() if key.startswith(start)}
            for start in (f"{run} in ", f"{run} out ")
        )
        runs.append((feeds, list(results.values()) if "0" in results else results))
    return Saved({name.removeprefix(folder): x for name, x in members.items() if name.startswith(folder)}, runs)


class _Layers:
    """`L.dense(units=3)` describes `tf.layers.dense({units: 3})`."""

    def __getattr__(self, kind):
        return lambda **config: {"kind": kind, "config": config}


L = _Layers()


def side_by_side(shape, *layers):
    return L.model(inputs=[{"shape": shape}], layers=layers, calls=[[place, 0] for place in range(len(layers))])


def tokens(*shape):
    """Zeros come first, last and between."""
    ids = np.random.default_rng(shape).integers(0, 4, shape).astype(np.float32)
    ids[0, :2] = ids[-1, -2:] = 0
    return ids


def _teachable_machine():
    """A functional MobileNet and its pooling in one Sequential, the trained head in another, and both in a third."""
    steps = [
        L.zeroPadding2d(padding=[[0, 1], [0, 1]], name="Conv1_pad"),
        L.conv2d(filters=8, kernelSize=3, strides=2, useBias=False, name="Conv1"),
        L.batchNormalization(name="bn_Conv1"),
        L.reLU(maxValue=6, name="Conv1_relu"),
        L.depthwiseConv2d(kernelSize=3, padding="same", useBias=False, name="expanded_conv_depthwise"),
        L.batchNormalization(name="expanded_conv_depthwise_BN"),
        L.reLU(maxValue=6, name="expanded_conv_depthwise_relu"),
        L.conv2d(filters=8, kernelSize=1, useBias=False, name="expanded_conv_project"),
    ]
    calls = [*([place, place] for place in range(8)), [8, 4, 8], [9, 9]]
    layers = [*steps, L.add(name="block_1_add"), L.reLU(maxValue=6, name="out_relu")]
    trunk = L.model(inputs=[{"shape": [16, 16, 3], "name": "input_1"}], layers=layers, calls=calls, outputs=[-1])
    head = [L.dense(units=10, activation="relu", inputShape=[8]), L.dense(units=3, activation="softmax", useBias=False)]
    features = L.sequential(layers=[trunk, L.globalAveragePooling2d()], name="sequential_1")
    model = L.sequential(layers=[features, L.sequential(layers=head, name="sequential_3")])
    return model, [[floats(1, 16, 16, 3)], [floats(3, 16, 16, 3)]]


_ACTIVATIONS = "elu selu relu relu6 linear sigmoid hardSigmoid softplus softsign tanh softmax logSoftmax gelu gelu_new"
_PICTURES = [[floats(2, 7, 6, 4)], [floats(1, 7, 6, 4)]]
_SEQUENCES = [[floats(2, 5, 3)], [floats(3, 2, 3)]]
_EMBEDDING = L.embedding(inputDim=4, outputDim=3, maskZero=True)
_FIRST = {"dataFormat": "channelsFirst"}

# Each is a model's description, and the inputs of its runs.
TFJS_CASES = {
    "teachable machine": _teachable_machine(),
    "activations": (
        side_by_side(
            [3, 4],
            *(L.activation(activation=name) for name in (*_ACTIVATIONS.split(), "mish", "swish")),
            *(L.reLU(maxValue=0.7), L.leakyReLU(alpha=0.1), L.prelu(sharedAxes=[1]), L.elu()),
            *(L.thresholdedReLU(theta=0.4), L.softmax(axis=-1), L.dense(units=2, activation="swish")),
        ),
        [[floats(2, 3, 4) * 3]],
    ),
    "convolutions": (
        side_by_side(
            [7, 6, 4],
            L.conv2d(filters=3, kernelSize=[3, 2], strides=2, padding="same", activation="relu"),
            L.conv2d(filters=2, kernelSize=2, dilationRate=2, **_FIRST),
            L.depthwiseConv2d(kernelSize=2, depthMultiplier=2, padding="same", dilationRate=2),
            L.separableConv2d(filters=3, kernelSize=3, strides=2, depthMultiplier=2),
            L.conv2dTranspose(filters=2, kernelSize=3, strides=2, padding="same"),
            L.conv2dTranspose(filters=2, kernelSize=[2, 4], strides=3, **_FIRST),
            L.averagePooling2d(poolSize=3, strides=2, padding="same"),
            L.maxPooling2d(poolSize=[2, 3], **_FIRST),
            *(L.globalAveragePooling2d(**_FIRST), L.globalMaxPooling2d()),
        ),
        _PICTURES,
    ),
    "pictures": (
        side_by_side(
            [7, 6, 4],
            *(L.zeroPadding2d(padding=[1, 2]), L.cropping2D(cropping=[[1, 0], [0, 2]], **_FIRST)),
            *(L.upSampling2d(size=[2, 3], **_FIRST), L.upSampling2d(interpolation="bilinear")),
            L.rescaling(scale=0.5, offset=1),
            *(L.flatten(**_FIRST), L.permute(dims=[3, 1, 2]), L.reshape(targetShape=[-1, 8])),
            *(L.batchNormalization(scale=False), L.layerNormalization(axis=[2, 3])),
            *(L.dropout(rate=0.5), L.gaussianNoise(stddev=1), L.gaussianDropout(rate=0.5), L.alphaDropout(rate=0.5)),
        ),
        _PICTURES,
    ),
    "crops": (
        # The layer overwrites the shape of the tensor that it reads, so each has its own.
        L.model(
            inputs=[{"shape": [7, 6, 4]}],
            layers=[L.dense(units=2), L.centerCrop(height=4, width=5), L.centerCrop(height=6, width=2)],
            calls=[[0, 0], [0, 0], [1, 1], [2, 2]],
        ),
        _PICTURES,
    ),
    **{
        f"resizing {name}": (
            L.sequential(layers=[L.resizing(height=5, width=4, inputShape=[7, 6, 4], **settings)]),
            _PICTURES,
        )
        for name, settings in (
            ("bilinear", {}),
            ("nearest", {"interpolation": "nearest"}),
            ("cropped", {"cropToAspectRatio": True}),
        )
    },
    "lines": (
        side_by_side(
            [None, 3],
            L.conv1d(filters=2, kernelSize=2, padding="same", dilationRate=2),
            *(L.maxPooling1d(), L.averagePooling1d(poolSize=3, strides=1, padding="same")),
            *(L.globalAveragePooling1d(), L.globalMaxPooling1d(), L.spatialDropout1d(rate=0.5)),
        ),
        _SEQUENCES,
    ),
    "volumes": (
        side_by_side(
            [3, 4, 3, 2],
            L.conv3d(filters=2, kernelSize=2, padding="same"),
            L.conv3dTranspose(filters=2, kernelSize=2, strides=2),
            *(L.maxPooling3d(poolSize=2), L.averagePooling3d(poolSize=2, padding="same")),
        ),
        [[floats(2, 3, 4, 3, 2)]],
    ),
    "merges": (
        L.model(
            inputs=[{"shape": [3, 4]}, {"shape": [3, 4]}, {"shape": [4]}],
            layers=[
                *(L.add(), L.multiply(), L.average(), L.maximum(), L.minimum(), L.concatenate(axis=1)),
                *(L.dot(axes=2, normalize=True), L.dot(axes=-1), L.repeatVector(n=2)),
            ],
            calls=[*([place, 0, 1, 2] for place in range(5)), [5, 0, 1], [6, 0, 1], [7, 2, 2], [8, 2]],
        ),
        [[floats(2, 3, 4), floats(2, 3, 4, seed=1), floats(2, 4)]],
    ),
    "shared": (
        L.model(
            inputs=[{"shape": [4]}, {"shape": [4]}],
            layers=[
                L.dense(units=4),
                L.sequential(layers=[L.dense(units=4, inputShape=[4], activation="tanh")]),
                side_by_side([4], L.dense(units=2), L.batchNormalization()),
            ],
            calls=[[0, 0], [0, 2], [1, 1], [1, 3], [2, 4]],
        ),
        [[floats(2, 4), floats(2, 4, seed=1)]],
    ),
    "recurrent": (
        side_by_side(
            [None, 3],
            L.simpleRNN(units=4, activation="relu", goBackwards=True, returnSequences=True),
            *(L.gru(units=5), L.lstm(units=4, useBias=False), L.lstm(units=2, activation="softmax")),
            L.rnn(cell=[L.lstmCell(units=3), L.gruCell(units=2), L.simpleRNNCell(units=4)], returnState=True),
            L.rnn(cell=L.gruCell(units=2)),
            *(L.bidirectional(layer=L.gru(units=2), mergeMode=mode) for mode in ("sum", "mul", "ave")),
            L.bidirectional(layer=L.lstm(units=2, returnSequences=True, returnState=True), mergeMode=None),
            L.timeDistributed(layer=L.dense(units=2)),
            L.timeDistributed(layer=L.sequential(layers=[L.dense(units=2, inputShape=[3]), L.dense(units=2)])),
        ),
        _SEQUENCES,
    ),
    "bidirectional LSTM": (
        L.sequential(
            layers=[
                _EMBEDDING,
                L.bidirectional(layer=L.lstm(units=5, returnSequences=True)),
                L.bidirectional(layer=L.lstm(units=2)),
                L.dense(units=2, activation="sigmoid"),
            ]
        ),
        [[tokens(3, 6)], [tokens(2, 9)]],
    ),
    "a mask that outlives a convolution": (
        L.sequential(layers=[_EMBEDDING, L.conv1d(filters=2, kernelSize=3), L.gru(units=2, returnSequences=True)]),
        [[tokens(3, 7)], [tokens(2, 9)]],
    ),
    "a mask that ends with its inner model": (
        L.model(
            inputs=[{"shape": [7]}],
            layers=[L.sequential(layers=[_EMBEDDING, L.gru(units=2, returnSequences=True)]), L.gru(units=2)],
            calls=[[0, 0], [1, 1]],
        ),
        [[tokens(3, 7)]],
    ),
    "a mask that leaves a Sequential's first model": (
        L.sequential(layers=[L.sequential(layers=[_EMBEDDING, L.gru(units=2, returnSequences=True)]), L.gru(units=2)]),
        [[tokens(3, 7)]],
    ),
    "a mask that passes an inner model": (
        L.sequential(
            layers=[
                _EMBEDDING,
                L.sequential(layers=[L.gru(units=2, returnSequences=True, inputShape=[None, 3])]),
                L.gru(units=2),
            ]
        ),
        [[tokens(3, 7)]],
    ),
    "merged masks": (
        L.model(
            inputs=[{"shape": [7]}, {"shape": [7, 3]}],
            layers=[_EMBEDDING, L.add(), L.gru(units=2)],
            calls=[[0, 0], [1, 1, 2], [2, 3]],
        ),
        [[tokens(3, 7), floats(3, 7, 3)]],
    ),
    "masking": (
        L.sequential(layers=[L.masking(maskValue=1, inputShape=[None, 1]), L.lstm(units=2, goBackwards=True)]),
        [[tokens(3, 7)[..., None]]],
    ),
    "initial state": (
        L.model(
            inputs=[{"shape": [None, 3]}],
            layers=[L.lstm(units=2, returnState=True), L.lstm(units=2, returnSequences=True)],
            calls=[[0, 0], [1, 0, 2, 3]],
        ),
        _SEQUENCES,
    ),
    "stateful": (
        L.sequential(
            layers=[
                L.lstm(units=3, stateful=True, returnSequences=True, batchInputShape=[2, None, 3]),
                L.gru(units=2, stateful=True),
            ]
        ),
        [[floats(2, 4, 3)], [floats(2, 1, 3)], [floats(2, 4, 3)]],
    ),
    "convolutional LSTM": (
        side_by_side(
            [None, 4, 5, 2],
            L.convLstm2d(filters=2, kernelSize=3, padding="same", returnSequences=True),
            L.convLstm2d(filters=2, kernelSize=2, returnSequences=True, returnState=True, **_FIRST),
            L.convLstm2d(filters=1, kernelSize=2, strides=2, returnState=True, goBackwards=True),
        ),
        [[floats(2, 3, 4, 5, 2)], [floats(1, 2, 4, 5, 2)]],
    ),
    "categories": (
        side_by_side([5], *(L.categoryEncoding(numTokens=5, outputMode=mode) for mode in ("multiHot", "count"))),
        [[tokens(3, 5)]],
    ),
}


@functools.cache
def from_tfjs(case):
    description, runs = TFJS_CASES[case]
    document, weights, results = tfjs_oracle.layers_model(description, runs)
    return Saved({"model.json": json.dumps(document).encode(), "weights.bin": weights}, list(zip(runs, results)))
