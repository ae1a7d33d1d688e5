"""Lanes and iterations that a test excludes touch no memory.

`validate` puts a guard page at each end of each buffer.
"""

import itertools
import re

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
