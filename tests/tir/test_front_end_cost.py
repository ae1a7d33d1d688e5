"""A layer costs the front ends the same, however many came before it. Work is counted in calls."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tir
from tir import f32

# The variable makes the parser read its statements again, and every name needs a suffix.
LAYER = """
    for i in range(4):
        total = 0
        for k in range(3):
            total += X[i] * k
        X[i] = total + tir.sum(X[k] for k in range(2))"""


def parsed(layers):
    return tir.parse("def f(X: f32[4]):" + LAYER * layers)


def built(layers):
    b = tir.Builder("f")
    X = b.arg("X", f32[4])
    for _ in range(layers):
        last, X = X, b.alloc("X", f32[4])
        with b.grid(i=4) as (i,):
            b.reduce(X[i], "sum", lambda k, last=last: last[k], k=i + 1)
    return b.finish()


def traced(layers):
    def network(x, w):
        for _ in range(layers):
            x = x + jnp.tanh(x @ w)
        return x

    # Over a long product, the front end searches the residual stream for an attention.
    shapes = (2, 1100), (1100, 1100)
    return tir.from_jax(network, *(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))


def calls_in(work, *args):
    count = 0

    def note(frame, event, arg):
        nonlocal count
        count += event == "call"

    sys.setprofile(note)
    try:
        work(*args)
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("make", [parsed, built, traced])
def test_work_grows_as_the_layers_do(make):
    make(16)  # so that both runs find the caches full
    assert calls_in(make, 16) < 5 * calls_in(make, 4)


def test_statements_that_are_read_again_leave_nothing_behind():
    x = np.arange(4, dtype=np.float32)
    want = x.copy()
    for i in [*range(4)] * 3:
        want[i] = 3 * want[i] + want[:2].sum()
    program = parsed(3)
    tir.interpret(program, x)
    np.testing.assert_array_equal(x, want)
    totals = [buffer.name for buffer in program.temporaries if buffer.name.startswith("total")]
    assert totals == ["total", "total_1", "total_2"]


def test_layers_share_a_constant():
    table = np.array([3, 1, 4, 1], np.float32)
    layer = jax.jit(lambda x: jnp.sin(x) * table)
    program = tir.from_jax(lambda x: layer(layer(x)), table)
    assert len(program.constants) == 1
    np.testing.assert_allclose(tir.interpret(program, table), layer(layer(table)), rtol=1e-5)
