import functools

import numpy as np
import pytest
from plain_python import MATMUL, check_schedule, refused, schedule

import tir
from tir.codegen import build, validate

SIZES = [{"M": 3, "N": 9, "K": 5}, {"M": 1, "N": 0, "K": 2}, {"M": 2, "N": 4, "K": 0}]
COPY = "def f(A: f32[M, N], B: f32[M, N]):\n for i, j in tir.grid(M, N):\n  B[i, j] = A[i, j] + 1"


@pytest.mark.parametrize(
    "layouts",
    [
        [lambda k, j: (j, k)],
        [lambda k, j: (j // 4, k, j % 4)],
        [lambda k, j: (k + j, 2 * j + 1)],
        [lambda k, j: (j, k), lambda *at: (at[0] % 2, at[1], at[0] // 2)],
    ],
    ids=["transposed", "panels", "skewed", "composed"],
)
def test_the_layout_of_a_temporary_changes_no_result(layouts):
    sch = schedule(MATMUL)
    copy = sch.cache_read("C", "B")
    for layout in layouts:
        sch.transform_layout(copy, layout)
    sch.set_scope(copy, "local")
    sch.vectorize(sch.get_loops("C")[1])
    check_schedule(sch, MATMUL, SIZES)


@pytest.mark.parametrize("pad_value", [None, -np.inf, 0])
def test_an_argument_is_passed_as_it_is_stored(pad_value):
    sch = schedule(COPY)
    sch.transform_layout("A", lambda i, j: (j, i))
    sch.transform_layout("B", lambda i, j: (i, j // 4, j % 4), pad_value=pad_value)
    assert tir.parse(str(sch.program)) == sch.program
    a = np.arange(12, dtype=np.float32).reshape(2, 6)
    for run in (build(sch.program), functools.partial(tir.interpret, sch.program)):
        for given, hole in (([np.full((2, 2, 4), 9, np.float32)], 9), ([], 0)):
            made = run(a.T.copy(), *given)
            want = np.pad(
                a + 1, [(0, 0), (0, 2)], constant_values=hole if pad_value is None else pad_value
            )
            np.testing.assert_array_equal(given[0] if given else made, want.reshape(2, 2, 4))
    assert validate(sch.program, lambda a: a + 1, sizes=[{"M": 2, "N": 6}, {"M": 1, "N": 0}]).runs


def test_a_size_that_tiles_hide_is_passed_by_name():
    sch = schedule("def f(A: f32[N], S: f32[()]):\n S[()] = tir.sum(A[k] for k in range(N))")
    sch.transform_layout("A", lambda k: (k // 4, k % 4))
    kernel, tiles = build(sch.program), np.ones((2, 4), np.float32)
    assert kernel(tiles, N=7) == 7
    with pytest.raises(tir.CallError, match="pass it by name"):
        kernel(tiles)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (lambda i, j: i + j, r"A\[\d+, \d+\].*A\[\d+, \d+\]"),
        (lambda i, j: (i, j - 1), "negative"),
        (lambda i: i, "2 dimensions"),
        (lambda i, j: (i, j / 2), "whole numbers"),
        ((1, 0), "a function"),
    ],
)
def test_bad_layouts(layout, message):
    sch = schedule(COPY)
    with refused(sch, message):
        sch.transform_layout("A", layout)


def test_an_argument_has_no_scope():
    sch = schedule(COPY)
    with refused(sch, "A is an argument"):
        sch.set_scope("A", "local")


WRAPS = """
def f(A: i32[9], B: f32[9]):
    T = tir.alloc(u8[9])
    Sum = tir.alloc(u8[1])
    for i in range(9):
        T[i] = A[i] * 100 + 7
    Sum[0] = tir.sum(T[i] for i in range(9))
    for i in range(9):
        B[i] = f32(T[i] + 200) + f32(i8(T[i])) + A[T[i] % 9] + Sum[0]
        for j in range(T[i] % 3):
            if T[j] > 99:
                B[i] += f32(T[j])
"""


@pytest.mark.parametrize("dtype", [tir.i16, "u16", "i64"])
def test_a_wider_temporary_still_wraps_as_its_old_type(dtype):
    sch = schedule(WRAPS)
    sch.set_dtype("T", dtype)
    assert str(sch.program.buffers["T"].dtype) == str(dtype)
    assert tir.parse(str(sch.program)) == sch.program
    validate(sch.program, tir.parse(WRAPS))


@pytest.mark.parametrize(
    ("buffer", "dtype", "reason"),
    [
        ("T", "i8", "no wider type"),
        ("T", "u8", "no wider type"),
        ("T", "f32", "no wider type"),
        ("T", "int16", "no type named 'int16'"),
        ("A", "i64", "must be a temporary"),
        ("Sum", "i16", "block Sum updates"),
    ],
)
def test_a_type_that_would_change_values_is_refused(buffer, dtype, reason):
    sch = schedule(WRAPS)
    with refused(sch, reason):
        sch.set_dtype(buffer, dtype)


def test_a_temporary_is_widened_inside_a_split_of_symbolic_parts():
    text = "def f(A: u8[N], B: i32[N]):\n for i in range(N):\n  B[i] = A[i] + 200"
    sch = schedule(text)
    sch.split(sch.get_loops("B")[0], [4, None])
    sch.set_dtype(sch.cache_read("B", "A").name, "i16")
    validate(sch.program, tir.parse(text))
