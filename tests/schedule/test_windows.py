"""Layers whose windows slide over an image that has its channels last."""

import pytest
from plain_python import check_schedule, schedule

import tir
from tir.analysis.sites import site_of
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


def test_strided_windows_that_fill_a_box_are_guarded_as_that_box():
    taps = " + ".join(f"T[y * 2 + {r}, x * 2 + {s}]" for r in range(5) for s in range(5))
    sch = schedule(f"""
def f(X: i32[59, 59], Y: i32[28, 28]):
    T = tir.alloc(i32[59, 59])
    for y, x in tir.grid(59, 59):
        T[y, x] = X[y, x] + 1
    for y, x in tir.grid(28, 28):
        Y[y, x] = {taps}
""")
    sch.compute_at("T", sch.split(sch.get_loops("Y")[0], [None, 5])[0])
    assert [sch.get(loop).extent for loop in sch.get_loops("T")] == [6, 13, 59]
    assert len(guards := sch.get("T").where) == 1 and " or " not in str(guards[0])


def test_tiles_of_pixels_are_seen_to_fill_their_image():
    """With quotients left in that set, isl takes minutes to subtract it."""
    program = tir.parse("""
def f(B: i32[1, 74, 124, 40]):
    for i10, i00, k2o, i11, i01, i0, i1 in tir.grid(1, 12, 1, 1, 192, 4, 40):
        if i01 + i00 * 192 < 2294:
            with tir.block("B", i0=i00 * 768 + i01 * 4 + i0, i1=i1):
                B[0, i0 // 124, i0 % 124, i1] = 1
""")
    assert "exists" not in str(site_of(program, "B").model.accesses[-1].elements.range())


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
