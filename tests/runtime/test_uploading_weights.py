import functools

import numpy as np
import pytest

from anygpu.runtime import select, weights
from anygpu.runtime.gpu import open_gpu
from anygpu.runtime.staging import download


@pytest.mark.parametrize("library", ["dawn", "wgpu", "opengl"])
def test_each_weight_is_whole_by_the_time_that_it_is_given(library):
    gpu, sizes = open_gpu(select(library)), [3, 1 << 20, (5 << 20) + 3, 70, *[(1 << 20) + 1] * 24]

    def data(number):
        return np.random.default_rng(number).integers(0, 256, sizes[number], np.uint8)

    jobs = [(functools.partial(data, number), size + -size % 16) for number, size in enumerate(sizes)]
    for number, buffer in enumerate(weights.uploaded(gpu, jobs)):
        assert download(gpu, buffer, buffer.size).tobytes() == data(number).tobytes().ljust(buffer.size, b"\0")
    assert number == len(sizes) - 1
