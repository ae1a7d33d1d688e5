"""`as_torch` and `as_jax`, and calls with those libraries' arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.testing import assert_close
from with_torch import normal

import tir
from tir.codegen import build

# It has a scalar, a temporary, a constant, an output among its inputs, and a sparse output.
PAIRS = """
def pairs(X: f32[N + 1], Y: f32[N], scale: f32, At: i32[()], Marks: i32[N]):
    T = tir.alloc(f32[N + 1])
    Two = tir.constant(f32[1], [2])
    for i in range(N + 1):
        T[i] = X[i] * X[i] * Two[0]
    for i in range(N):
        Y[i] = T[i + 1] * scale
    Marks[At[()]] = 1
"""
SLOPE = """
def slope(X: f32[N + 1], scale: f32, At: i32[()], dY: f32[N], dX: f32[N + 1]):
    for i in range(N + 1):
        dX[i] = 4 * scale * X[i] * dY[i - 1] if i > 0 else 0
"""
ADD = "def add(Total: f32[N], X: f32[N]):\n for i in range(N):\n  Total[i] += X[i]"
DOUBLE = (
    "def double(X: f32[M, N], Y: f32[M, N]):\n for i, j in tir.grid(M, N):\n  Y[i, j] = 2 * X[i, j]"
)


def kernel(text):
    return build(tir.parse(text))


def test_a_torch_operator():
    pairs = kernel(PAIRS).as_torch(backward=kernel(SLOPE))
    x, at = normal(6).requires_grad_(), torch.tensor(1, dtype=torch.int32)
    torch.library.opcheck(pairs, (x, 0.5, at))

    class Module(torch.nn.Module):
        def forward(self, x):
            y, marks = pairs(x.exp(), 0.5, at)
            return y + marks

    def want(x):
        return x[..., 1:].exp() ** 2 + (torch.arange(x.shape[-1] - 1) == 1)

    torch.compiler.reset()
    y = torch.compile(Module(), backend="tir", fullgraph=True)(x)
    assert_close(y, want(x))
    assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(want(x).sum(), x))
    exported = torch.export.export(Module(), (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    assert_close(exported.module()(normal(9)), want(normal(9)))
    assert_close(torch.vmap(Module(), 1)(normal(5, 3)), want(normal(5, 3).T))


def test_a_torch_operator_that_updates_its_argument():
    add, total = kernel(ADD).as_torch(), torch.ones(3)
    torch.library.opcheck(add, (total, normal(3)))
    assert add(total, torch.ones(3)) is None and total.tolist() == [2, 2, 2]


def test_a_jax_function():
    pairs, x = kernel(PAIRS).as_jax(backward=kernel(SLOPE)), normal(4, 6).numpy()
    mapped = jax.jit(jax.vmap(pairs, (0, None, 0)))
    y, marks = mapped(x, 0.5, jnp.arange(4))
    np.testing.assert_allclose(y, x[:, 1:] ** 2, rtol=1e-6)
    np.testing.assert_array_equal(marks, np.eye(4, 5))
    assert "callback" not in mapped.lower(x, 0.5, jnp.arange(4)).as_text()
    slope = jax.grad(lambda x: pairs(x, 0.5, 0)[0].sum())(x[0])
    np.testing.assert_allclose(slope, [0, *2 * x[0, 1:]], rtol=1e-6)
    with pytest.raises(Exception, match="pairs: an index of Marks is out of bounds"):
        pairs(x[0], 0.5, 5)[0].block_until_ready()


def test_in_jax_an_updated_argument_is_a_result():
    total = jnp.ones(3)
    assert kernel(ADD).as_jax()(total, total).tolist() == [2, 2, 2] and total.tolist() == [1, 1, 1]


@pytest.mark.parametrize("wrap", ["as_torch", "as_jax"])
def test_refusals(wrap):
    pairs = getattr(kernel(PAIRS), wrap)
    with pytest.raises(tir.CallError, match="must take the inputs and the outputs' gradients"):
        pairs(backward=kernel(DOUBLE))
    with pytest.raises(tir.CallError, match="must be a kernel"):
        pairs(backward=tir.parse(SLOPE))
    with pytest.raises(tir.CallError, match="updates Total in place"):
        getattr(kernel(ADD), wrap)(backward=kernel(ADD))
    x = torch.ones(3) if wrap == "as_torch" else jnp.ones(3)
    with pytest.raises(
        tir.CallError, match=r"X is float32\[3\], but the program takes f32\[M, N\]"
    ):
        getattr(kernel(DOUBLE), wrap)()(x)


def test_repeated_calls_with_tensors_skip_no_check(monkeypatch):
    double, x, y = kernel(DOUBLE), normal(3, 3), torch.empty(3, 3)
    for _ in range(2):
        double(x, y), double(x), double(jnp.ones((3, 3)))
    for odd in x.T, torch._neg_view(x), x[:1].expand(3, 3):
        assert_close(double(odd), 2 * odd)
    with pytest.warns(UserWarning, match="requires grad"):
        double(x.clone().requires_grad_())
    with pytest.raises(tir.CallError, match="overlaps"):
        double(x, x)
    with pytest.raises(tir.CallError, match="has dtype i32"):
        double(x.int())

    monkeypatch.delattr(type(double._runner), "call")  # from here on, only call.c can answer
    version = y._version
    assert double(-x, y) is None and y._version > version
    assert_close((y, double(x)), (-2 * x, 2 * x))
    doubled = double(jnp.ones((3, 3)))
    assert isinstance(doubled, jax.Array) and doubled.sum() == 18
