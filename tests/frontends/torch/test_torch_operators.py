"""ATen's operators against PyTorch."""

import inspect

import pytest
import torch
from torch_cases import CASES, Lambda, assert_same, compiled, r

import anygpu
from anygpu.frontends.torch import layouts
from anygpu.frontends.torch.operators import OPERATORS
from anygpu.frontends.torch.registry import PLACEMENT
from anygpu.graph import ir
from anygpu.runtime.engine.tracing import examples_of

pytestmark = pytest.mark.slow
nn = torch.nn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def overload(name):
    packet, _, own = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), own or "default")


@pytest.mark.parametrize("name", CASES)
def test_operators_match_pytorch(name):
    """tests/long runs them with open sizes too."""
    function, inputs = CASES[name]
    module, fast = compiled(function, x := inputs(6), "webgpu")
    assert_same(fast(*x), module(*x))


def test_all_of_core_aten_is_there_but_for_gradients():
    names = {
        f"{x.name[6:]}.{x.overload_name}".rstrip(".")
        for x in torch._C._jit_get_all_schemas()
        if x.name.startswith("aten::")
    }
    core = {
        name
        for name in names
        if hasattr(torch.ops.aten, name.partition(".")[0]) and torch.Tag.core in overload(name).tags
    }
    assert len(core) > 180
    # A functional program has none that writes to an argument.
    wanted = {name for name in core if not overload(name)._schema.is_mutable and "backward" not in name}
    assert wanted - OPERATORS.keys() - layouts.OPERATORS.keys() == set()


def test_each_function_takes_all_the_arguments_of_its_schema():
    for name, (meaning,) in OPERATORS.items():
        if not name.startswith("higher_order."):
            given = [x.name for x in overload(name)._schema.arguments if x.name not in (*PLACEMENT, "generator")]
            inspect.signature(meaning.function).bind(*given, **dict.fromkeys(meaning.attributes))


def test_recurrent_layers():
    layers = [
        nn.LSTM(3, 4, 2, bidirectional=True, batch_first=True),
        nn.LSTM(3, 4, proj_size=2, bidirectional=True),
        nn.GRU(3, 5, 2, bias=False),
        nn.GRU(3, 4, bidirectional=True),
        nn.RNN(3, 4, nonlinearity="relu"),
    ]
    module = Lambda(lambda *given: [layer(given[-1]) for layer in given[:-1]], *layers)
    assert_same(compiled(module, x := (r(2, 4, 3),), "webgpu")[1](*x), module(*x))


def test_attention_and_norms_stay_whole():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    module = Lambda(lambda layer, norm, x: norm(layer(x)), layer, nn.RMSNorm(16))
    fast = compiled(module, x := (r(2, 5, 16),), "webgpu")[1]
    assert_same(fast(*x), module(*x))
    engine = fast.model._open()[1]
    kernels = [step.work.operator for step in engine.latest.plan.dispatches()]
    assert (kernels.count("Attention"), kernels.count("Norm"), kernels.count("Softmax")) == (1, 3, 0)


def test_a_mask_that_hides_nothing_is_dropped_and_one_of_keys_stays_small():
    def attend(q, keep):
        everything = (torch.arange(q.shape[2])[None, None, :, None] >= 0).expand(q.shape[0], 1, -1, q.shape[2])
        return [
            nn.functional.scaled_dot_product_attention(q, q, q, x)
            for x in (everything, everything & keep[:, None, None])
        ]

    module, fast = compiled(attend, (r(2, 2, 5, 8), r(2, 5) > 0), "webgpu", is_open=True)
    for x in ((r(2, 2, 5, 8), r(2, 5) > 0), (r(3, 2, 7, 8), r(3, 7) > 0)):
        assert_same(fast(*x), module(*x))
    feeds = {info.name: given.numpy() for info, given in zip(fast.model.inputs, x)}
    traced = fast.model._open()[1].trace(examples_of(feeds), ("output_0", "output_1"))
    masks = [[mask.shape for mask in node.inputs[3:]] for node in traced.graph.nodes() if node.is_a(ir.Attention)]
    assert sorted(masks) == [[], [(3, 1, 1, 7)]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_modules_are_as_close_to_float32_as_pytorchs(dtype):
    def forward(convolution, norm, table, layer, x, tokens):
        y = norm(convolution(x)).relu().flatten(2).mT + table(tokens)
        return layer(y), y.to(torch.float32).softmax(-1)

    parts = (
        nn.Conv2d(3, 16, 2),
        nn.BatchNorm2d(16),
        nn.Embedding(9, 16),
        nn.TransformerEncoderLayer(16, 2, 32, batch_first=True),
    )
    module, x, tokens = Lambda(forward, *parts).to(dtype), r(2, 3, 4, 4).to(dtype), torch.randint(9, (2, 9))
    found, own = compiled(module, (x, tokens), "webgpu")[1](x, tokens), module(x, tokens)
    exact = module.float()(x.float(), tokens)
    assert [y.dtype for y in found] == [dtype, torch.float32]
    for ours, theirs, wanted in zip(found, own, exact):
        assert 0 < (ours - wanted).norm() < 1.5 * (theirs - wanted).norm()


def test_random_operators_draw_anew_from_the_right_distributions():
    def draws(x):
        weights = torch.tensor([1.0, 0, 3])
        return [
            torch.rand_like(x), torch.randn(4000), torch.randint(2, 7, (4000,)), torch.randint(2**40, (4000,)) / 2**40,
            torch.bernoulli(x * 0.2), nn.functional.dropout(x, 0.25, True), torch.multinomial(weights, 4000, True),
            torch.empty_like(x).uniform_(2, 4), torch.empty_like(x).normal_(1, 2), torch.randperm(4000) / 4000,
        ]  # fmt: skip

    module, fast = compiled(draws, x := (torch.ones(4000),), "webgpu")
    for first, second, own in zip(fast(*x), fast(*x), module(*x)):
        assert first.dtype == own.dtype and not torch.equal(first, second)
        spread = own.float().std()
        assert abs(first.float().mean() - own.float().mean()) < 0.1 * spread
        assert abs(first.float().std() - spread) < 0.1 * spread


def test_indices_out_of_range_and_failed_checks_are_errors():
    def look_up(table, rows, values):
        torch._assert_async((values >= 0).all(), "no negative values")
        return table(rows) * values.sum()

    module, values = Lambda(look_up, nn.Embedding(4, 2)), torch.ones(100)
    fast = compiled(module, (torch.tensor([1, 2]), values), "webgpu")[1]
    for wrong in (4, -1):
        with pytest.raises(anygpu.InputError, match="embedding"):
            fast(torch.tensor([1, wrong]), values)
    with pytest.raises(anygpu.InputError, match="no negative values"):
        fast(torch.tensor([1, 2]), -values)
    assert_same(fast(torch.tensor([3, 0]), values), module(torch.tensor([3, 0]), values))


def test_all_that_is_unsupported_is_listed_at_once():
    def forward(x):
        torch.linalg.qr(x)
        return torch.linalg.eigh(x)[0] + torch.lgamma(x), torch.fft.fft(x).sqrt()

    with pytest.raises(anygpu.UnsupportedError) as caught:
        compiled(forward, (r(3, 3),), "numpy")
    lines = str(caught.value).splitlines()[1:]
    assert len(lines) == 3, "nothing needs the QR decomposition"
    for line, words in zip(lines, ("_linalg_eigh", "lgamma", "sqrt.default on complex numbers")):
        assert words in line
