"""Small PyTorch functions, each with a maker of inputs for two sizes. PyTorch itself is the reference."""

import math

import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree

import anygpu

aten = torch.ops.aten


class Lambda(torch.nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, torch.nn.ModuleList(modules)
        self.eval()

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


def assert_same(found, expected, tolerance=1e-5):
    """The same structure, dtypes and shapes. The tolerance is relative to each element, or to 1."""
    (found, found_tree), (expected, expected_tree) = pytree.tree_flatten(found), pytree.tree_flatten(expected)
    assert found_tree == expected_tree
    for place, (a, b) in enumerate(zip(found, expected)):
        exact = not isinstance(b, torch.Tensor) or not (b.is_floating_point() or b.is_complex())
        limits = dict.fromkeys(("rtol", "atol"), 0 if exact else tolerance)
        if b is None or isinstance(b, str):
            assert a == b
        else:
            torch.testing.assert_close(
                a, b, **limits, equal_nan=True, msg=lambda text, place=place: f"result {place}: {text}"
            )


def compiled(function, inputs, device, is_open=False):
    """With `is_open`, every axis stays open as far as the code allows."""
    module = function if isinstance(function, torch.nn.Module) else Lambda(function)
    axes = tuple({axis: torch.export.Dim.AUTO for axis in range(x.ndim) if x.shape[axis] > 1} for x in inputs)
    shapes = ((axes,) if isinstance(module, Lambda) else axes) if is_open else None
    return module, anygpu.from_torch(module, inputs, dynamic_shapes=shapes, device=device)


def r(*shape):
    return torch.randn(shape)


def i(high, *shape, low=0):
    return torch.randint(low, high, shape)


def special(n):
    return torch.cat([torch.tensor([0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -1, 1, math.inf, -math.inf, math.nan]), 3 * r(n)])


UNARY = """abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor isinf isnan isfinite log
log10 log1p log2 logical_not neg reciprocal relu round rsqrt sigmoid sign signbit sin sinh sqrt tan tanh trunc frac
square nan_to_num""".split()  # noqa: SIM905
ACTIVATIONS = """gelu silu mish softplus logsigmoid leaky_relu elu selu celu hardsigmoid hardswish hardtanh relu6
softsign tanhshrink hardshrink softshrink""".split()  # noqa: SIM905


def activations(x):
    others = F.gelu(x, approximate="tanh"), F.softplus(x, 2, 1), x.abs() ** -0.5, x.round(decimals=1), x.ldexp(x.ceil())
    return [*(getattr(F, name)(x) for name in ACTIVATIONS), *others]


def arithmetic(a, b):
    return [
        a + b, torch.add(a, b, alpha=2), a - 3, 2 - a, torch.sub(a, b, alpha=3), a * b, a / b, a // b, a % b, a % 3,
        a % -3, torch.fmod(a, b), torch.div(a, b, rounding_mode="trunc"), torch.div(a, 2, rounding_mode="floor"), a**2,
        2**b.abs(), torch.maximum(a, b), torch.minimum(a, b), a.clamp(-1, 2), a.clamp(min=b), a.clamp(max=0.5),
        torch.where(a > b, a, 1), a == b, a != 1, a < b, a <= 0.5, a >= b, a > 1, torch.logical_and(a, b),
        torch.logical_or(a, b), torch.atan2(a, b), torch.logical_xor(a, b), a * 0.5, torch.fmax(a, b), torch.fmin(a, b),
        torch.copysign(a, b),
    ]  # fmt: skip


def bits(a, b, p, q):
    return [
        a & b,
        a | 5,
        a ^ b,
        ~a,
        a << 2,
        a >> 1,
        a << b.abs(),
        p & q,
        p | q,
        p ^ q,
        ~p,
        p + q,
        p * q,
        p + 1,
        p.sum(),
        p * 2.5,
    ]


def promotion(x, n, small, d):
    return [
        x + n, n / 2, small + 200, small * n, small.float().mean(), small > 3.5, small == n, x * d, d * 2, d + n,
        n.sqrt(), x.half() * d, x.half() == 0.1, x.long(), x.bool(), x.to(torch.int8), x.double().exp(), small.sum(),
        small.cumsum(0), torch.cat([x, n]), x.view(torch.int32), x.bfloat16().float(), small.clamp(2, 9),
    ]  # fmt: skip


def reductions(x):
    return [
        x.sum(), x.sum((0, 2), keepdim=True), x.mean(), x.mean(-1), x.prod(1), x.amax((0, 1)), x.amin(), x.max(),
        x.min(), *x.max(1), *x.min(-1, keepdim=True), x.argmax(), x.argmin(0), x.argmax(keepdim=True), (x > 1).any(),
        (x > 1).any(1), (x > -2).all(0), (x > 0).any((0, 1)), x.var(), x.var(1, unbiased=False),
        x.std((0, 2), correction=2), x.cumsum(1), x.cumprod(0), x.logsumexp(1), x.norm(), x.norm(1, 1),
        x.norm(math.inf, 0), x.norm(3, 2), F.normalize(x, dim=1), x.softmax(1), x.log_softmax(0), *torch.var_mean(x, 1),
        x.sum(dtype=torch.float64), x.sum().sum(0), x.count_nonzero(),
    ]  # fmt: skip


def ordering(x, ties):
    bounds = torch.tensor([-1.0, 0, 0, 1, 2])
    return [
        *x.sort(), *x.sort(0, descending=True), *ties.sort(stable=True), *x.topk(2), *x.topk(2, 0, largest=False),
        x.argsort(), *x.kthvalue(2), *x.median(1), x.median(), x.log().nanmedian(1)[0], x.log().median(0)[0],
        *ties.cummax(1), *x.cummin(0), torch.bucketize(ties, bounds), torch.bucketize(ties, bounds, right=True),
        torch.searchsorted(x.sort()[0], x + 0.1), *ties.max(1),
    ]  # fmt: skip


def views(x):
    return [
        x.permute(2, 0, 1), x.transpose(0, 1).reshape(-1), x.flatten(1), x[None, :, 1], x[-1, 1:, ::2], x[:, :-1],
        x[:, 5:2], x.unsqueeze(1).squeeze(), x[:1].squeeze(0), x.squeeze(1), x[:, :1].expand(2, -1, 3, -1),
        x.repeat(2, 1, 1, 2), x.flip(0, 2), x.roll(1, 1), x.roll((-1, 7), (0, 2)), x.roll(3), *x.split([1, 3], 2),
        *x.chunk(2, 2), *x.unbind(2), x.diagonal(1, 1, 2), x.diagonal(-1), x.unfold(1, 2, 1), torch.cat([x, x], 1),
        torch.stack([x, x], -1), x.tril(), x.triu(1), x.narrow(1, 1, 2), x.repeat_interleave(2, 1), x.movedim(0, -1),
        x.tile(2), torch.diag_embed(x),
    ]  # fmt: skip


def strides(x):
    y = (x * 2).transpose(0, 1)
    return [
        x.as_strided((3, 2), (2, 3), 1),
        y.as_strided((2, 2), (1, 3)),
        y[1:].as_strided((2, 2), (1, 2)),
        y * aten.sym_stride(y, 1),
    ]


def writes(x, row):
    a, b, c, d, e = (x.clone() for _ in range(5))
    a[1] = row
    a[:, 1:3] *= 2
    b[::2, 1:] = 7
    b.t()[0].add_(1)
    c.diagonal().zero_()
    d[d > 0] = -1
    d[torch.tensor([0, 2]), torch.tensor([1, -1])] = row[:2]
    e.masked_fill_(x < 0, 2).relu_().copy_(e + row)
    return [a, b, c, d, e, torch.zeros_like(x).fill_(row[0])]


def pads(x):
    modes = ("constant", "reflect", "replicate", "circular")
    return [
        *(F.pad(x, (1, 2, 2, 0), mode) for mode in modes), *(F.pad(x[0], (2, 1), mode) for mode in modes[1:]),
        *(F.pad(x[None], (1, 0, 2, 1, 1, 1), mode) for mode in modes[1:3]), F.pad(x, (-1, 2), value=-math.inf),
        F.pad(x, (2, -1, -1, 1), "reflect"), F.pad(x > 0, (1, 1), value=True), F.pixel_shuffle(x, 2),
    ]  # fmt: skip


def gathers(x, rows, each):
    return [
        x[rows], x[:, rows], x[rows, :, rows], x[:, rows[:, None], rows], x[rows - 2], x.index_select(1, rows),
        x.gather(1, each), F.embedding(each, x[0]), F.one_hot(rows, 5), x.take_along_dim(each[:1, :, :1], 1),
        x.take(rows),
    ]  # fmt: skip


def scatters(x, each, rows):
    new, unique = x[: each.shape[0]] * 2, torch.tensor([[2], [0]])
    kinds = ("sum", "prod", "mean", "amax", "amin")
    return [
        x.scatter(1, unique, new), x.scatter(1, each, 5), x.scatter_add(1, each, new),
        x.index_add(0, rows, x[rows], alpha=2),
        *(x.scatter_reduce(1, each, new, kind, include_self=own) for kind in kinds for own in (True, False)),
        x.index_put((rows,), x[0], accumulate=True), x.index_fill(1, rows, 3), x.index_copy(0, unique[:, 0], x[:2] + 1),
        x.masked_scatter(x > 0, x * 3), (x > 0).scatter(1, each, True),
    ]  # fmt: skip


def by_data(x):
    y = x.clone()
    y[x > 0] = x[x > 0] * 2
    count = (x[0] > 0).sum().item()
    torch._check(count >= 0)
    return [
        x.nonzero(),
        (x > 9).nonzero(),
        x[x > 0],
        x[x[:, 0] > 0],
        x.masked_select(x < 0),
        y,
        torch.arange(count),
        x * x[0, 0].item(),
    ]


def bags(table, indices):
    offsets = torch.tensor([0, 2, 2])
    return [
        *(F.embedding_bag(indices, table, offsets, mode=mode, padding_idx=1) for mode in ("sum", "mean", "max")),
        F.embedding_bag(indices, table, offsets, mode="sum", per_sample_weights=indices * 0.5),
    ]


def creation(x):
    n = x.shape[0]
    return [
        torch.arange(n), torch.arange(1, 2 * n, 3), torch.arange(n, 0, -2), torch.arange(0, n, 0.75),
        torch.full((n, 2), n), torch.ones(n, dtype=torch.bool), torch.zeros_like(x), x.new_full((2,), 1.5),
        torch.linspace(0, 1, 5), torch.eye(3), x / n, x * n**-0.5, x[: n // 2], x[: int(n * 0.7)], x[: max(n - 5, 1)],
        torch.tensor([1, 2]), n * 2, None, 3,
    ]  # fmt: skip


def products(a, b, v):
    return [
        a @ b, a[0] @ b[0], a @ b[0], a[0] @ v, v @ v, torch.addmm(b[0, 0], a[0], b[0], beta=2, alpha=0.5),
        F.linear(a, b[0].T), torch.baddbmm(a @ b * math.nan, a, b, beta=0), torch.einsum("bij,bjk->ik", a, b),
        torch.outer(v, v), torch.addbmm(b[0, 0], a, b), torch.addmv(a[0, :, 0], a[0], v), torch.cdist(a, a + 1),
        torch.cdist(a, a * 2, 1), F.pdist(a[0]), F.cosine_similarity(a, a + 1), (a * 3).long() @ (b * 3).long(),
        F.bilinear(a, a[..., :3], b, v[:2]), torch.dist(a, v, 3),
    ]  # fmt: skip


def attention(q, k, v):
    f = F.scaled_dot_product_attention
    scores = q[:, :1] @ k[:, :1].mT
    hidden = (scores > 0) & (torch.arange(q.shape[2])[:, None] > 0)
    return [
        f(q, k, v), f(q, k, v, is_causal=True), f(q, k, v, scores, scale=0.3), f(q, k, v, hidden), f(q[0], k[0], v[0]),
        f(q, k[:, :2], v[:, :2], is_causal=True, enable_gqa=True), f(q[0], k[0, :2], v[0, :2], enable_gqa=True),
    ]  # fmt: skip


def norms(x, w):
    return [
        F.layer_norm(x, x.shape[2:]), F.layer_norm(x.movedim(1, -1), (4,), w, w),
        *aten.native_layer_norm(x, x.shape[3:], None, None, 0.1), F.rms_norm(x.movedim(1, -1), (4,), w),
        F.group_norm(x, 2, w, w), F.instance_norm(x, weight=w), F.local_response_norm(x, 3),
        F.batch_norm(x, w, w.abs(), w, w), F.batch_norm(x, w, w.abs()), F.batch_norm(x, None, None, w, training=True),
        F.prelu(x, w), F.glu(x, 1),
    ]  # fmt: skip


def convolutions(x, w, b):
    return [
        F.conv2d(x, w, b, 2, (1, 0)), F.conv2d(x, w[:, :2], None, 1, 2, 2, 2), F.conv2d(x, w[:, :, :2], padding="same"),
        F.conv2d(x[0], w), F.conv1d(x[..., 0], w[..., 0], b), F.conv3d(x[:, :, None], w[:, :, None], padding=1),
        F.conv_transpose2d(x, w, b, 2, 1, 1), F.conv_transpose2d(x, w[:, :2], b, (3, 1), groups=2, dilation=2),
        F.conv_transpose1d(x[..., 0], w[..., 0], stride=2), F.unfold(x, 2, padding=1),
        F.fold(F.unfold(x, 3, stride=2), x.shape[2:], 3, stride=2),
    ]  # fmt: skip


def pools(x):
    values, places = F.max_pool2d(x, 2, return_indices=True)
    return [
        F.max_pool2d(x, 3, 2, 1), *F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
        F.max_pool2d(x[0], 2, dilation=2), F.max_pool1d(x[0], 2), *F.max_pool3d(x, 2, return_indices=True),
        F.avg_pool2d(x, 2), F.avg_pool2d(x, 3, 2, 1, True), F.avg_pool2d(x, 3, 2, 1, True, False),
        F.avg_pool2d(x, 2, divisor_override=3), F.avg_pool1d(x[0], 3, 1, 1), F.avg_pool3d(x, 2),
        F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool2d(x, (3, 4)), F.adaptive_avg_pool2d(x, (2, 11)),
        F.adaptive_avg_pool1d(x[0], 3), F.adaptive_avg_pool3d(x, 2), *F.adaptive_max_pool2d(x, (3, 2), True),
        F.adaptive_max_pool1d(x[0], 1), values, places,
    ]  # fmt: skip


def resizes(x):
    f, smooth = F.interpolate, ("bilinear", "bicubic")
    sizes = [{"size": (13, 4)}, *({"scale_factor": factor} for factor in (2, 3, (1.7, 0.6)))]
    return [
        *(f(x, mode=mode, **size) for mode in ("nearest", "nearest-exact", *smooth) for size in sizes),
        *(f(x, size, mode=mode, align_corners=True) for mode in smooth for size in ((9, 1), (3, 11))),
        *(f(x, (3, 11), mode=mode, antialias=True) for mode in smooth), f(x[0], 5, mode="linear"),
        f(x[0], scale_factor=1.5), f(x[None], (3, 4, 9), mode="trilinear"), f(x, 3, mode="area"),
        f(x, scale_factor=1.3, mode="bilinear", recompute_scale_factor=True),
    ]  # fmt: skip


def samples(x, grid):
    edges = ("zeros", False), ("border", True), ("reflection", False), ("reflection", True)
    sampled = [F.grid_sample(x, grid, mode, *edge) for mode in ("bilinear", "nearest", "bicubic") for edge in edges]
    return [*sampled, F.affine_grid(grid[:, 0, :3].mT, (2, 1, 3, 4), False)]


def spectra(x):
    z, window = torch.fft.rfft(x), torch.hann_window(4)
    turned = torch.view_as_complex(torch.stack([x[:, :2], x[:, 2:4]], -1)) * torch.polar(torch.ones(2), x[0, :2])
    return [
        z, z.abs(), z.real, z.imag, torch.fft.irfft(z * z.conj() + 1j), torch.fft.fft(x, norm="ortho"),
        torch.fft.ifft2(z, (4, 3)), torch.fft.irfft2(torch.fft.rfft2(x), x.shape), torch.view_as_real(turned),
        torch.cat([z, z / (z + 9)]).sum(0), torch.stft(x, 4, 2, window=window, return_complex=True).abs() ** 2,
        (z + 9j).angle(), torch.exp(1j * x), z.mT @ z,
    ]  # fmt: skip


def control(x):
    def step(count, total):
        return count + 1, total * 0.5 + x

    return [
        torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x.cos(), (x,)),
        torch.cond(x.sum() <= 0, torch.sin, torch.neg, (x,)),
        *torch.while_loop(lambda count, total: count < (x > 0).sum(), step, (torch.tensor(0), x * 2)),
    ]  # fmt: skip


# Each with a function from a size to the inputs.
CASES = {
    "unary": (lambda x: [getattr(torch, name)(x) for name in UNARY], lambda n: (special(n),)),
    "activations": (activations, lambda n: (4 * r(n, 9),)),
    "floats": (arithmetic, lambda n: (3 * r(n, 3), r(3))),
    "integers": (arithmetic, lambda n: (i(9, n, 3, low=-9), torch.tensor([2, -3, 1]))),
    "bits": (bits, lambda n: (i(99, n, low=-99), i(5, n, low=-5), r(n) > 0, r(n) > 0)),
    "promotion": (promotion, lambda n: (3 * r(n), i(9, n), i(256, n).byte(), r().double())),
    "reductions": (reductions, lambda n: (r(3, n, 4),)),
    "ordering": (ordering, lambda n: (r(3, n), i(3, 3, n, low=-1).float())),
    "views": (views, lambda n: (r(3, n, 4),)),
    "strides": (strides, lambda n: (r(n, 3),)),
    "writes": (writes, lambda n: (r(n, 4), r(4))),
    "pads": (pads, lambda n: (r(2, 4, n, 5),)),
    "gathers": (gathers, lambda n: (r(3, n, 4), i(3, n), i(3, 2, n, 3))),
    "scatters": (scatters, lambda n: (r(n, 4), i(3, 2, 3), i(3, n))),
    "sizes from data": (by_data, lambda n: (r(n, 4),)),
    "bags": (bags, lambda n: (r(4, 3), i(4, n))),
    "creation": (creation, lambda n: (r(n),)),
    "products": (products, lambda n: (r(2, n, 4), r(2, 4, 3), r(4))),
    "attention": (attention, lambda n: (r(2, 4, n, 8), r(2, 4, n + 2, 8), r(2, 4, n + 2, 4))),
    "norms": (norms, lambda n: (r(2, 4, n, 3), r(4))),
    "convolutions": (convolutions, lambda n: (r(2, 4, n, 7), r(4, 4, 3, 3) / 4, r(4))),
    "pools": (pools, lambda n: (r(2, 3, n, 8),)),
    "resizes": (resizes, lambda n: (r(2, 2, n, 7),)),
    "samples": (samples, lambda n: (r(2, 3, n, 4), r(2, n, 3, 2))),
    "spectra": (spectra, lambda n: (r(3, n),)),
    "control": (control, lambda n: (r(n),)),
}
