"""One rule serves contractions that are no plain matmul."""

import re

import numpy as np
import pytest
from plain_python import assert_runs_as

import tir
from tir.codegen import build
from tir.schedule import auto_schedule

HEAD = (
    "def f(A: {0}[19, 11], B: {0}[11, 21], C: {1}[19, 21]):\n for i, j in tir.grid(19, 21):\n  C[i,"
    " j] = "
)
FUSED = """
def f(A: f32[19, 11], B: f32[11, 35], Bias: f32[35], C: f32[19, 35]):
    X = tir.alloc(f32[19, 11])
    Y = tir.alloc(f32[11, 35])
    T = tir.alloc(f32[19, 35])
    for i, k in tir.grid(19, 11):
        X[i, k] = abs(A[i, k])
    for k, j in tir.grid(11, 35):
        Y[k, j] = B[k, j] + 1
    for i, j in tir.grid(19, 35):
        T[i, j] = tir.sum(X[i, k] * Y[k, j] for k in range(11))
    for i, j in tir.grid(19, 35):
        C[i, j] = tir.maximum(T[i, j] + Bias[j], 0)
"""
KINDS = {
    "int8": HEAD.format("i8", "i32") + "tir.sum(i32(A[i, k]) * i32(B[k, j]) for k in range(11))",
    "max-plus": HEAD.format("f32", "f32") + "tir.max(A[i, k] + B[k, j] for k in range(11))",
    "halves": HEAD.format("f16", "f16") + "tir.sum(f32(A[i, k]) * f32(B[k, j]) for k in range(11))",
    "fused": FUSED,
    "convolution": """
def f(A: f32[8, 5, 29], W: f32[18, 8, 2, 3], C: f32[18, 4, 27]):
    for o, y, x in tir.grid(18, 4, 27):
        C[o, y, x] = tir.sum(
            W[o, c, r, s] * A[c, y + r, x + s] for c in range(8) for r in range(2) for s in range(3)
        )
""",
    "short rows": """
def f(A: f32[18, 9], B: f32[9, 11, 2], C: f32[18, 11, 2]):
    for i, a, b in tir.grid(18, 11, 2):
        C[i, a, b] = tir.sum(A[i, k] * B[k, a, b] for k in range(9))
""",
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_kind_gets_register_tiles(kind):
    sch = auto_schedule(tir.parse(KINDS[kind]))
    assert {"rfactor", "unroll", "vectorize"} <= {step.name for step in sch.trace}
    assert ("reindex" in str(sch.trace)) == (kind == "short rows")
    assert_runs_as(build(sch.program), KINDS[kind])


def test_prologues_and_the_epilogue_join_the_nest():
    program = auto_schedule(tir.parse(FUSED)).program
    assert len(program.body) == 1
    assert not {"X", "Y"} & set(program.buffers)


@pytest.mark.parametrize("threads", ["1", "2"])
@pytest.mark.parametrize(
    "spec, extent", [("imjn,lnkm->ijkl", 100), ("ikl,ljk->ij", 500), ("kba,jk->ajb", 500)]
)
def test_no_operand_is_copied_whole(monkeypatch, threads, spec, extent):
    monkeypatch.setenv("OMP_NUM_THREADS", threads)
    types = [tir.f32[(extent,) * len(term)] for term in spec.partition("->")[0].split(",")]
    sch = auto_schedule(tir.einsum(spec, *types))
    assert ("parallel" in str(sch.trace)) == (threads == "2")
    assert (
        0 < build(sch.program).scratch_bytes() < 8 * 2**20 * int(threads)
    )  # the large operand has 400 MB or more


@pytest.mark.parametrize("rows", [1, 4, 19])
@pytest.mark.parametrize("grain, vectors", [(15, "i"), (5, "k")])
def test_vectors_follow_an_operand_that_is_far_larger_than_the_result(rows, grain, vectors):
    """Unless its last axis would leave them mostly empty."""
    types = tir.f32[13, 12, 31, grain], tir.f32[rows, 12, 13]
    program = tir.einsum("nmki,jmn->ijk", *types)
    product = auto_schedule(program, "c:x86-64-v4").program
    assert (
        re.search(r"for (\w)\w* in tir.vectorized\(\d+\):\s+(if .*\s+)?.*_rf", str(product))[1]
        == vectors
    )

    a, b = (
        np.random.default_rng(0).integers(-3, 4, one.shape).astype(np.float32)
        for one in program.params[:2]
    )
    np.testing.assert_array_equal(
        build(auto_schedule(program).program)(a, b), np.einsum("nmki,jmn->ijk", a, b)
    )
