"""Text whose numbers have one type on some paths and another on others means what it does as plain
Python.
"""

import functools
import textwrap

import numpy as np
import pytest
from on_cuda import bind, runnable
from plain_python import assert_runs_as, schedule

import tir
from tir.codegen import build
from tir.schedule import Schedule

ARGUMENTS = (
    "U: u8[N], V: u8[N], S: i8[N], L: i64[N], W: u64[N], H: f16[N], X: f32[N], Y: f32[N], T: f32[M]"
)
NAN, INF = np.nan, np.inf
INPUTS = {
    "U": [0, 5, 40, 255, 200, 100, 0, 7],
    "V": [0, 0, 250, 1, 200, 0, 9, 3],
    "S": [-128, 127, -1, 0, 5, -7, 100, 1],
    "L": [-(2**62) - 1, 2**62 + 1, 2**62 + 3, -1, 0, 3, 2**53 + 1, 9],
    "W": np.array([2**64 - 1, 0, 2**63 + 1, 5, 1, 2, 3, 2**53 + 1], np.uint64),
    "X": [NAN, 1, NAN, -2, 0, INF, 3, 0.5],
    "Y": [1, NAN, NAN, 5, -1, 2, 3, -INF],
    "T": np.arange(300),
}
SIZES = [{"N": 8, "M": 300}]

# Each is stored to an i64, so a wrap that is missing or too many shows.
INTEGERS = {
    "choices": [
        "min(U[i], M - 1)",
        "T[min(U[i], M - 1)]",
        "max(U[i], -1)",
        "max(S[i], 300)",
        "min(S[i], U[i]) + 100",
        "max(U[i], 100) * 2",
        "max(U[i], V[i], 250) + 10",
        "U[i] if i % 2 else -1",
        "(U[i] if i % 2 else 200) + 100",
        "(U[i] if i % 2 else 0) - 1",
        "-(U[i] if V[i] else 1)",
        "(U[i] if i % 2 else S[i]) * 2",
        "(U[i] if i % 2 else 1) + (V[i] if i > 3 else 255)",
        "U[i] or 1000",
        "U[i] and -5",
        "L[i] if i < 7 else 0.5",
        "max(L[i], -tir.inf)",
        "(W[i] if i % 2 == 0 else -1) % 1000",
        "min(W[i], L[i]) % 1000",
        "i * 5000 + 1 if i % 2 else H[i]",
        "3 ** (39 - i * 7)",
        "T[2 ** (N - 1 - i) + 1]",
    ],
    "flags": [
        "(not U[i]) + (not V[i])",
        "(U[i] > 0) + (V[i] > 0)",
        "(U[i] > 0 and i < 5) + (V[i] > 0 and i > 1)",
        "(0 < i < U[i]) + (3 < i < V[i])",
        "(i < 3) + (i < 5)",
        "(not U[i]) - (not V[i])",
        "-(not U[i])",
        "~(i < 3)",
        "~(not U[i])",
        "~(U[i] > 0)",
        "max(i < 3, i > 5) + max(U[i] > 0, False)",
        "any(U[k] > 99 for k in range(i)) + all(V[k] < 251 for k in range(i))",
        "sum(U[k] > 0 for k in range(i)) + 1",
        "sum(not U[k] for k in range(i)) + 1",
        (
            "(U[i] < 300) + 2 * (U[i] > -1) + 4 * (S[i] == 255) + 8 * (W[i] > -1) + 16 * (L[i] <"
            " 2**64)"
        ),
    ],
}
FLOATS = [
    "max(X[i], Y[i])",
    "min(X[i], Y[i])",
    "max(0, X[i])",
    "max(X[i], 0)",
    "min(1, X[i], Y[i])",
    "max(X[i], float('nan'))",
    "tir.maximum(X[i], Y[i])",
    "2 ** -i",
    "(-2) ** (3 - i) + 1",
    "0.1 if i % 2 else X[i]",
    "1e5 if i % 2 else H[i]",
    "(1e-9 if i % 2 else H[i]) * 2",
    "(2 if i % 2 else 0.5) * U[i]",
]
# Each leaves `result`, for the elements from i on.
VARIABLES = {
    "a maximum from -1": (
        "result = -1\nfor k in range(i, N - 1):\n  if U[k] > result:\n    result = U[k]"
    ),
    "a minimum from 1000": "result = 1000\nfor k in range(i, N - 1):\n  result = min(result, U[k])",
    "a minimum from 10**30": (
        "m = 10**30\nfor k in range(i, N):\n  if S[k] < m:\n    m = S[k]\nresult = m"
    ),
    "a maximum from -inf": "m = -tir.inf\nfor k in range(i, N):\n  m = max(m, L[k])\nresult = m",
    "a size": "result = M\nif i % 2:\n  result = U[i]",
    "a sum wraps only once it is a u8": (
        "s = 0\nfor k in range(i, N - 1):\n  s += U[k]\nresult = s - 1"
    ),
    "two flags": "a = False\nb = False\nif U[i]:\n  a = True\nif V[i]:\n  b = True\nresult = a + b",
    "flags of both kinds": (
        "a = True\nb = True\nif i > 2:\n  a = U[i] > 0\nif i > 4:\n  b = V[i] > 0\nresult = a + b"
    ),
    "a flag from not": "a = not U[i]\nb = not V[i]\nresult = a + b",
    "a count is a Python int": "n = 0\nfor k in range(i):\n  n += 1\nresult = U[i] + n",
    "two types": "if i % 2:\n  x = U[i]\nelse:\n  x = S[i]\nresult = x + 100",
    "a swap": "a = -1\nb = U[i]\nfor k in range(i):\n  a, b = b, a\nresult = a * 2",
    "a hash": (
        "h = 1\nfor k in range(i + 2):\n  h = (h * 6364136223846793005 + k) % 2**64\nresult = h"
        " >> 33"
    ),
    "a hash in steps": (
        "h = 7\nfor k in range(i + 9):\n  h *= 1099511628211\n  h += int(U[i])\n  h %= 2**61 -"
        " 1\nresult = h"
    ),
    "a power": "p = 1\nfor k in range(55 + i):\n  p *= 2\nresult = p * 8 % 1000",
    "a wide value": "x = int(L[i]) * int(L[i]) if i else int(W[i])\nL[i] = 0\nresult = x % 1000003",
    "a name after its loop": (
        "k = 1\nfor k in range(3):\n  U[i] = k\nk = 9\nif i:\n  k = 5\nresult = k"
    ),
}


def ways(text, cuda):
    program = tir.parse(text)
    assert tir.parse(str(program)) == program
    yield functools.partial(tir.interpret, program)
    yield build(program)
    if cuda:
        sch = Schedule(program)
        sch.vectorize(sch.get_loops("R")[0])
        yield build(sch.program)
        sch = Schedule(program)
        bind(sch, sch.split(sch.get_loops("R")[0], [None, 4]), "blockIdx.x", "threadIdx.x")
        yield runnable(sch.program)


def check(bodies, dtype, cuda=True):
    text = (
        f"def f({ARGUMENTS}, R: {dtype}[{len(bodies)}, N]):\n assert M > 200\n for i in range(N):\n"
    )
    text += "".join(
        textwrap.indent(body.replace("RESULT", f"R[{at}, i]"), "  ") + "\n"
        for at, body in enumerate(bodies)
    )
    for run in ways(text, cuda):
        assert_runs_as(run, text, SIZES, **INPUTS)


@pytest.mark.parametrize("name", INTEGERS)
def test_integers(name):
    check([f"RESULT = {one}" for one in INTEGERS[name]], "i64")


def test_floats():
    check([f"RESULT = {one}" for one in FLOATS], "f64")


@pytest.mark.parametrize("name", VARIABLES)
def test_variables(name):
    check(
        [f"{VARIABLES[name]}\nRESULT = result"], "i64", cuda=name in ("a maximum from -1", "a hash")
    )


def test_a_running_maximum_passes_over_nan_and_may_be_reordered():
    text = "def f(X: f32[N], R: f32[()]):\n for k in range(N):\n  R[()] = max(R[()], X[k])"
    sch = schedule(text)
    sch.vectorize(sch.get_loops("R")[0])
    assert_runs_as(build(sch.program), text, SIZES, X=[NAN, 1, NAN, -2, 0, 7, 3, NAN], R=0)


def body_of(statements):
    lines = str(
        tir.parse(
            f"def f({ARGUMENTS}, R: i8[N]):\n for i in"
            f" range(N):\n{textwrap.indent(statements, '  ')}"
        )
    ).split("\n")
    return [line.strip() for line in lines[1:] if "for " not in line]


@pytest.mark.parametrize(
    ("statements", "lines"),
    [
        ("R[i] = max(S[i], 0) * 2", ["R[i] = tir.maximum(S[i], 0) * 2"]),
        ("R[i] = S[i] if i > 0 else 0", ["R[i] = S[i] if i > 0 else 0"]),
        ("Y[i] = (X[i] if i > 0 else -tir.inf) * 2", ["Y[i] = (X[i] if i > 0 else -tir.inf) * 2"]),
        (
            "n = 0\nfor k in range(N):\n  n += k\nR[i] = n",
            ["n = tir.alloc(i64[()])", "n[()] = 0", "n[()] += k", "R[i] = n[()]"],
        ),
        (
            "s = 0\nfor k in range(N):\n  s += S[k]\nR[i] = s * 2",
            ["s = tir.alloc(i8[()])", "s[()] = 0", "s[()] += S[k]", "R[i] = s[()] * 2"],
        ),
        (
            "m = -1e30\nfor k in range(N):\n  m = tir.maximum(m, X[k])\nY[i] = m",
            [
                "m = tir.alloc(f32[()])",
                "m[()] = -1e+30",
                "m[()] = tir.maximum(m[()], X[k])",
                "Y[i] = m[()]",
            ],
        ),
    ],
)
def test_where_the_type_makes_no_difference_it_costs_nothing(statements, lines):
    assert body_of(statements) == lines


def test_a_size_that_numpy_would_refuse_still_clamps():
    text = (
        "def f(U: u8[3], T: f32[N], R: f32[3]):\n assert N > 0\n for i in range(3):\n  R[i] ="
        " T[tir.minimum(U[i], N - 1)]"
    )
    assert build(tir.parse(text))(
        np.array([5, 100, 200], np.uint8), np.arange(300, dtype=np.float32)
    ).tolist() == [5, 100, 200]


@pytest.mark.parametrize(
    "value", ["U[i] + 300", "U[i] & -1", "tir.maximum(S[i], 128)", "W[i] * -1", "L[i] + 2**63"]
)
def test_a_literal_that_numpy_refuses(value):
    with pytest.raises(OverflowError):
        assert_runs_as(None, f"def f({ARGUMENTS}):\n for i in range(N):\n  X[i] = {value}", SIZES)
    with pytest.raises(tir.ProgramError, match=r"(?s)cannot hold .* NumPy raises here too.*line 3"):
        body_of(f"R[i] = {value}")


@pytest.mark.parametrize(
    ("statements", "line"),
    [
        ("k = 0\nfor k in range(5):\n  R[i] = 1\nR[i] = k", 6),
        ("for i in range(1):\n  R[i] = 1\nR[i] = 2", 5),
        ("k = 0\nfor j in range(2):\n  R[i] = k\n  for k in range(5):\n    S[i] = 1", 5),
        ("k = 0\nif U[i]:\n  for k in range(5):\n    R[i] = 1\nR[i] = k", 7),
    ],
)
def test_a_loops_variable_cannot_be_read_after_it(statements, line):
    with pytest.raises(
        tir.ProgramError, match=rf"(?s)variable of a loop that has ended.*line {line}\n"
    ):
        body_of(statements)


def test_a_name_from_a_loop_does_not_fall_back_on_a_global():
    with pytest.raises(tir.ProgramError, match="INF is assigned only inside an earlier loop"):

        @tir.program
        def f(R: tir.f32[4]):
            for i in range(4):
                INF = R[i]
            R[0] = INF


def test_a_variable_that_needs_more_than_64_bits():
    with pytest.raises(
        tir.ProgramError, match="x is assigned in a loop or an `if`, so it has 64 bits"
    ):
        body_of("x = 0\nif U[i]:\n  x = i * 2**62\nR[i] = x % 61")


@pytest.mark.parametrize(
    ("stored", "use"),
    [
        ("U[i] if i > 2 else 200", "P[i] + 100"),
        ("not U[i]", "~P[i]"),
        ("U[i] > 0 and i < 5", "P[i] + P[N - 1 - i]"),
    ],
)
def test_an_inlined_choice_keeps_the_type_of_its_store(stored, use):
    text = (
        f"def f(U: u8[N], R: i64[N]):\n P = tir.alloc({'u8' if 'if' in stored else 'boolean'}[N])\n"
    )
    text += f" for i in range(N):\n  P[i] = {stored}\n for i in range(N):\n  R[i] = {use}"
    sch = schedule(text)
    sch.compute_inline("P")
    assert tir.parse(str(sch.program)) == sch.program
    assert_runs_as(functools.partial(tir.interpret, sch.program), text, SIZES, U=INPUTS["U"])


def test_a_specialized_size_that_wraps_reads_back():
    program = tir.parse(
        "def f(U: u8[N]):\n for i in range(N):\n  U[i] += N\n  U[i] = U[i] ^ N"
    ).specialize(N=300)
    assert tir.parse(str(program)) == program


@pytest.mark.parametrize("value", ["{}", "i32({})"])
def test_an_integer_that_is_chosen_in_place_of_a_float_wraps(value):
    program = tir.parse(f"""
def f(A: f32[4], B: u32[4], C: i32[4]):
    for i in range(4):
        C[i] = {value.format("A[i] if i == 0 else B[i]")}
""")
    got = build(program)(np.float32([-2.5] * 4), np.uint32([1, 2**32 - 2, 2**31 + 1, 7]))
    assert got.tolist() == [-2, -2, 1 - 2**31, 7]
