"""Layers whose windows slide over an image that has its channels last."""

import pytest
from plain_python import check_schedule, schedule

import tir
from tir.codegen import validate
from tir.schedule import auto_schedule

DEPTHWISE = """
def f(X: f32[5, 30, {channels}], W: f32[4, 5, {channels}], Y: f32[2, 13, {channels}]):
    for y, x, c in tir.grid(2, 13, {channels}):
        Y[y, x, c] = tir.sum(X[y + r, x * 2 + s, c] * W[r, s, c] for r, s in tir.grid(4, 5))
"""


@pytest.mark.parametrize("channels", [16, 21])
def test_neighbouring_pixels_share_a_row_of_a_large_window(channels):
    sch = auto_schedule(tir.parse(text := DEPTHWISE.format(channels=channels)))
    kinds = [sch.get(loop).kind for loop in sch.get_loops("Y")]
    assert kinds[-4:] == ["serial", "unrolled", "unrolled", "vectorized"]
    check_schedule(sch, text)


def test_strided_windows_that_fill_a_box_need_no_guard_on_it():
    taps = " + ".join(f"T[y * 2 + {r}, x * 2 + {s}]" for r in range(5) for s in range(5))
    sch = schedule(f"""
def f(X: i32[43, 59], Y: i32[20, 28]):
    T = tir.alloc(i32[43, 59])
    for y, x in tir.grid(43, 59):
        T[y, x] = X[y, x] + 1
    for y, x in tir.grid(20, 28):
        Y[y, x] = {taps}
""")
    sch.compute_at("T", sch.split(sch.get_loops("Y")[0], [None, 5])[0])
    assert [sch.get(loop).extent for loop in sch.get_loops("T")] == [4, 13, 59]
    assert not sch.get("T").where


def test_an_epilogue_that_turns_pixels_into_rows_and_columns_is_proved():
    sch = schedule("""
def f(X: i32[9176], Y: i32[37, 62]):
    A = tir.alloc(i32[9176])
    B = tir.alloc(i32[74, 124])
    for p in range(9176):
        A[p] = X[p] * 2
    for p in range(9176):
        B[p // 124, p % 124] = A[p] + 1
    for y, x in tir.grid(37, 62):
        Y[y, x] = tir.sum(B[y * 2 + r, x * 2 + s] for r in range(2) for s in range(2))
""")
    before = sch.program
    sch.reverse_compute_at("B", sch.split(sch.get_loops("A")[0], [None, 192, 4])[1])
    validate(sch.program, before)


def test_a_packed_window_runs_along_the_vectors():
    text = """
def f(X: f32[42, 24], W: f32[20, 3, 24], Y: f32[20, 40]):
    for o, x in tir.grid(20, 40):
        Y[o, x] = tir.sum(X[x + s, c] * W[o, s, c] for s in range(3) for c in range(24))
"""
    sch = auto_schedule(tir.parse(text))
    (copy,) = (one for one in sch.program.temporaries if one.name.startswith("X_"))
    assert [str(index) for index in copy.layout.indices] == list(copy.layout.vars[::-1])
    check_schedule(sch, text)
