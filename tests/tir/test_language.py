"""Programs mean what their text does as plain Python."""

import re

import numpy as np
import pytest
from plain_python import MATMUL, check_program, check_schedule, schedule

import tir
from tir.codegen import build

SIZES = [{"M": 3, "N": 11}, {"M": 1, "N": 1}]
HEAD = "def f(A: f32[M, N], I: i32[M, N], x: f32, n: i32, B: f32[M, N], S: f32[M], P: i64[M]):\n"
HEAD += "    assert N > 0\n    for i in range(M):\n"
INPUTS = {"I": lambda array: np.abs(array) % array.shape[1], "n": 1}
PER_ELEMENT = {
    "scalars": "B[i, j] = A[i, j] * x + n",
    "indices as values": (
        "B[i, j] = (i - j) // 3 + (i - j) % 4 + j / N + (j > 2) - 2 ** j + (j ^ 5) + (j << 2)"
    ),
    "only the chosen arm is read": (
        "B[i, j] = A[i, j - 1] if j > 0 else A[i, j + 1] if j + 1 < N else -tir.inf"
    ),
    "logic": (
        "B[i, j] = (0 < j < N - 1 and A[i, j + 1] > 0 or not I[i, j]) + (I[i, j] and A[i, j]) +"
        " (I[i, j] or 7)"
    ),
    "gather": "B[i, j] = A[i, I[i, j]] + A[i, N - 1 - j] + A[i, j // 2]",
    "guarded gather": "B[i, j] = A[i, I[i, j] - 3] if I[i, j] >= 3 else 0",
    "scatter": "B[i, I[i, j]] += A[i, j]",
    "a store casts": "I[i, j] = A[i, j] * 3",
    "branches": (
        "if A[i, j] > 1:\n    B[i, j] = 1\nelif j % 2:\n    B[i, j] *= 2\nelse:\n    B[i, j] -= x"
    ),
    "a test is made once": (
        "if B[i, j] > 0:\n    B[i, j] = -1\n    A[i, j] = 5\nelse:\n    B[i, j] = 2"
    ),
    "swap": "A[i, j], B[i, j] = B[i, j], A[i, j]",
    "a name set in both arms": "if I[i, j] > 3:\n    y = A[i, j]\nelse:\n    y = 2\nB[i, j] = y",
    "a reduction for each element": (
        "B[i, j] = tir.max(A[i, k] for k in range(j + 1)) - tir.sum(A[i, k] for k in range(j))"
    ),
    "a bound from data": "B[i, j] = tir.sum(A[i, k] for k in range(I[i, j]))",
    "masked update": "if I[i, j] > 2:\n    S[i] += A[i, j]",
    "a count": "P[i] += A[i, j] > 0",
    "a running minimum": "S[i] = tir.minimum(S[i], A[i, j])",
}
PER_ROW = {
    "reducers": "S[i] = tir.prod(A[i, k] for k in range(N)) + tir.min(A[i, k] for k in range(N))",
    "any and all": (
        "P[i] = tir.any(A[i, k] > 2 for k in range(N)) + 2 * tir.all(I[i, k] for k in range(N))"
    ),
    "filter": "S[i] = tir.sum(A[i, k] for k in range(N) if k % 2 if A[i, k] > 0)",
    "empty range": "S[i] = tir.max(A[i, k] for k in range(i, 1))",
    "reads its target": "S[i] = tir.sum(S[i] * A[i, k] for k in range(N))",
    "nested": "S[i] = tir.sum(A[i, k] * tir.max(A[r, k] for r in range(M)) for k in range(N))",
    "under a test on data": "if A[i, 0] > 0:\n    S[i] = tir.sum(A[i, k] for k in range(N))",
    "argmax takes the first": "P[i] = tir.argmax(I[i, k] for k in range(N))",
    "argmin of an expression": (
        "P[i] = tir.argmin(abs(A[r, k] - x) for r in range(M) for k in range(N))"
    ),
    "argmax by steps": "P[i] = tir.argmax(A[i, k] for k in range(N - 1, -1, -2))",
    "accumulator": "total = 0\nfor k in range(N):\n    total = total * 0.5 + A[i, k]\nS[i] = total",
    "steps": "for j in range(N - 1, 0, -3):\n    B[i, j] = B[i, j - 1] + j",
    "bounds from a scalar": "for j in range(n, N):\n    B[i, j] = A[i, j - n]",
    "a bound is read once": "for j in range(I[i, 0]):\n    I[i, 0] = 0\n    B[i, j] = 1",
    "temporary": (
        "T = tir.alloc(f32[N])\nfor j in range(N):\n    T[j] = A[i, j]\nfor j in range(N):\n   "
        " A[i, j] = T[N - 1 - j]"
    ),
    "Python's own words": (
        "S[i] = max(A[i, 0], x, 0) + sum(A[i, k] for k in range(A.shape[1])) + min(len(A), 2)"
    ),
}


def indented(text, levels):
    return "".join(f"{'    ' * levels}{line}\n" for line in text.split("\n"))


@pytest.mark.parametrize("name", PER_ELEMENT)
def test_statement(name):
    text = f"{HEAD}        for j in range(N):\n{indented(PER_ELEMENT[name], 3)}"
    check_program(text, SIZES, **INPUTS)
    sch = schedule(text)
    sch.vectorize(sch.get_loops(re.findall(r"(\w)\[.*\] [-+*]?= ", text)[-1])[1])
    check_schedule(sch, text, SIZES, **INPUTS)


@pytest.mark.parametrize("name", PER_ROW)
def test_row(name):
    check_program(HEAD + indented(PER_ROW[name], 2), SIZES, **INPUTS)


def test_argmax_finds_the_first_nan():
    text = HEAD + indented("P[i] = tir.argmax(A[i, k] for k in range(N))", 2)
    check_program(
        text, [{"M": 3, "N": 3}], A=[[1, np.nan, np.nan], [-np.inf] * 3, [0, np.inf, np.nan]]
    )


@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_a_sum_of_halves_accumulates_in_f32(name):
    program = tir.parse(
        f"def f(A: {name}[N], S: {name}[()]):\n S[()] = tir.sum(A[k] for k in range(N))"
    )
    ones = np.ones(4096, program.buffers["A"].dtype)
    assert build(program)(ones) == tir.interpret(program, ones) == 4096


def test_a_sum_accumulates_in_its_targets_type():
    program = tir.parse("def f(A: i8[N], S: i32[()]):\n S[()] = tir.sum(A[k] for k in range(N))")
    hundreds = np.full(50, 100, np.int8)
    assert build(program)(hundreds) == tir.interpret(program, hundreds) == 5000


@pytest.mark.parametrize(
    "statement",
    ["B[i] = A[I[i]]", "B[I[i]] = A[i]", "B[i] = tir.sum(A[k] for k in range(I[i], I[i] + 2))"],
)
def test_an_index_from_data_is_checked(statement):
    program = tir.parse(
        f"def f(A: f32[N], I: i64[N], B: f32[N]):\n for i in range(N):\n  {statement}"
    )
    for run in (build(program), lambda *args: tir.interpret(program, *args)):
        for bad in (-1, 4, 2**40, -(2**63)):
            whole = np.zeros(12, np.float32)
            with pytest.raises(tir.CallError, match="an index of [AB] is out of bounds"):
                run(np.ones(4, np.float32), np.array([0, 1, bad, 2]), whole[4:8])
            assert not whole[:4].any() and not whole[8:].any()


def test_an_index_from_data_into_an_empty_buffer():
    program = tir.parse(
        "def f(A: f32[M], I: i64[N], B: f32[N]):\n for i in range(N):\n  B[i] = A[I[i]] if I[i] >="
        " 0 else 7"
    )
    for run in (build(program), lambda *args: tir.interpret(program, *args)):
        assert run(np.ones(0, np.float32), np.array([-1, -1])).tolist() == [7, 7]
        with pytest.raises(tir.CallError, match="an index of A is out of bounds"):
            run(np.ones(0, np.float32), np.array([-1, 0]))


def test_specialize_fixes_some_sizes():
    program = tir.parse(MATMUL).specialize(M=2, K=np.int64(3))
    assert program.buffers["A"].shape == (2, 3) and str(program.buffers["C"].shape) == "(2, N)"
    a, b = (
        np.arange(6, dtype=np.float32).reshape(2, 3),
        np.arange(15, dtype=np.float32).reshape(3, 5),
    )
    np.testing.assert_array_equal(tir.interpret(program, a, b), a @ b)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"Q": 1}, "no size named 'Q'"),
        ({"N": -1}, "whole number"),
        ({"N": 2.0}, "whole number"),
        ({"N": 3}, "N=3 breaks `assert"),
        ({"N": 0}, r"A would have the shape \[-1\]"),
    ],
)
def test_specialize_refuses(sizes, message):
    with pytest.raises(tir.ProgramError, match=message):
        tir.parse("def f(A: f32[N - 1]):\n assert N % 2 == 0").specialize(**sizes)
