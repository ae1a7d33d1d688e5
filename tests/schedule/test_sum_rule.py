"""`auto_schedule` on long sums that were written plainly.

Equal terms are the worst case for drift.
"""

import numpy as np
import pytest
from on_cuda import AMPERE, HOPPER, runnable
from plain_python import MATMUL

import tir
from tir.codegen import build
from tir.ir.stmt import For
from tir.ir.traversal import find
from tir.schedule import auto_schedule

HEAD = "def f(A: f32[M, N], X: f32[N], Y: f32[M], S: f32[{}]):\n "
SUMS = {
    "all": ("()", "S[()] = tir.sum(A[i, j] for i in range(M) for j in range(N))", "ij->"),
    "rows": ("M", "for i in range(M):\n  S[i] = tir.sum(A[i, j] for j in range(N))", "ij->i"),
    "columns": ("N", "for j in range(N):\n  S[j] = tir.sum(A[i, j] for i in range(M))", "ij->j"),
    "updates": ("N", "for i, j in tir.grid(M, N):\n  S[j] += A[i, j]", "ij->j"),
    "matrix times vector": (
        "M",
        "for i in range(M):\n  S[i] = tir.sum(A[i, j] * X[j] for j in range(N))",
        "ij->i",
    ),
    "vector times matrix": (
        "N",
        "for j in range(N):\n  S[j] = tir.sum(Y[i] * A[i, j] for i in range(M))",
        "ij->j",
    ),
}


def check(name, shape, is_fixed, target, rtol):
    of, text, spec = SUMS[name]
    program = tir.parse(HEAD.format(of) + text)
    program = program.specialize(M=shape[0], N=shape[1]) if is_fixed else program
    scheduled = auto_schedule(program, target).program
    a = np.full(shape, 0.1, np.float32)
    a[-1, -1] = a[0, 0] = 300
    want = np.einsum(spec, a.astype(float))
    got = np.zeros(want.shape, np.float32)
    kernel = build(scheduled) if target == "c" else runnable(scheduled, target)
    kernel(a, np.ones(shape[1], np.float32), np.ones(shape[0], np.float32), got)
    np.testing.assert_allclose(got, want, rtol)


TALL, WIDE = (1_000_003, 3), (2, 3_000_017)


@pytest.mark.parametrize("is_fixed", [True, False])
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("all", TALL),
        ("all", WIDE),
        ("rows", WIDE),
        ("columns", TALL),
        ("updates", TALL),
        ("matrix times vector", WIDE),
        ("vector times matrix", TALL),
    ],
)
def test_a_long_sum_does_not_drift(name, shape, is_fixed):
    check(name, shape, is_fixed, "c", rtol=5e-5)


@pytest.mark.parametrize("name", SUMS)
def test_a_symbolic_sum_may_turn_out_short(name):
    check(name, (5, 3), False, "c", rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "shape", "is_fixed"),
    [
        ("all", (600_011, 1), True),
        ("rows", (1, 6_000_011), False),
        ("columns", (200_003, 3), False),
        ("vector times matrix", (200_003, 3), True),
    ],
)
def test_on_cuda(name, shape, is_fixed):
    check(name, shape, is_fixed, AMPERE, rtol=2e-5)


@pytest.mark.parametrize("target", [AMPERE, HOPPER])
def test_blocks_of_a_long_product_run_on_tensor_cores(target):
    depth = 2**15 + 200
    text = MATMUL.replace("f32[M, K]", "f16[M, K]").replace("f32[K, N]", "f16[K, N]")
    program = tir.parse(
        text.replace("A[i, k] * B[k, j]", "f32(A[i, k]) * f32(B[k, j])")
    ).specialize(M=16, N=16, K=depth)
    scheduled = auto_schedule(program, target).program
    assert "C_rf" in scheduled.buffers and any(
        "mma" in (loop.intrinsic or "") for loop in find(scheduled, For)
    )
    a, b = np.random.default_rng(0).integers(-2, 3, (2, 16, depth)).astype(np.float16)
    assert np.array_equal(
        runnable(scheduled, target)(a, b.T.copy()), a.astype(np.float32) @ b.T.astype(np.float32)
    )
