"""The rules for factorizations, sweeps, recurrences and the like. Speed is for benchmarks/nests.py.

Sizes are symbolic, so the rules plan for large ones, and small ones then test the tiles' edges.
"""

from dataclasses import replace

import numpy as np
import pytest

import tir
from tir.codegen import as_target, build, validate
from tir.schedule import auto_schedule

# What `explain` must name, the sizes to run, and the program.
NESTS = {
    "Cholesky": (
        "panels",
        [(1,), (9,), (96,), (203,)],
        """
def f(A: f64[N, N]):
    for i in range(N):
        for j in range(i):
            for k in range(j):
                A[i, j] -= A[i, k] * A[j, k]
            A[i, j] = A[i, j] / A[j, j]
        for k in range(i):
            A[i, i] -= A[i, k] * A[i, k]
        A[i, i] = tir.sqrt(A[i, i])
""",
    ),
    "back substitution": (
        "panels",
        [(1, 1), (97, 5), (107, 197)],
        """
def f(U: f64[N, N], X: f64[N, M]):
    for j in range(M):
        for i in range(N - 1, -1, -1):
            s = X[i, j]
            for k in range(i + 1, N):
                s -= U[i, k] * X[k, j]
            X[i, j] = s / U[i, i]
""",
    ),
    "subtracted triangle": (
        "register tiles",
        [(0, 3), (5, 0), (131, 277)],
        """
def f(A: f64[N, M], C: f64[N, N]):
    for i, k in tir.grid(N, M):
        for j in range(i + 1):
            C[i, j] -= 0.5 * A[i, k] * A[j, k]
""",
    ),
    "two passes": (
        "one pass",
        [(1, 1), (517, 35)],
        """
def f(A: f64[N, M], x: f64[M], y: f64[M]):
    t = tir.alloc(f64[N])
    for i in range(N):
        t[i] = tir.sum(A[i, j] * x[j] for j in range(M))
    for j in range(M):
        y[j] = tir.sum(A[i, j] * t[i] for i in range(N))
""",
    ),
    "two sums in one pass": (
        "one pass",
        [(1, 1), (261, 35)],
        """
def f(A: f64[N, M], p: f64[M], r: f64[N], q: f64[N], s: f64[M]):
    for i, j in tir.grid(N, M):
        s[j] += r[i] * A[i, j]
        q[i] += A[i, j] * p[j]
""",
    ),
    "Jacobi on a line": (
        "time tiles",
        [(1,), (4099,)],
        """
def f(A: f64[N + 2], B: f64[N + 2]):
    for t in range(37):
        for i in range(1, N + 1):
            B[i] = (A[i - 1] + A[i + 1]) / 2
        for i in range(1, N + 1):
            A[i] = (B[i - 1] + B[i + 1]) / 2
""",
    ),
    "Gauss-Seidel": (
        "time tiles (interleaved rows",
        [(1, 1), (61, 701)],
        """
def f(A: f64[N + 2, M + 2]):
    for t in range(5):
        for i in range(1, N + 1):
            for j in range(1, M + 1):
                A[i, j] = 0.25 * (A[i - 1, j] + A[i, j - 1] + A[i + 1, j] + A[i, j + 1])
""",
    ),
    "common subsequence": (
        "diagonals",
        [(0, 0), (1, 30), (41, 29)],
        """
def f(a: u8[N], b: u8[M], length: i32[1]):
    D = tir.alloc(i32[N + 1, M + 1])
    for j in range(M + 1):
        D[0, j] = 0
    for i in range(1, N + 1):
        D[i, 0] = 0
        for j in range(1, M + 1):
            if a[i - 1] == b[j - 1]:
                D[i, j] = D[i - 1, j - 1] + 1
            else:
                D[i, j] = tir.maximum(D[i - 1, j], D[i, j - 1])
    length[0] = D[N, M]
""",
    ),
    "substitution by columns": (
        "by rows",
        [(1,), (77,)],
        """
def f(L: f64[N, N], x: f64[N]):
    for j in range(N):
        x[j] = x[j] / L[j, j]
        for i in range(j + 1, N):
            x[i] -= L[i, j] * x[j]
""",
    ),
    "blur with repeated edges": (
        "pipeline, then loops (threads, vectors",
        [(1, 1), (53, 37)],
        """
def f(A: f64[N, M], B: f64[N, M]):
    T = tir.alloc(f64[N, M])
    for y, x in tir.grid(N, M):
        T[y, x] = (A[y, max(x - 1, 0)] + A[y, x] + A[y, min(x + 1, M - 1)]) / 3
    for y, x in tir.grid(N, M):
        B[y, x] = T[max(y - 1, 0), x] + T[y, x] + T[min(y + 1, N - 1), x]
""",
    ),
    "shortest paths": (
        "pivot rows",
        [(1,), (16,), (43,)],
        """
def f(D: i32[N, N]):
    for k, i, j in tir.grid(N, N, N):
        D[i, j] = tir.minimum(D[i, j], D[i, k] + D[k, j] - 3)
""",
    ),
    "shortest paths, stored only if shorter": (
        "around the pivot",
        [(1,), (43,)],
        """
def f(D: f64[N, N]):
    for k, i, j in tir.grid(N, N, N):
        if D[i, k] + D[k, j] < D[i, j]:
            D[i, j] = D[i, k] + D[k, j]
""",
    ),
    "solves down the columns": (
        "columns innermost",
        [(0, 2), (19, 45)],
        """
def f(D: f64[N + 1, M], X: f64[N + 1, M]):
    for j in range(M):
        for i in range(1, N + 1):
            w = 1 / (2 + D[i - 1, j])
            X[i, j] = X[i, j] - w * X[i - 1, j]
        for i in range(N - 1, -1, -1):
            X[i, j] = X[i, j] + X[i + 1, j]
""",
    ),
    "bytes in three channels": (
        "channels",
        [(1, 1), (5, 47)],
        """
def f(P: u8[N, M + 1, 3], gain: u8[3], Q: u8[N, M, 3]):
    for y, x, c in tir.grid(N, M, 3):
        Q[y, x, c] = (P[y, x, c] + P[y, x + 1, c]) * gain[c]
""",
    ),
    "histogram": (
        "private tables",
        [(0,), (2**20 + 3,)],
        """
def f(X: u8[N], H: i32[256]):
    for i in range(N):
        H[X[i]] += 1
""",
    ),
}


def arguments(program, sizes):
    """Square matrices get a heavy diagonal, so that they can be factored."""
    rng = np.random.default_rng(0)
    arrays = []
    for param in program.specialize(**sizes).params:
        array = rng.random(param.shape) * (1 if param.dtype.is_float else 5)
        if array.ndim == 2 and array.shape[0] == array.shape[1]:
            array += len(array) * np.eye(len(array))
        arrays.append(array.astype(param.dtype.dtype))
    return arrays


@pytest.mark.parametrize("name", NESTS)
def test_nest(name):
    rule, all_sizes, text = NESTS[name]
    program = tir.parse(text)
    sch = auto_schedule(program, replace(as_target("c"), threads=2))
    taken = " ".join(str(sch.explain()).split()).split(" refused ")[0]
    assert rule in taken
    kernel, unscheduled = build(sch.program), build(program)
    for sizes in all_sizes:
        got, want = (arguments(program, dict(zip("NM", sizes, strict=False))) for _ in range(2))
        kernel(*got)
        unscheduled(*want)
        for ours, theirs in zip(got, want, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-11, atol=1e-11)


def test_scratch_memory_is_a_few_diagonals():
    program = tir.parse(NESTS["common subsequence"][2]).specialize(N=1000, M=1000)
    assert auto_schedule(program, "c").program.buffers["D"].shape == (3, 1001)


@pytest.mark.parametrize("width", [9, 24, 51])
def test_a_gathered_row_of_any_short_width_needs_no_mask(width):
    program = tir.parse(f"""
def f(Table: f32[5, {width}], token: u8[B, 6], Bag: f32[B, {width}]):
    for b, d in tir.grid(B, {width}):
        Bag[b, d] = tir.sum(Table[token[b, w] % 5, d] for w in range(6))
""")
    sch = auto_schedule(program, "c:x86-64-v3")
    validate(sch.program, program, sizes=[{"B": 3}])
    assert "a row in registers" in " ".join(sch.explain().split())
    assert "load_if" not in build(sch.program, "c:x86-64-v3").source


def test_a_sparse_row_is_left_alone_where_vectors_would_be_slower():
    program = tir.parse("""
def f(start: i32[N + 1], column: i32[Z], entry: f32[Z], x: f32[N], y: f32[N]):
    for i in range(N):
        y[i] = tir.sum(entry[p] * x[column[p]] for p in range(start[i], start[i + 1]))
""")
    sch = auto_schedule(program, replace(as_target("c:x86-64-v3"), threads=1))
    assert "each lane would run loop p" in str(sch.explain())
    assert "vectorized" not in str(sch.program)


@pytest.mark.parametrize("side", [3, 20])
def test_a_small_transpose_gets_no_tiles_beyond_its_size(side):
    program = tir.parse(f"""
def f(A: f32[N, {side}, {side}], B: f32[N, {side}, {side}]):
    for n, i, j in tir.grid(N, {side}, {side}):
        B[n, i, j] = A[n, j, i]
""")
    sch = auto_schedule(program, "c:x86-64-v3")
    validate(sch.program, program, sizes=[{"N": 3}])
    inner = [sch.get(loop).extent for loop in sch.get_loops("B")[1:]]
    assert np.prod(inner) <= 2 * side * side


def test_a_change_of_layout_runs_through_whole_images():
    program = tir.parse("""
def f(A: f32[N, 5, 11, 24], B: f32[N, 24, 5, 11]):
    for n, c, y, x in tir.grid(N, 24, 5, 11):
        B[n, c, y, x] = A[n, y, x, c] + x * y
""")
    sch = auto_schedule(program, "c:x86-64-v3")
    validate(sch.program, program, sizes=[{"N": 3}])
    assert np.prod([sch.get(loop).extent for loop in sch.get_loops("B")[1:]]) <= 32 * 56
