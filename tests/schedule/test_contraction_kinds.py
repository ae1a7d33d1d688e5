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


def einsum_on(spec, extents):
    """The program, and whole numbers for it."""
    shapes = [[extents[axis] for axis in term] for term in spec.partition("->")[0].split(",")]
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-3, 4, shape).astype(np.float32) for shape in shapes]
    return tir.einsum(spec, *(tir.f32[array.shape] for array in arrays)), arrays


@pytest.mark.parametrize(
    "i, j, k, n, along",
    [
        (15, 1, 31, 13, "i"),  # the first operand is far larger than the result
        (15, 19, 31, 13, "i"),
        (15, 40, 31, 13, "k"),
        (5, 4, 31, 13, "k"),  # i would leave the vectors mostly empty
        (15, 40, 5, 13, "i"),  # so would k
        (15, 40, 5, 3, "k"),  # but so few terms do not repay scattering
    ],
)
def test_the_axis_of_the_vectors(i, j, k, n, along):
    spec = "nmki,jmn->ijk"
    program, arrays = einsum_on(spec, {"i": i, "j": j, "k": k, "m": 12, "n": n})
    text = str(auto_schedule(program, "c:x86-64-v4").program)
    assert re.search(r"for (\w)\w* in tir.vectorized.*\s+(if .*\s+)?.*_rf", text)[1] == along
    kernel = build(auto_schedule(program).program)
    np.testing.assert_array_equal(kernel(*arrays), np.einsum(spec, *arrays))


@pytest.mark.parametrize(
    "spec, form",
    [
        ("jm,mi->ji", "streamed"),
        ("jm,mi->ij", "packed"),  # it would scatter the result after every few terms
        ("jm,im->ji", "dot products"),
        ("mj,im->ji", "packed"),  # it would gather the left operand again for each tile
        ("jnm,inm->ji", "packed"),
    ],
)
def test_few_rows_are_packed_only_where_they_could_not_be_used_in_place(spec, form):
    extents = {"i": 70, "j": 5, "m": 33, "n": 4}
    program, arrays = einsum_on(spec, extents)
    sch = auto_schedule(program)
    assert f"contraction ({form}" in str(sch.explain())
    np.testing.assert_array_equal(build(sch.program)(*arrays), np.einsum(spec, *arrays))
