"""Plain loops that GCC's or Clang's own vectorizer gets wrong, unless it is kept from them."""

import itertools
import re

import pytest

import tir
from tir.codegen import validate


def validate_together(params, nests):
    program = tir.parse("\n ".join([f"def f({', '.join(params)}):", *nests]))
    validate(program, program)


@pytest.mark.parametrize(
    "loops",
    [
        "for j in range({half}):\n   B[i, j] = A[{rows} - 1 - i, j + {half}]",
        "for j in tir.unrolled({half}):\n   B[i, j] += A[{rows} - 1 - i, 2 * {half} - 1 - j]",
        "for j in range(({rows} - 1 - i) * 2 * {half} + {half}, ({rows} - i) * 2 * {half}):\n"
        "   B[i, j - ({rows} - 1 - i) * 2 * {half} - {half}] = C[j]",
    ],
    ids=["copy", "unrolled", "in the bounds"],
)
def test_the_last_columns_of_rows_in_reverse(compiler, loops):
    params, nests = [], []
    for n, (dtype, rows, half) in enumerate(itertools.product(["u8", "i32"], [4, 16], [2, 4])):
        shapes = {"A": f"{rows}, {2 * half}", "B": f"{rows}, {half}", "C": 2 * rows * half}
        params += [f"{name}{n}: {dtype}[{shape}]" for name, shape in shapes.items()]
        nest = f"for i in range({rows}):\n  " + loops.format(rows=rows, half=half)
        nests.append(re.sub(r"\b[ABC]\b", rf"\g<0>{n}", nest))
    validate_together(params, nests)


@pytest.mark.parametrize("index", ["i32(A[i] > 0)", "1 if A[i] else 0", "i32(i > 20)"])
def test_a_table_of_two_that_a_comparison_looks_into(compiler, index):
    params, nests = [], []
    for n, (tested, held) in enumerate(itertools.product(["boolean", "i8", "i32"], ["u8", "f32"])):
        params += [f"A{n}: {tested}[64]", f"T{n}: {held}[2]", f"B{n}: {held}[64]"]
        nest = f"for i in range(64):\n  B[i] = T[{index}]"
        nests.append(re.sub(r"\b[ABT]\b", rf"\g<0>{n}", nest))
    validate_together(params, nests)


@pytest.mark.parametrize("target", ["i32", "i64"])
def test_a_column_of_halves(compiler, target):
    program = tir.parse(f"""
def f(A: f16[32, 6], B: {target}[3, 32]):
    for j, i in tir.grid(3, 32):
        B[j, i] = A[i, j + 3]
""")
    validate(program, program, inputs={"A": lambda rng, shape, _: rng.integers(-99, 99, shape)})
