"""Lanes and iterations that a test excludes touch no memory.

`validate` puts a guard page at each end of each buffer.
"""

import itertools
import re
import shutil

import pytest

import tir
from tir.codegen import validate
from tir.schedule import Schedule, auto_schedule

EXTENTS = range(1, 20)
# Each reads A, which has n elements, into a temporary T. Loops run to `whole`, a power of two, as
# padded ones do.
KINDS = {
    "tail": "for i in tir.vectorized({n}):\n  T[0, i] = A[i]",
    "padding": "for i in range({whole}):\n  T[0, i] = A[i] if i < {n} else 0",
    "padding in front": "for i in range({whole}):\n  T[0, i] = A[i - {gap}] if i >= {gap} else 0",
    "vector padding": (
        "for i in tir.vectorized({whole}):\n  T[0, i] = A[i - {gap}] if i >= {gap} else 1"
    ),
    "guard": "for i in range({whole}):\n  if i < {n} and i % 3 != 1:\n   T[0, i] = A[i]",
    "inner bound": (
        "for i in range({whole}):\n  for k in range(min(1, {n} - i)):\n   T[0, i] = A[i]"
    ),
    "gather": "for i in tir.vectorized({n}):\n  T[0, i] = A[i // 2] if A[i] > 0 else A[i]",
    "broadcast": (
        "for i in range({whole}):\n  for j in tir.vectorized(2):\n   T[j, i] = A[i] if i < {n}"
        " else 0"
    ),
}
NEST = """T = tir.alloc({dtype}[2, {whole}])
 for j, i in tir.grid(2, {whole}):
  T[j, i] = 0
 {loop}
 for j, i in tir.grid(2, {whole}):
  B[j, i] = T[j, i]"""


def at_every_extent(kind, dtype):
    params, nests = [], []
    for n in EXTENTS:
        whole = max(1 << n.bit_length(), 8)
        params += [f"A{n}: {dtype}[{n}]", f"B{n}: {dtype}[2, {whole}]"]
        nest = NEST.format(
            dtype=dtype, whole=whole, loop=KINDS[kind].format(n=n, whole=whole, gap=whole - n)
        )
        nests.append(re.sub(r"\b[ABT]\b", rf"\g<0>{n}", nest))
    return tir.parse("\n ".join([f"def f({', '.join(params)}):", *nests]))


@pytest.fixture(params=["gcc", "clang"])
def compiler(request, monkeypatch):
    if not shutil.which(request.param):
        pytest.skip(f"there is no {request.param}")
    monkeypatch.setenv("CC", request.param)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        *itertools.product(KINDS, ["i16", "i32"]),
        *itertools.product(["tail", "padding", "vector padding"], ["u8", "f64"]),
    ],
)
def test_nothing_past_a_buffer_is_touched(compiler, kind, dtype):
    program = at_every_extent(kind, dtype)
    validate(program, program)


@pytest.mark.parametrize(
    ("source", "target", "n"), [("f16", "f32", 6), ("i16", "i16", 7), ("i16", "f64", 19)]
)
def test_the_tail_of_an_automatic_schedule(compiler, source, target, n):
    program = tir.parse(
        f"def f(A: {source}[{n}], B: {target}[{n}]):\n for i in range({n}):\n  B[i] = A[i] + 1"
    )
    validate(auto_schedule(program).program, program)


def test_the_copy_that_pads_a_buffer(compiler):
    program = tir.parse("def f(A: i32[5], B: i32[5]):\n for i in range(5):\n  B[i] = A[i] + 1")
    sch = Schedule(program)
    sch.pad_for_divisibility({("A", 0): 4})
    validate(sch.program, program)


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
    program = tir.parse("\n ".join([f"def f({', '.join(params)}):", *nests]))
    validate(program, program)


@pytest.mark.parametrize("index", ["i32(A[i] > 0)", "1 if A[i] else 0", "i32(i > 20)"])
def test_a_table_of_two_that_a_comparison_looks_into(compiler, index):
    params, nests = [], []
    for n, (tested, held) in enumerate(itertools.product(["boolean", "i8", "i32"], ["u8", "f32"])):
        params += [f"A{n}: {tested}[64]", f"T{n}: {held}[2]", f"B{n}: {held}[64]"]
        nest = f"for i in range(64):\n  B[i] = T[{index}]"
        nests.append(re.sub(r"\b[ABT]\b", rf"\g<0>{n}", nest))
    program = tir.parse("\n ".join([f"def f({', '.join(params)}):", *nests]))
    validate(program, program)
