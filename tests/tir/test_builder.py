import numpy as np
import pytest
from plain_python import MATMUL

import tir
from tir import f32, i64
from tir.codegen import build

M, N, K = tir.sizes("M", "N", "K")


def test_it_builds_what_the_parser_does():
    b = tir.Builder("matmul")
    A, B, C = b.arg("A", f32[M, K]), b.arg("B", f32[K, N]), b.arg("C", f32[M, N])
    with b.grid(i=M, j=N) as (i, j):
        b.reduce(C[i, j], "sum", lambda k: A[i, k] * B[k, j], k=K)
    assert b.finish() == tir.parse(MATMUL)


@pytest.mark.parametrize("shape", [(), (5,), (2, 3, 4)])
@pytest.mark.parametrize("reducer", ["sum", "max", "argmin"])
def test_a_reduction_of_any_rank(shape, reducer):
    b = tir.Builder("whole")
    A, R = b.arg("A", i64[shape]), b.arg("R", i64[()])
    b.reduce(
        R[()],
        reducer,
        lambda *at: A[at],
        **{f"k{axis}": extent for axis, extent in enumerate(shape)},
    )
    a = np.asarray(np.random.default_rng(0).integers(-9, 9, shape))
    assert tir.interpret(b.finish(), a) == getattr(a, reducer)()


def test_every_kind_of_statement():
    b = tir.Builder("f")
    A, x, T = b.arg("A", f32[N]), b.arg("x", f32), b.alloc("T", f32[N])
    b.assume(N > 1)
    with b.loop("i", 0, N) as i:
        b.store(T[i], b.op("select", b.op("==", i % 2, 0), tir.maximum(A[i], 0), 2 - A[i]))
    with b.loop("i", 1, N) as i, b.when(A[i] < 0):
        b.store(A[i], b.let("old", T[i - 1]) * x)
        b.store(A[i], A[i] + 1, name="bump")
    a = np.array([3, -1, -2, 4], np.float32)
    build(program := b.finish())(a, 10)
    assert a.tolist() == [3, 31, 31, 4] and tir.parse(str(program)) == program


def test_a_test_on_data_shields_an_index_from_data():
    b = tir.Builder("f")
    A, at = b.arg("A", f32[N]), b.arg("I", i64[N])
    with b.loop("i", 0, N) as i, b.when(at[i] >= 0), b.when(b.op("and", i + 1 < N, A[at[i]] > 0)):
        b.store(A[i + 1], 7)
    a = np.array([1, 0, 0], np.float32)
    build(b.finish())(a, np.array([0, -1, 0]))
    assert a.tolist() == [1, 7, 0]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda b, A: b.arg("A", f32), "used for two things"),
        (lambda b, A: b.arg("for", f32), "not a name"),
        (lambda b, A: b.store(A, 1), "only an element of a buffer"),
        (lambda b, A: b.store(A[0], 1 if A[0] > 0 else 2), "Python cannot branch"),
        (lambda b, A: b.reduce(A[0], "mean", lambda k: A[k], k=N), "one of sum"),
        (lambda b, A: b.op("select", 1), "no operator 'select' of 1"),
        (lambda b, A: (b.store(A[N], 1), b.finish()), r"A\[\d+\]"),
        (lambda b, A: b.when(A[0] == 0), r'op\("=="'),
        (lambda b, A: b.assume(N % 8 == 0), r'op\("=="'),
        (lambda b, A: b.op("select", A[0] != 0, 1, 2), r'op\("=="'),
    ],
)
def test_misuse(misuse, message):
    b = tir.Builder("f")
    with pytest.raises(tir.ProgramError, match=message):
        misuse(b, b.arg("A", f32[N]))
