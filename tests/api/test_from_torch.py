"""`from_torch`: calls, sizes, weights that change, tensors that are written to, and gradients."""

import collections
import copy

import numpy as np
import pytest
import torch
from backends import run_export
from torch_cases import Lambda, assert_same, compiled, r

import anygpu

pytestmark = pytest.mark.slow
nn, Dim = torch.nn, torch.export.Dim
Pair = collections.namedtuple("Pair", "low high")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)

    def forward(self, x, extras, *, shift=None, scale=1.0, unused=None):
        y = self.linear(x) * scale + extras["more"][0] + shift
        return {"y": y, "range": Pair(y.amin(1), y.amax(1)), "rest": [None, x.shape[0], "text"]}


def nested_call(batch, length=5):
    return (r(batch, length, 4), {"more": [r(batch, 1, 3)]}), {"scale": 2.0, "shift": r(3)}


@pytest.fixture(scope="module")
def nested():
    batch = Dim("batch", max=9)
    shapes = {"x": {0: batch, 1: Dim("length", min=3)}, "extras": {"more": [{0: batch}]}, "shift": None, "scale": None}
    return anygpu.from_torch(Nested().eval(), *nested_call(2), shapes, "webgpu")


def test_arguments_and_results_keep_their_structure_and_their_names(nested):
    for batch, length in ((2, 5), (7, 3), (1, 4)):
        args, kwargs = nested_call(batch, length)
        assert_same(nested(*args, **kwargs), nested.module(*args, **kwargs))
    assert_same(nested(extras=args[1], x=args[0].numpy(), unused=None, **kwargs), nested.module(*args, **kwargs))
    inputs = {x.name: x.shape for x in nested.model.inputs}
    assert inputs == {"x": ("batch", "length", 4), "extras.more.0": ("batch", 1, 3), "shift": (3,)}
    assert [x.name for x in nested.model.outputs] == ["y", "range.low", "range.high", "rest.1"]


def test_a_call_that_the_export_does_not_cover_is_refused(nested):
    (x, extras), kwargs = nested_call(2)
    cases = [
        (nested_call(10)[0], {}, "at most 9"),
        (nested_call(2, 2)[0], {}, "at least 3"),
        ((r(3, 5, 4), extras), {}, 'axis 0 of input "x" calls for 3'),
        ((r(2, 5, 6), extras), {}, "dynamic_shapes"),
        ((x[0], extras), {}, "rank 3"),
        ((x.double(), extras), {}, "torch.float64"),
        ((x, extras), {"scale": 3.0}, '"scale" is 3.0'),
        ((x, extras), {"unused": x}, 'without the argument "unused"'),
        ((x, extras), {"shift": None}, '"shift" must be a tensor'),
        ((x, {"less": []}), {}, "not nested as in the example"),
        ((x,), {}, '"extras", which this call lacks'),
        ((x, extras), {"x": x}, "by position and by name"),
    ]
    for args, changes, words in cases:
        with pytest.raises(anygpu.InputError, match=words):
            nested(*args, **kwargs | changes)


def test_an_export_runs_in_a_page_at_other_sizes(nested, page):
    def feeds(args, kwargs):
        return {"x": args[0].numpy(), "extras.more.0": args[1]["more"][0].numpy(), "shift": kwargs["shift"].numpy()}

    export = page.export(nested.model, feeds(*nested_call(2)))
    args, kwargs = nested_call(4, 7)
    found, wanted = run_export(page, export, feeds(args, kwargs)), nested.module(*args, **kwargs)
    np.testing.assert_allclose(found["y"], wanted["y"], atol=1e-5)
    np.testing.assert_allclose(found["range.high"], wanted["range"].high, atol=1e-5)
    with pytest.raises(anygpu.InputError):
        run_export(page, export, feeds(*nested_call(10)))


def test_sizes_at_which_the_code_takes_another_path_are_exported_again():
    def forward(x):
        return (x.sum(1, keepdim=True) if x.shape[1] % 2 else x * 2).squeeze()

    module = Lambda(forward)
    fast = anygpu.from_torch(module, (r(1, 4),), dynamic_shapes=(({0: Dim.AUTO, 1: Dim.AUTO},),), device="numpy")
    for shape in ((1, 4), (3, 6), (3, 5), (1, 5), (0, 4), (4, 8), (2, 7)):
        assert_same(fast(x := r(*shape)), module(x))
    assert len(fast._variants.kept) == 5


def test_an_integer_argument_may_be_open_and_an_example_may_repeat_a_tensor():
    module, x = Lambda(lambda a, b, count: (a - b)[:count] * count), r(9)
    fast = anygpu.from_torch(module, (x, x, 3), dynamic_shapes=((None, None, Dim.AUTO),), device="webgpu")
    for count in (3, 5, 1, 0, 12):
        assert_same(fast(x, 2 * x, count), module(x, 2 * x, count))


def test_changed_weights_are_noticed_and_others_are_not_uploaded_again():
    module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval()
    fast, x = anygpu.from_torch(module, x := r(2, 4), device="webgpu"), x
    changes = [
        lambda: module[0].weight.mul_(2),
        lambda: module[0].weight.data[1, 2].add_(1),
        lambda: module[1].running_mean.numpy().fill(3),
        lambda: setattr(module[0], "bias", nn.Parameter(r(4))),
        lambda: setattr(module[1].weight, "data", r(4)),
        lambda: module.share_memory()[0].weight.data.neg_(),
        lambda: module.append(nn.Tanh()),
    ]
    for change in changes:
        before = fast.model
        fast(x)
        assert fast.model is before
        change()
        assert_same(fast(x), module(x))
    module.half()
    with pytest.raises(anygpu.InputError, match=r'0\.weight" is now torch\.float16'):
        fast(x)


def test_an_uncounted_write_to_one_element_of_a_large_weight_is_noticed():
    module, x = nn.Linear(2048, 1024, bias=False), torch.ones(1, 2048)
    fast = anygpu.from_torch(module, (x,), device="numpy")
    before = fast(x)
    module.weight.data[5, 7] += 100
    assert float((fast(x) - before)[0, 5]) == pytest.approx(100, abs=1e-3)


def test_without_comparing_weights_only_counted_writes_are_noticed():
    module, x = nn.Linear(4, 4), r(2, 4)
    fast = anygpu.from_torch(module, (x,), device="numpy", compare_weights=False)
    before = module(x)
    module.weight.data += 1
    assert_same(fast(x), before)
    module.weight += 1
    assert_same(fast(x), module(x))
    with pytest.raises(anygpu.InputError, match="compare_weights must be True or False, not 'no'"):
        anygpu.from_torch(module, (x,), compare_weights="no")


def test_buffers_and_inputs_change_in_place_as_in_pytorch():
    def forward(norm, x, total):
        total[1:] += norm(x.relu_()).sum(1)
        return total * 2

    module = Lambda(forward, nn.BatchNorm1d(3)).train()
    twin, fast = copy.deepcopy(module), compiled(module, (r(4, 3), r(5)), "webgpu")[1]
    for step in range(4):
        for each in (module, twin):
            each.train(step < 3)
        ours = r(4, 3), r(5)
        theirs = copy.deepcopy(ours)
        assert_same((fast(*ours), ours, module.state_dict()), (twin(*theirs), theirs, twin.state_dict()))
    both = r(12)
    with pytest.raises(anygpu.UnsupportedError, match="shares its memory"):
        fast(both.view(4, 3), both[:5])


@pytest.mark.filterwarnings("ignore:The tensor attribute")
def test_state_that_the_export_would_freeze_is_refused():
    class Sum(nn.Module):
        def forward(self, x):
            self.total = self.total + x
            return self.total

    (module := Sum()).total = torch.zeros(2)
    with pytest.raises(anygpu.UnsupportedError, match=r'attribute "total".*register_buffer'):
        anygpu.from_torch(module, r(2), device="numpy")


def test_a_bfloat16_module_runs_in_a_page(site):
    module, x = nn.Linear(4, 3).bfloat16(), r(2, 4)
    model = anygpu.from_torch(module, x.bfloat16(), device="numpy").model
    found = run_export(site, site.export(model, {"input": x}), {"input": x.numpy()})["output"]
    np.testing.assert_array_equal(found, module(x.bfloat16()).float())


def test_gradients_come_from_pytorch_with_a_warning():
    module = Lambda(lambda linear, a, b: (linear(a).tanh() * b, a.argmax()), nn.Linear(3, 3))
    fast, x = compiled(module, (r(2, 3), r(2, 3)), "webgpu")[1], r(2, 3).requires_grad_()
    assert not fast(x, x)[0].requires_grad

    def gradients(function):
        with torch.enable_grad():
            return torch.autograd.grad(function(x, x * 3)[0].square().sum(), [x, *module.parameters()])

    with pytest.warns(anygpu.AnygpuWarning, match="computes no gradients"):
        assert_same(gradients(fast), gradients(module))


def test_gradients_that_pytorch_cannot_repeat_are_refused():
    fast = anygpu.from_torch(nn.Sequential(nn.Linear(3, 3), nn.Dropout()), x := r(2, 3), device="numpy")
    with torch.enable_grad(), pytest.raises(anygpu.UnsupportedError, match="no gradients"):
        fast(x).sum().backward()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(anygpu.UnsupportedError, match="tangent"):
        fast(torch.autograd.forward_ad.make_dual(x, x))


def test_inference_mode_and_half_precision():
    with torch.inference_mode():
        module, x = nn.Linear(64, 64), r(8, 64)
        fast = anygpu.from_torch(module, (x,), device="webgpu", precision="f16")
        module.weight.neg_()
        assert_same(fast(x), module(x), 1e-2)
    assert fast.model.statistics({"input": x}).half_weight_bytes > 0


def test_wrong_calls_say_what_is_right():
    module, x = nn.Linear(3, 3), r(2, 3)
    cases = [
        (lambda: anygpu.from_torch(torch.relu, (x,)), anygpu.InputError, "torch.compile"),
        (lambda: anygpu.from_torch(module, {"input": x}), anygpu.InputError, r"from_torch\(module, \(\), kwargs\)"),
        (lambda: anygpu.from_torch(module, (x, x)), anygpu.InputError, "does not suit"),
        (lambda: anygpu.load(module), anygpu.InputError, r"from_torch\(module, args\)"),
        (
            lambda: anygpu.from_torch(Lambda(lambda x: x if x.sum() > 0 else -x), (x,)),
            anygpu.ModelError,
            "cannot trace",
        ),
    ]
    for call, kind, words in cases:
        with pytest.raises(kind, match=words):
            call()


def test_pytorch_takes_a_tensor(device):
    tensor = anygpu.tensor(np.float32([[1, 2], [3, 4]]), device)
    assert_same(torch.as_tensor(tensor.T * 2), torch.tensor([[2.0, 6], [4, 8]]))
    assert_same(torch.as_tensor(tensor > 2), torch.tensor([[False, False], [True, True]]))
    torch.from_dlpack(tensor).zero_()
    assert tensor.tolist() == [[1, 2], [3, 4]]
