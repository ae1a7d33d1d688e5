"""Each family of PyTorch's operators, through `torch.compile`."""

import pytest
import torch
import torch.nn.functional as F
from with_torch import CLOSE, compiled, normal, same, same_gradients

NAN, INF = float("nan"), float("inf")
ODD = torch.tensor([0, -0.0, 1e-7, 0.5, -0.5, 1, -1, 2.5, -3.5, 30, -30, 1e30, INF, -INF, NAN])


def test_functions_of_floats():
    def functions(x):
        unary = torch.sign, torch.trunc, torch.signbit, torch.relu, torch.angle, torch.erfc
        binary = torch.fmax, torch.hypot, torch.nextafter, torch.logaddexp, torch.fmod
        special = x.lgamma(), x.digamma(), (x / 3).erfinv(), x.round(decimals=1), x.clamp(0, 1)
        powers = x**2, x**0.5, x**-1, 2**x, x.abs() ** 1.5
        return [f(x) for f in unary], [f(x[:, None], x) for f in binary], special, powers

    same(functions, (ODD,))


def test_promotion_and_rounding():
    def mixed(n, x, half, scalar):
        numbers = n * 0.5, n / 3, n * scalar, half * scalar, n + half, n.to(torch.uint8) + 254
        flags = (n > 1) + (n > 2), (n > 1).sum(), half == 0.1, ~n & 5, n << 2
        return numbers, flags, x - x.bfloat16().float(), x * x + x, half * 1.001 + half

    args = torch.arange(5), normal(5), torch.full((5,), 0.1).half(), torch.tensor(1.5).double()
    same(mixed, args, close={"rtol": 0, "atol": 0})


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32], ids=str)
def test_signs_in_division(dtype):
    a, b = torch.cartesian_prod(torch.arange(-9, 10), torch.tensor([-4, -1, 3])).to(dtype).t()
    same(lambda a, b: (a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a / b), (a, b))


def test_reductions():
    def reduced(x, nothing):
        extremes = x.argmax(1), *x.min(1), x.amin(0), x.argmin(), *x.cummax(1), (x > 1).any(0)
        sums = x[3].var(), x.cumsum(0), x[3].logcumsumexp(0), x.prod(1), x.mean(0, keepdim=True)
        return extremes, sums, nothing.sum(1), nothing.mean(1), nothing.mT @ nothing

    x = normal(4, 21).round()
    x[0, [7, 13]], x[2] = NAN, -INF
    same(reduced, (x, normal(2, 0, 3)))


def test_views_and_their_gradients():
    def views(x):
        part = x.clone()
        part[1, ::2] = x[0, :2]
        part.diagonal(1, 1, 2).mul_(2)
        pieces = x.unfold(2, 3, 2), x.flip(0, 2).mT.reshape(6, 5), x.as_strided((4, 3), (5, 2), 1)
        joined = torch.cat([x[:, -2:], x.new_empty(0), x.repeat(1, 2, 1)], 1)
        return part, *(piece * 2 for piece in pieces), joined, F.pad(x, (2, -1, 0, 1), value=3)

    same_gradients(views, normal(2, 3, 5))


def test_indexing_and_its_gradients():
    def lookups(x, at):
        plain = at.abs()
        return (
            x[at, :, at.flip(0)],
            x[:, at[:, None], at],
            x.gather(1, plain.expand(2, 2, 4)),
            F.embedding(plain, x[0]),
            x.index_put((at,), x[0], accumulate=True),
            x.index_add(1, plain, x[:, :1].expand(3, 4, 5), alpha=2),
            x.scatter_reduce(0, plain.expand(3, 4, 4), x[..., :4], "mean", include_self=False),
        )

    same_gradients(lookups, normal(3, 4, 5), torch.tensor([2, -1, 0, 2]))


@pytest.mark.parametrize(
    ("fn", "bad"),
    [
        (lambda x, at: F.embedding(at, x), -1),
        (lambda x, at: x[:3][at], 3),  # it is inside the tensor that the view is of
        (lambda x, at: x[:1].index_put((at,), x[0]), 1),
        (lambda x, at: x[0].expand(2, 4)[at], 2),
    ],
)
def test_an_index_out_of_range_raises(fn, bad):
    fast, x = compiled(fn)[0], normal(6, 4)
    torch.testing.assert_close(fast(x, torch.tensor([0])), fn(x, torch.tensor([0])))
    with pytest.raises(IndexError, match="out of range"):
        fast(x, torch.tensor([bad]))


def test_integer_division_by_zero_raises():
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(lambda a: 7 % a)[0](torch.arange(20))


CONVOLUTIONS = {
    "groups": (lambda x, w: F.conv2d(x, w, w[:, 0, 0, 0], (2, 1), 1, (1, 2), 2), (2, 4, 7, 6)),
    "transposed": (lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, (1, 0), 2), (1, 6, 4, 3)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions_and_their_gradients(name):
    fn, shape = CONVOLUTIONS[name]
    same_gradients(lambda x, w: (fn(x, w),), normal(*shape), normal(6, 2, 3, 2))


def test_pooling_and_its_gradients():
    def pools(x):
        return (
            F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, 4, 3, 1, ceil_mode=True, count_include_pad=False),
            F.adaptive_avg_pool2d(x, (3, 4)),
            F.adaptive_max_pool2d(x, (3, 2)),
            F.interpolate(x, (5, 13), mode="bilinear"),
        )

    same_gradients(pools, -normal(1, 2, 8, 9).round().abs())  # with ties, and all below the padding


def test_the_position_of_a_pooled_nan():
    x = torch.full((1, 1, 4, 6), -INF)
    x[0, 0, 1, 1:3] = NAN
    same(lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), (x,), close=CLOSE)


def test_attention_and_its_gradients():
    def attend(q, k, v, keep):
        return (
            F.scaled_dot_product_attention(q, k, v, keep, enable_gqa=True),
            F.scaled_dot_product_attention(q[:, :2], k, v, is_causal=True, scale=0.3),
        )

    keep = normal(5, 7) > -0.5
    keep[3] = False
    same_gradients(attend, normal(2, 4, 5, 8), normal(2, 2, 7, 8), normal(2, 2, 7, 8).flip(2), keep)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_batch_norm_with_fixed_statistics(dtype):
    def norms(x, weight, bias, mean, variance):
        full = F.batch_norm(x, mean, variance, weight, bias)
        return full, F.batch_norm(x[:, :, 0], mean, variance), F.batch_norm(x, mean, variance, bias)

    weight, bias, mean, root = normal(4, 3)
    same(norms, (normal(2, 3, 5).to(dtype), weight, bias, mean, root * root + 0.1))
