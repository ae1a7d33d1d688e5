"""Windows, scatters, scans and control flow from JAX; donated arguments and symbolic shapes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from with_jax import check, normal, temporaries

import tir
from tir.codegen import build
from tir.ir.arith import is_affine
from tir.ir.expr import Load
from tir.ir.traversal import find
from tir.schedule import auto_schedule


def with_gradients(fn):
    def both(*args):
        y, pull_back = jax.vjp(fn, *args)
        return y, pull_back(jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))

    return both


CONVOLUTIONS = {
    "1-D": ((2, 3, 11), (4, 3, 3), {"window_strides": (2,), "padding": [(3, -1)]}),
    "channels last": (
        (2, 7, 6, 3),
        (3, 2, 3, 5),
        {
            "window_strides": (2, 1),
            "padding": "SAME",
            "dimension_numbers": ("NHWC", "HWIO", "NHWC"),
        },
    ),
    "groups": (
        (1, 6, 8, 7),
        (4, 3, 2, 3),
        {
            "window_strides": (1, 2),
            "padding": "VALID",
            "rhs_dilation": (2, 1),
            "feature_group_count": 2,
        },
    ),
    "transposed 3-D": (
        (1, 2, 3, 2, 4),
        (3, 2, 2, 2, 3),
        {"window_strides": (1, 1, 1), "padding": [(1, 1)] * 3, "lhs_dilation": (2, 1, 3)},
    ),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name):
    x, w, settings = CONVOLUTIONS[name]
    fn = with_gradients(lambda x, w: lax.conv_general_dilated(x, w, **settings))
    check(fn, normal(*x), normal(*w), atol=1e-4, scheduled=name == "groups")


def test_pooling():
    def pools(x):
        extreme = with_gradients(
            lambda y: lax.reduce_window(y, -jnp.inf, lax.max, (3, 2, 1), (2, 1, 1), "SAME")
        )
        total = with_gradients(
            lambda y: lax.reduce_window(y, 0.0, lax.add, (2, 3, 1), (2, 2, 1), "SAME")
        )
        least = lambda y: lax.reduce_window(y, jnp.inf, lax.min, (2, 2, 2), (1, 1, 1), "VALID")  # noqa: E731
        spread = lax.reduce_window(
            x, 0.0, lax.add, (2, 2, 1), (1, 1, 1), [(1, 0)] * 3, (2, 1, 1), (1, 2, 1)
        )
        return extreme(x), total(x), jax.jvp(least, (x,), (x[::-1],)), spread

    check(pools, normal(7, 6, 2).round())  # with ties


def test_scatters():
    def scatters(x, at):
        rows = x[:1] + at[:, None]
        return (
            x.at[:, 3].set(7),
            x.at[1::2].multiply(2),
            x.at[at].add(rows),
            x.at[at].subtract(rows),
            x.at[at].max(rows, mode="clip"),
            x.at[at, at[::-1]].min(-1.0),
            jax.vmap(lambda row, i: row.at[i].set(0))(x, at[:4]),
            jax.ops.segment_sum(rows, at, 3),
            jnp.bincount(at, length=4),
            with_gradients(lambda y: y[at] ** 2)(x),
            with_gradients(lambda y: y.at[1].set(y[2] * y[3]))(x),
        )

    check(scatters, normal(4, 5), np.array([0, -1, 3, 4, 0, -6, 2], np.int32), scheduled=True)


def test_cumulative_operations():
    def running(x):
        kinds = lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp
        results = [kind(x, axis, reverse=axis == 1) for kind in kinds for axis in (0, 1, 2)]
        return results, jnp.cumsum(x > 0), with_gradients(lambda y: jnp.cumprod(y, 1))(x)

    check(running, normal(3, 4, 1))


def test_a_long_running_sum_does_not_drift():
    x = np.full(2**20, 0.1, np.float32)
    got = build(tir.from_jax(jnp.cumsum, x))(x)
    np.testing.assert_allclose(got, np.cumsum(x, dtype=float), rtol=1e-7)


def recurrent(w, rows):
    def step(state, row):
        h, previous = state
        return (jnp.tanh(h @ w + row), h), previous.sum() * h

    (last, _), stacked = lax.scan(step, (rows[0], rows[1]), rows, reverse=True)
    return stacked + last


def nested(w, rows):
    def outer(i, total):
        inner = lax.fori_loop(0, 3, lambda j, y: y.at[j].add(rows[i, j + 1] * y[j + 1]), total[i])
        return total.at[i + 1].set(lax.cond(inner[0] > 0, lambda y: y @ w, jnp.sin, inner))

    return lax.fori_loop(1, 5, outer, rows)


@pytest.mark.parametrize("fn", [recurrent, nested])
def test_loops_and_their_gradients(fn):
    check(with_gradients(fn), normal(4, 4) / 2, normal(6, 4), atol=1e-4, scheduled=True)


def test_a_loop_swaps_what_it_carries():
    def fibonacci(a, b, count):
        return lax.fori_loop(2, count, lambda i, pair: (pair[1], pair[0] + pair[1][::-1]), (a, b))

    for count in 7, 2, -3:
        check(fibonacci, normal(3), normal(3) + 1, count)


def test_the_counter_of_a_loop_is_an_affine_index():
    program = check(lambda x: lax.fori_loop(1, 9, lambda i, y: y.at[i].add(y[i - 1]), x), normal(9))
    assert all(is_affine(one) for load in find(program, Load) for one in load.indices)
    assert not any(program.buffers[name].shape == (9,) for name in temporaries(program))


@pytest.mark.parametrize("which", [-1, 1, 2])
def test_only_the_chosen_branch_counts(which):
    branches = [lambda x: (x @ x, 1), lambda x: (x / 0, 2), lambda x: (x.cumsum(0), 3)]
    check(lambda n, x: lax.switch(n, branches, x), which, normal(3, 3))


def test_special_functions():
    def functions(x):
        unary = lax.cbrt, lax.lgamma, lax.digamma, lambda y: lax.erf_inv(y / 9)
        return [f(x) for f in unary], lax.clz(x.astype("i4")), lax.nextafter(x, x[::-1]) - x

    x = np.array([0, 1e-6, 0.3, 1, 2, 8.99, 9, 30, 1e8, -0.4, -1, -2.5, -9, np.inf, np.nan], "f4")
    check(functions, x, rtol=1e-4, atol=2e-6)


def test_a_donated_cache_is_updated_in_place():
    def step(cache, row, at):
        keys = lax.dynamic_update_slice(cache["k"], row[None], (at, 0))
        values = cache["v"].at[at].set(cache["k"][at] + 1).at[0].add(1)  # reads the old keys
        return {"k": keys, "v": values}, keys.sum(0)

    ours, row = {"k": normal(50, 6), "v": np.zeros((50, 6), "f4")}, normal(6)
    theirs = jax.tree.map(jnp.array, ours)
    program = tir.from_jax(step, ours, row, 0, donate_argnames=["cache"])
    kernel = build(auto_schedule(program).program)
    for at in 3, 8, 3:
        theirs, total = step(theirs, row, at)
        np.testing.assert_allclose(kernel(ours["k"], ours["v"], row, at), total, atol=1e-5)
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)

    def simple(cache, row, at):
        return lax.dynamic_update_slice(cache, row[None], (at, 0)).at[0].add(1)

    assert not tir.from_jax(simple, ours["k"], row, 0, donate_argnames="cache").temporaries


def test_donated_arguments_are_all_read_before_they_change():
    def shuffled(a, b):
        return b + a.T, a[::-1]

    a, b = normal(3, 3), normal(3, 3) + 1
    want = [np.array(one) for one in shuffled(a, b)]
    build(tir.from_jax(shuffled, a, b, donate_argnames=["a", "b"]))(a, b)
    np.testing.assert_array_equal([a, b], want)


@pytest.mark.parametrize(
    ("name", "message"), [("y", "no argument named 'y'"), ("x", "no result has the shape")]
)
def test_a_donation_that_cannot_be_used(name, message):
    with pytest.raises(tir.ProgramError, match=message):
        tir.from_jax(lambda x: x[1:], normal(3), donate_argnames=[name])


def test_symbolic_shapes():
    def model(x, w):
        flat = jnp.tanh(x.reshape(-1, 6) @ w).reshape(*x.shape[:2], 2, 2)
        scores = jnp.einsum("bqhd,bkhd->bhqk", flat, flat)
        causal = jnp.arange(x.shape[1])[:, None] >= jnp.arange(x.shape[1])
        return (
            jax.nn.softmax(jnp.where(causal, scores, -jnp.inf)),
            jnp.concatenate([x[:, 1:], x[:, -1:] / x.shape[1]], 1),
            x[:, ::2].cumsum(1),
            lax.scan(lambda h, row: (h + row, h), x[0], x)[1],
            x.mean((0, 1)),
        )

    example, w = jax.ShapeDtypeStruct(export.symbolic_shape("b, n, 6"), "f4"), normal(6, 4)
    program = tir.from_jax(model, example, w)
    assert tir.parse(str(program)) == program
    assert all(is_affine(one) for load in find(program, Load) for one in load.indices)
    kernel = build(auto_schedule(program).program)
    for x in normal(1, 1, 6), normal(3, 20, 6):
        for got, want in zip(kernel(x, w), model(x, w), strict=True):
            np.testing.assert_allclose(got, want, atol=1e-5)
