"""What recognizes a pattern still does when inlining has left `tir.rounded` in it."""

import numpy as np
import pytest
from plain_python import schedule

from tir.analysis.work import operations
from tir.codegen import build, validate
from tir.schedule import auto_schedule

ATTENTION = """
def f(A: f32[5, 21], V: f32[21, 3], Out: f32[5, 3]):
    S = tir.alloc(f32[5, 21])
    Top = tir.alloc(f32[5])
    Sum = tir.alloc(f32[5])
    P = tir.alloc(f32[5, 3, 21])
    for i, k in tir.grid(5, 21):
        S[i, k] = {score}
    for i in range(5):
        Top[i] = tir.max(S[i, k] for k in range(21))
    for i in range(5):
        Sum[i] = tir.sum(tir.exp(S[i, k] - Top[i]) for k in range(21))
    for i, d, k in tir.grid(5, 3, 21):
        P[i, d, k] = tir.exp(S[i, k] - Top[i]) / Sum[i] * V[k, d]
    for i, d in tir.grid(5, 3):
        Out[i, d] = tir.sum(P[i, d, k] for k in range(21))
"""
SCALING = """    T = tir.alloc(f32[5, 21])
    for i, k in tir.grid(5, 21):
        T[i, k] = A[i, k] * 0.3
    S = """
PRODUCT = """
def f(A: f16[64, 32], B: f16[32, 64], C: f32[64, 64]):
    P = tir.alloc(f32[64, 64, 32])
    for i, j, k in tir.grid(64, 64, 32):
        P[i, j, k] = f32(A[i, k]) * f32(B[k, j])
    for i, j in tir.grid(64, 64):
        C[i, j] = tir.sum(P[i, j, k] for k in range(32))
"""


@pytest.mark.parametrize("inlined", [(), ("S", "P")], ids=["stored", "inlined"])
@pytest.mark.parametrize(
    "score", ["A[i, k] * 1.3e10", "A[i, k] * 1.3e10 if k <= 4 * i else -tir.inf"]
)
def test_fused_reductions_of_large_scaled_scores(score, inlined):
    sch = schedule(ATTENTION.format(score=score))
    plain = build(sch.program)
    for name in inlined:
        sch.compute_inline(name)
    outer, _ = sch.split(sch.get_loops("Top")[1], [None, 4])
    for name in ("Sum", "Out"):
        sch.fuse_reductions(name, outer)
    a, v = (
        np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((5, 21), (21, 3))
    )
    np.testing.assert_allclose(build(sch.program)(a, v), plain(a, v), rtol=1e-6, equal_nan=False)


def test_a_mask_is_rewritten():
    sch = schedule(
        ATTENTION.format(score="T[i, k] if k <= 4 * i else -tir.inf").replace("    S = ", SCALING)
    )
    original = sch.program
    sch.compute_inline("T")
    sch.rewrite_mask("S", "add", assume_finite=["A"])
    assert "tir.rounded(A[i, k] * 0.3) + " in str(sch.program)
    validate(sch.program, original)


def test_a_contraction_gets_tensor_cores_and_counts_the_same_work():
    sch = schedule(PRODUCT)
    original = sch.program
    sch.compute_inline("P")
    assert "tir.rounded" in str(sch.program) and operations(sch.program) == operations(original)
    scheduled = auto_schedule(sch.program, "cuda:sm_80").program
    assert "tir.tensorize" in str(scheduled)
    validate(scheduled, original, "cuda:sm_80", emulate=True)
