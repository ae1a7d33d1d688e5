import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tir
from tir.codegen import build, validate
from tir.codegen.lower import lower
from tir.codegen.nodes import allocated
from tir.schedule import Schedule, Trace, auto_schedule, find_attention

LOWEST = np.finfo(np.float32).min


def scores(q, k):
    return jnp.einsum("hqd,hkd->hqk", q, k) / 3


def band(s, before=10**6):
    gap = jnp.arange(s.shape[-2])[:, None] - jnp.arange(s.shape[-1])
    return (gap >= 0) & (gap < before)


def divided_last(s, v):
    e = jnp.exp2(s - s.max(-1, keepdims=True))
    return e @ v / e.sum(-1, keepdims=True)


def with_sink(s, v):
    top = jnp.maximum(s.max(-1, keepdims=True), 2.0)
    e = jnp.exp(s - top)
    return e / (e.sum(-1, keepdims=True) + jnp.exp(2.0 - top)) @ v


def transposed(q, k, v, keep):
    weights = jax.nn.softmax(jnp.where(keep.T, jnp.einsum("hkd,hqd->hkq", k, q), -1e9), axis=1)
    return jnp.einsum("hkd,hkq->qhd", v, weights)


def grouped(q, k, v, keep):
    q = jnp.concatenate([q, q * 2]).swapaxes(0, 1)
    return jax.nn.dot_product_attention(
        q, k.swapaxes(0, 1), k.swapaxes(0, 1) + 1, mask=keep, is_causal=True
    )


def in_half(q, k, v, keep):
    q, k, v = (x.astype(jnp.float16) for x in (q, k, v))
    return (
        jax.nn.softmax(jnp.where(keep, scores(q, k).astype(jnp.float32), -1e4)).astype(jnp.float16)
        @ v
    ).astype(jnp.float32)


SPELLINGS = {
    "no mask": lambda q, k, v, keep: jax.nn.softmax(q @ k.mT) @ v,
    "select": lambda q, k, v, keep: jax.nn.softmax(jnp.where(~keep, LOWEST, scores(q, k))) @ v,
    "addition": lambda q, k, v, keep: jax.nn.softmax(scores(q, k) * keep - 1e4 * (1 - keep)) @ v,
    "minus infinity": lambda q, k, v, keep: (
        jax.nn.softmax(jnp.where(keep, 2 * jnp.tanh(scores(q, k)), -jnp.inf)) @ v
    ),
    "softmax's own mask": lambda q, k, v, keep: jax.nn.softmax(scores(q, k), where=keep) @ v,
    "a window, divided last": lambda q, k, v, keep: divided_last(
        jnp.where(band(s := scores(q, k), 20), s, -jnp.inf), v
    ),
    "a sink, and a key mask": lambda q, k, v, keep: with_sink(
        jnp.where(keep[0], scores(q, k), -jnp.inf), v
    ),
    "dropout": lambda q, k, v, keep: jnp.where(keep, jax.nn.softmax(scores(q, k)) / 0.7, 0) @ v,
    "by log-sum-exp": lambda q, k, v, keep: (
        jnp.exp((s := scores(q, k)) - jax.nn.logsumexp(s, -1, keepdims=True)) @ v
    ),
    "by log-softmax": lambda q, k, v, keep: jnp.exp(jax.nn.log_softmax(scores(q, k))) @ v,
    "no maximum": lambda q, k, v, keep: (e := jnp.exp(scores(q, k))) / e.sum(-1, keepdims=True) @ v,
    "two products": lambda q, k, v, keep: (
        jax.nn.softmax(scores(q, k) + scores(q[..., :2], k[..., 3:5])) @ v
    ),
    "keys first": transposed,
    "grouped queries": grouped,
    "in half": in_half,
}


def arrays(queries, keys, depth=5, width=7):
    rng = np.random.default_rng(0)
    q, k, v = (
        rng.standard_normal(shape, np.float32)
        for shape in ((2, queries, depth), (2, keys, depth), (2, keys, width))
    )
    keep = rng.random((queries, keys)) < 0.7
    keep[5:6] = keep[7:8, : keys * 2 // 3] = (
        False  # a row with no key, and one whose first tiles have none
    )
    return q, k, v, keep


def check(function, *shape, tolerance=2e-5):
    args = arrays(*shape)
    sch = auto_schedule(tir.from_jax(function, *args))
    kernel = build(sch.program)
    np.testing.assert_allclose(
        kernel(*args), function(*map(jnp.asarray, args)), rtol=tolerance, atol=tolerance
    )
    return sch, kernel


def assert_no_matrix(kernel, queries, keys):
    sizes = [np.prod(one.shape) for one in allocated(lower(kernel.program, 32).body).values()]
    assert max(sizes) < queries * keys


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_is_fused_and_keeps_its_meaning(name):
    _, kernel = check(SPELLINGS[name], 75, 150, tolerance=4e-3 if name == "in half" else 2e-5)
    assert_no_matrix(kernel, 75, 150)


@pytest.mark.parametrize("shape", [(1, 300), (3, 131), (48, 128, 8, 8), (9, 2), (30, 70, 2, 2)])
def test_any_lengths(shape):
    sch, _ = check(SPELLINGS["select"], *shape)
    assert "fuse_reductions" in str(sch.trace)


def test_one_query_of_one_head():
    sch, _ = check(lambda q, k, v, keep: jax.nn.softmax(k[0] @ q[0, 0]) @ v[0], 1, 70)
    assert "fuse_reductions" in str(sch.trace)


HANDWRITTEN = """
def attention(Q: f32[N, D], K: f32[N, D], V: f32[N, D], Out: f32[N, D]):
    S = tir.alloc(f32[N, N])
    Top = tir.alloc(f32[N])
    Sum = tir.alloc(f32[N])
    for i in range(N):
        for j in range(N):
            S[i, j] = tir.sum(Q[i, d] * K[j, d] for d in range(D))
        Top[i] = tir.max(S[i, j] for j in range(N) if j <= i)
        Sum[i] = tir.sum(tir.exp(S[i, j] - Top[i]) for j in range(N) if j <= i)
        for d in range(D):
            Out[i, d] = tir.sum(
                tir.exp(S[i, j] - Top[i]) / Sum[i] * V[j, d] for j in range(N) if j <= i
            )
"""


def test_a_handwritten_one_of_any_length_needs_no_more_scratch_for_more_keys():
    program = tir.parse(HANDWRITTEN).specialize(D=6)
    sch = auto_schedule(program)
    validate(sch.program, program, sizes=[{"N": n} for n in (0, 1, 25, 131)])
    kernel = build(sch.program)
    assert kernel.scratch_bytes(N=10_000) <= 10 * max(kernel.scratch_bytes(N=1000), 1)


def test_skipping_is_in_the_trace_and_can_be_turned_off():
    def causal(q, k, v, keep):
        return jax.nn.softmax(jnp.where(band(s := scores(q, k)), s, -jnp.inf)) @ v

    args = arrays(20, 140)
    args[2][:, -1] = np.nan
    program = tir.from_jax(causal, *args)
    skipping, exact = auto_schedule(program), auto_schedule(program, skip_neutral=False)
    assert "assume_finite=['v']" in str(skipping.trace) and "skip_neutral" not in str(exact.trace)
    assert (
        np.isfinite(build(skipping.program)(*args)).all()
        and np.isnan(build(exact.program)(*args)).all()
    )
    Trace.from_json(skipping.trace.to_json()).apply(again := Schedule(program))
    validate(tir.parse(str(again.program)), program)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (
            lambda q, k, v, keep: jax.nn.softmax(scores(q, k)) @ v,
            "dot -> reduce_max -> reduce_sum -> out: fused",
        ),
        (
            lambda q, k, v, keep: jax.nn.softmax(scores(q, k), axis=1) @ v,
            "do not all reduce along one axis",
        ),
        (lambda q, k, v, keep: (p := jax.nn.softmax(scores(q, k)), p @ v), "must be stored whole"),
        (
            lambda q, k, v, keep: jax.nn.standardize(scores(q, k), algorithm="stable") @ v,
            "no factor repairs",
        ),
    ],
)
def test_users_can_ask_what_was_found(function, reason):
    (found,) = find_attention(tir.from_jax(function, *arrays(9, 12)))
    assert reason in str(found)
