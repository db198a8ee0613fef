"""Layers models against the runtimes that wrote them: TensorFlow.js under Node, and Keras's stored results."""

import re

import pytest
from folders import TESTS
from layers_models import KERAS_VERSIONS, TFJS_CASES, from_keras, from_tfjs, keras_cases

import anygpu
from anygpu.frontends.tfjs import layers

pytestmark = pytest.mark.slow

KERAS_3 = "3.11.3"
# The rest is made of operations that other tests run on a GPU.
ON_A_GPU = ["teachable machine", "bidirectional LSTM", "stateful", "convolutional LSTM"]


@pytest.mark.parametrize(
    ("case", "where"), [*((case, "numpy") for case in TFJS_CASES), *((case, "webgpu") for case in ON_A_GPU)]
)
def test_as_tensorflow_js_writes_them(case, where):
    from_tfjs(case).check(where)


@pytest.mark.parametrize("form", ["h5", "keras"])
@pytest.mark.parametrize(("version", "case"), [(v, case) for v in KERAS_VERSIONS for case in keras_cases(v)])
def test_as_keras_writes_them(version, case, form):
    saved = from_keras(version, case, form)
    if case == "masked_attention" and version.startswith("3"):
        with pytest.raises(anygpu.UnsupportedError, match="takes its inputs' masks away"):
            anygpu.load(saved.zipped(), "numpy")
    else:
        saved.check("numpy")


@pytest.mark.parametrize("case", ["classifier", "masks_in_a_sequence", "attention"])
def test_keras_3_on_a_gpu(case):
    from_keras(KERAS_3, case).check("webgpu")


def test_every_layer_and_activation_of_tensorflow_js_is_read():
    code = (TESTS / "node_modules/@tensorflow/tfjs-layers/dist/tf-layers.node.js").read_text(encoding="utf-8")
    names = set(re.findall(r"^\w+\.className = '(\w+)'", code, re.MULTILINE))
    for_training = r".*(Normal|Uniform|Norm|Neg)|Zeros|Ones|Constant|Orthogonal|VarianceScaling|L1L2|RandomSeed"
    abstract = {"BaseRandomLayer", "ConvRNN2D", "SeparableConv"}
    known = {*layers.LAYERS, *layers.CELLS, *layers.STRUCTURAL, *layers.ACTIVATIONS, "hardSigmoid", "logSoftmax"}
    assert len(names) > 90
    assert {name for name in names - known - abstract if not re.fullmatch(for_training, name)} == set()


@pytest.mark.parametrize("case", ["teachable machine", "bidirectional LSTM", "stateful", "Keras 3"])
def test_exported(page, case):
    saved = from_keras(KERAS_3, "bidirectional_lstm") if case == "Keras 3" else from_tfjs(case)
    model = anygpu.load(saved.zipped(), device="numpy")
    feeds = saved.feeds(model)
    saved.assert_results(page.run(page.export(model, feeds[0]), *feeds))
