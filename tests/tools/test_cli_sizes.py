"""`--sizes`."""

import pytest
from command_line import command as command


def test_synthetic_inputs_and_exports_keep_within_the_ranges(command):
    done = command("export two.onnx -o site --backend webgpu --json --sizes batch=2,length=4:9 -d numpy").json
    assert done["inputs"][0]["shape"] == [2, "length"]
    assert command("run two.onnx a.npy b.npy --sizes a[0]=1:4 --sizes length=3").status == 0


@pytest.mark.parametrize(
    ("option", "message"),
    [("batch", "Expected DIMENSION=1:64"), ("batch=9:1", "least <= most"), ("bach=1", 'Did you mean "batch"')],
)
def test_bad_sizes_on_the_command_line(command, option, message):
    done = command(f"bench two.onnx --sizes {option}")
    assert done.status == 1 and message in " ".join(done.err.split())
