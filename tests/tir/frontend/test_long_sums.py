"""Equal terms are the worst case for drift: added one by one in f32, 100,000 of 0.1 are off by
1.4e-4.
"""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tir
from tir import f32
from tir.codegen import build
from tir.frontend.operators.plain_sums import with_plain_sums
from tir.schedule import auto_schedule, find_attention, shard

M, N = tir.sizes("M", "N")
LONG = 300_007


def values(*shape, dtype=np.float32):
    """Nearly equal, so that they drift, but not so equal that a wrong index would go unseen."""
    array = np.full(shape, 0.1)
    array.ravel()[np.random.default_rng(shape).integers(0, array.size, 50)] = 40
    array.ravel()[-1:] = 70
    return array.astype(dtype)


def assert_accurate(program, arrays, want, rtol):
    assert tir.parse(str(program)) == program
    for one in program, auto_schedule(program).program:
        np.testing.assert_allclose(np.asarray(build(one)(*arrays), np.longdouble), want, rtol)


def test_the_mean_of_an_image():
    image = np.full((1080, 1920), 200, np.float32)
    assert_accurate(program := tir.from_jax(jnp.mean, image), [image], 200, rtol=1e-7)
    assert tir.interpret(program, image) == 200


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x.sum(1), (3, LONG)),
        (lambda x: x.sum(0), (5000, 17)),
        (lambda x: x.mean((0, 2), keepdims=True).T, (700, 3, 500)),
        (lambda x: x / x.sum(-1, keepdims=True), (2, 50257)),
        (lambda x: x.var(), (LONG,)),
        (lambda x: x @ x, (LONG,)),
    ],
)
def test_sums_from_jax(function, shape):
    x = values(*shape)
    assert_accurate(tir.from_jax(function, x), [x], function(x.astype(float)), rtol=1e-6)


def test_a_product_from_jax_with_few_results():
    x = values(LONG, 3)
    assert_accurate(tir.from_jax(lambda x: x.T @ x, x), [x], x.T.astype(float) @ x, rtol=2e-5)


@pytest.mark.parametrize(
    ("spec", "shapes", "types", "rtol"),
    [
        ("i->", [(LONG,)], [f32[N]], 1e-7),
        ("ij->j", [(LONG, 3)], [f32[M, N]], 1e-7),
        ("ij,ij->", [(LONG, 3)] * 2, [f32[M, N]] * 2, 2e-7),
        ("ij,j->i", [(3, LONG), (LONG,)], [f32[M, N], f32[N]], 5e-5),
        ("ij,j->i", [(3, 50), (50,)], [f32[M, N], f32[N]], 1e-6),
        ("ikl,lkj->ij", [(2, 7, 9001), (9001, 7, 3)], None, 2e-5),
        ("kli,klj->ij", [(9001, 7, 2), (9001, 7, 3)], None, 2e-5),
    ],
)
def test_einsum(spec, shapes, types, rtol):
    arrays = [values(*shape) for shape in shapes]
    program = tir.einsum(spec, *(types or [f32[shape] for shape in shapes]))
    assert_accurate(program, arrays, np.einsum(spec, *(one.astype(float) for one in arrays)), rtol)


def test_dot_general():
    a = values(2, LONG)
    program = tir.dot_general(f32[M, N], f32[M, N], (([1], [1]), ([0], [0])))
    assert_accurate(program, [a, a], (a.astype(float) ** 2).sum(1), rtol=2e-7)


@pytest.mark.parametrize("dtype", [tir.f16, tir.bf16])
def test_16_bit_terms(dtype):
    x = np.full(2**24 + 2**22, 2**-10, dtype.dtype)  # a total in f32 would stop growing at 2**14
    assert_accurate(tir.einsum("i->", dtype[N]), [x], 2**14 + 2**12, rtol=0)
    assert_accurate(tir.from_jax(jnp.sum, x), [x], 2**14 + 2**12, rtol=0)


@pytest.mark.parametrize("shape", [(2_000_003,), (N,), (2_000_003, 1)])
def test_f64(shape):
    x = np.full([2_000_003, 1][: len(shape)], 0.1)
    assert_accurate(
        tir.einsum("ij"[: len(shape)] + "->", tir.f64[shape]), [x], 200_000.3, rtol=1e-13
    )


def test_a_symbolic_depth_that_is_specialized_to_a_short_one():
    a, b = values(3, 50), values(50)
    assert_accurate(
        tir.einsum("ik,k->i", f32[M, N], f32[N]).specialize(M=3, N=50),
        [a, b],
        a.astype(float) @ b,
        rtol=1e-6,
    )


def test_no_terms():
    assert_accurate(tir.einsum("ij->i", tir.f64[M, N]), [np.ones((2, 0))], 0, rtol=0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: tir.einsum("ik,k->i", f32[M, N], f32[N]),
        lambda: tir.einsum("ik,k->i", f32[M, N], f32[N]).specialize(M=3, N=40_001),
        lambda: tir.einsum("ik,k->i", f32[3, 40_001], f32[40_001]),
        lambda: tir.from_jax(lambda a, b: (a * b).sum(1), *shaped((3, 40_001), (40_001,))),
    ],
)
def test_a_long_product_is_sharded_along_its_depth(make):
    a, b = values(3, 40_001), values(40_001)
    with ThreadPoolExecutor() as executor:
        program = make()
        got = shard(program, (program.params[0].name, 1), 4).run(executor, a, b)
    np.testing.assert_allclose(got, a.astype(float) @ b, rtol=1e-4)


@pytest.mark.parametrize(
    "of", [f32[M, N], f32[2, 5000], tir.f64[M, N], tir.f64[2, 2**21], tir.f64[2, 3_000_001]]
)
def test_a_long_sum_can_be_made_plain_again(of):
    rows, columns = of.shape
    header = f"def einsum(A: {of.dtype}[{rows}, {columns}], Out: {of.dtype}[{rows}]):\n"
    plain = tir.parse(
        f"{header} for i in range({rows}):\n  Out[i] = tir.sum(A[i, k] for k in range({columns}))"
    )
    assert with_plain_sums(tir.einsum("ik->i", of)) == plain


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("k_block * 1024", "k_block * 1000"),
        ("k + 4096", "k + 4095"),
        ("k_block in range(5)", "k_block in range(4)"),
    ],
)
def test_what_only_resembles_blocks_is_left_alone(old, new):
    text = str(tir.einsum("ik->i", tir.f64[2, 5000]))
    assert old in text
    assert with_plain_sums(program := tir.parse(text.replace(old, new))) == program


def shaped(*shapes):
    return [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]


def test_ordinary_sums_are_written_plainly():
    programs = [
        tir.einsum("ik,kj", f32[M, N], f32[N, M]),
        tir.einsum("ik,kj", f32[512, 2**17], f32[2**17, 512]),
        tir.from_jax(jnp.dot, *shaped((1, 28672), (28672, 8192))),
        tir.from_jax(jax.nn.softmax, *shaped((64, 8192))),
        tir.from_jax(jax.nn.standardize, *shaped((64, 8192))),
    ]
    for program in programs:
        assert not [
            one.name for one in program.temporaries if one.name.endswith(("_wide", "_parts"))
        ]


def divided_last(q, k, v):
    scores = q @ k.T
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    return weights @ v / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize("attend", [lambda q, k, v: jax.nn.softmax(q @ k.T / 8) @ v, divided_last])
def test_attention_to_many_keys_is_still_fused(attend):
    (found,) = find_attention(tir.from_jax(attend, *shaped((64, 64), (2**17, 64), (2**17, 64))))
    assert found.refusal is None
