"""A tiny decoder with a key-value cache."""

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper
from onnx_models import floats

WORDS = 50
TEXT = """
<ir_version: 10, opset_import: ["": 23]>
decoder (int64[b, n] input_ids, int64[b, t] attention_mask, int64[b, n] position_ids, float[b, 1, 16] context,
         float[b, 2, p, 8] past_key, float[b, 2, p, 8] past_value)
     => (float[b, n, 50] logits, float[b, 2, t, 8] present_key, float[b, 2, t, 8] present_value)
<int64[4] heads = {0, 0, 2, 8}, int64[3] flat = {0, 0, 16}, int64[2] middle = {1, 2}>
{
    words = Gather(embedding, input_ids)
    places = Gather(positions, position_ids)
    x = Sum(words, places, context)
    k3 = MatMul(x, wk)
    v3 = MatMul(x, wv)
    q4 = Reshape(x, heads)
    k4 = Reshape(k3, heads)
    v4 = Reshape(v3, heads)
    q = Transpose<perm = [0, 2, 1, 3]>(q4)
    k = Transpose<perm = [0, 2, 1, 3]>(k4)
    v = Transpose<perm = [0, 2, 1, 3]>(v4)
    present_key = Concat<axis = 2>(past_key, k)
    present_value = Concat<axis = -2>(past_value, v)
    turned = Transpose<perm = [0, 1, 3, 2]>(present_key)
    raw = MatMul(q, turned)
    flags = Cast<to = 9>(attention_mask)
    keep = Unsqueeze(flags, middle)
    scores = Where(keep, raw, low)
    weights = Softmax(scores)
    mixed = MatMul(weights, present_value)
    back = Transpose<perm = [0, 2, 1, 3]>(mixed)
    y = Reshape(back, flat)
    z = Add(x, y)
    logits = MatMul(z, out)
}
"""


@pytest.fixture(scope="module")
def model_bytes():
    model = onnx.parser.parse_model(TEXT)
    weights = {"embedding": floats(WORDS, 16), "positions": floats(1200, 16), "out": floats(16, WORDS)}
    weights |= {"wk": floats(16, 16) / 8, "wv": floats(16, 16, seed=1) / 2, "low": np.float32(-1e9)}
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model.SerializeToString()
