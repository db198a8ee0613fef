"""The backend for `torch.compile`."""

import copy
import gc
import tomllib
import weakref
from importlib.metadata import EntryPoint

import pytest
import torch
from folders import ROOT
from torch_cases import assert_same, r

import anygpu
from anygpu.api.torch import runner

pytestmark = pytest.mark.slow
nn = torch.nn


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def loads(monkeypatch):
    """A weak reference to each Model that is made."""
    made = []

    def load(*arguments, **options):
        made.append(weakref.ref(model := anygpu.load(*arguments, **options)))
        return model

    monkeypatch.setattr(runner, "load", load)
    return made


def compiled(function, device="webgpu", **settings):
    """Through the entry point as the project declares it. test_docs.py finds it by its name."""
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["torch_dynamo_backends"]
    backend = EntryPoint("anygpu", declared["anygpu"], "torch_dynamo_backends").load()
    return torch.compile(function, backend=backend, options={"device": device}, **settings)


def test_weights_are_uploaded_once_and_again_when_they_change(loads):
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True)).eval()
    fast, x = compiled(module), r(2, 3, 5, 5)
    changes = [
        lambda: None,
        lambda: module[0].weight.mul_(2),
        lambda: module[1].running_var.data.fill_(3),
        lambda: setattr(module[0], "bias", nn.Parameter(r(4))),
    ]
    for count, change in enumerate(changes, 1):
        change()
        for _ in range(2):
            assert_same(fast(x), module(x))
        assert len(loads) == count
    assert len(loads[-1]().inputs) == 1


def test_modules_that_share_a_graph_keep_their_own_weights_until_they_are_dropped(loads):
    modules, x = [nn.Linear(3, 3) for _ in range(2)], r(2, 3)
    fast = compiled(lambda module, x: module(x).relu())
    for place in (0, 1, 0, 1):
        assert_same(fast(modules[place], x), modules[place](x).relu())
    assert len(loads) == 2
    del modules[0]
    gc.collect()
    assert [model() is None for model in loads] == [True, False]


def test_open_sizes_integers_and_floats(loads):
    def function(x, count, scale, slope):
        return nn.functional.leaky_relu(x.reshape(x.shape[0], -1)[:, :count] * scale, slope), x.shape[0] + count

    fast = compiled(function)
    for batch, count, scale, slope in (
        (2, 2, 0.5, 0.1),
        (3, 3, 1.5, 0.1),
        (5, 4, 2.5, 0.1),
        (1, 4, 2.5, 0.2),
        (6, 1, 3.5, 0.3),
    ):
        assert_same(fast(x := r(batch, 2, 3), count, scale, slope), function(x, count, scale, slope))
    fast = compiled(module := nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), dynamic=True)
    loads.clear()
    for shape in ((2, 3, 8), (4, 5, 8), (3, 9, 8)):
        assert_same(fast(x := r(*shape)), module(x))
    assert len(loads) == 1


def test_writes_and_views_survive_a_break_in_the_graph():
    def function(norm, x):
        y = norm(x.mul_(2))
        row, (left, right) = x[0], y.chunk(2, 1)
        torch._dynamo.graph_break()
        row += 1
        left.zero_()
        torch._dynamo.graph_break()
        return x + y, right

    norm, x = nn.BatchNorm1d(4), r(3, 4)
    twin, other, fast = copy.deepcopy(norm), x.clone(), compiled(function)
    for _ in range(2):
        assert_same((fast(norm, x), x, norm.state_dict()), (function(twin, other), other, twin.state_dict()))


def test_training_gets_the_right_gradients_and_a_warning():
    module, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)), r(5, 3)
    twin = copy.deepcopy(module)

    def train(function, module):
        optimiser = torch.optim.SGD(module.parameters(), 0.1)
        for _ in range(3):
            optimiser.zero_grad()
            function(x).square().mean().backward()
            optimiser.step()
        return module.state_dict()

    with torch.enable_grad(), pytest.warns(anygpu.AnygpuWarning, match="computes no gradients"):
        assert_same(train(compiled(module, "numpy"), module), train(twin, twin))


def test_unsupported_operators_and_options_are_errors():
    with pytest.raises(anygpu.UnsupportedError, match=r"(?s)lgamma.*digamma"):
        compiled(lambda x: x.lgamma().digamma(), "numpy")(r(3))
    with pytest.raises(Exception, match='has no option "speed"'):
        torch.compile(torch.sin, backend=anygpu.api.torch.backend.compile_graph, options={"speed": 1})(r(3))


def test_pytorchs_fused_transformer_layers():
    def function(x, padding, causal):
        return [
            layer(x, src_key_padding_mask=padding), layer(x, causal), attention(x, x, x, padding),
            attention(x, x, x, padding, attn_mask=causal, average_attn_weights=False),
            attention(x, x, x, need_weights=False),
        ]  # fmt: skip

    layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True, norm_first=True).eval()
    attention = nn.MultiheadAttention(8, 2, batch_first=True).eval()
    x = r(2, 4, 8), torch.arange(4) > torch.tensor([[1], [3]]), torch.ones(4, 4, dtype=torch.bool).triu(1)
    assert_same(compiled(function, "numpy")(*x), function(*x))
