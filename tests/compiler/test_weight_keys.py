import numpy as np
from onnx_models import floats

from anygpu.compiler.weights import weight_key
from anygpu.graph import ir


def test_a_key_follows_from_content_whatever_the_size():
    for shape in ((), (7,), (1200, 1000)):
        data, other = floats(*shape), floats(*shape)
        other.flat[-1] += 1
        keys = [weight_key(ir.constant(x)) for x in (data, data.copy(order="F"), other, data.view(np.int32))]
        assert keys[0] == keys[1]
        assert len(set(keys)) == 3


def test_broadcast_constants_differ_by_their_axis():
    row = floats(4)
    across, down = (ir.constant(np.broadcast_to(x, (4, 4))) for x in (row, row[:, None]))
    assert weight_key(across) != weight_key(down)
