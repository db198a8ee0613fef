import numpy as np
import pytest

from anygpu.support.copies import LEAST_SHARE, copy_into


@pytest.mark.parametrize("count", [0, 5, LEAST_SHARE // 2 + 1, 3 * LEAST_SHARE + 7])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_every_element_is_copied_and_converted(count, dtype):
    source = np.random.default_rng(0).integers(1, 1 << 30, (count, 2), dtype)
    for given in (source, source[::-1], 7):
        copy_into(destination := np.zeros(source.shape, np.int32), given, None)
        assert (destination == given).all()


def test_an_error_on_another_thread_reaches_the_caller():
    (destination := np.zeros(4 * LEAST_SHARE, np.uint8)).flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        copy_into(destination, np.ones_like(destination), None)
