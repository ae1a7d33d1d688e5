import pytest
from plain_python import check_schedule, refused, schedule

BLUR = """
def f(A: f32[2 * N + 2, 5], B: f32[N, 5]):
    T = tir.alloc(f32[2 * N + 2, 5])
    for y, x in tir.grid(2 * N + 2, 5):
        T[y, x] = A[y, x] * 2
    for y, x in tir.grid(N, 5):
        B[y, x] = T[{0} * y, x] + T[{0} * y + 1, x] - T[{0} * y + 2, x]
"""
SIZES = [{"N": n} for n in (0, 1, 10)]


@pytest.mark.parametrize("stride", [1, 2])
def test_three_rows_roll(stride):
    sch = schedule(text := BLUR.format(stride))
    y, _ = sch.get_loops("B")
    sch.compute_at("T", y)
    sch.rolling_buffer("T")
    assert sch.program.buffers["T"].shape == (3, 5)
    with refused(sch, r"parallel\(y\) would change the result: .*T\["):
        sch.parallel(y)
    check_schedule(sch, text, SIZES)


def test_strips_roll_on_their_own_threads():
    sch = schedule(text := BLUR.format(1))
    strips, rows = sch.split(sch.get_loops("B")[0], [None, 4])
    sch.compute_at("T", rows)
    sch.rolling_buffer("T")
    sch.parallel(strips)
    check_schedule(sch, text, SIZES)


def test_refusals():
    sch = schedule(BLUR.format(1))
    with refused(sch, "A must be a temporary with no layout"):
        sch.rolling_buffer("A")
    with refused(sch, "overlapping windows of T of constant extent; use compute_at first"):
        sch.rolling_buffer("T")
    sch.compute_at("T", y := sch.get_loops("B")[0])
    sch.parallel(y)
    with refused(sch, r"rolling_buffer\('T'\) would change the result"):
        sch.rolling_buffer("T")


def test_a_window_with_a_gap():
    sch = schedule(text := BLUR.format(1).replace(" + T[1 * y + 1, x]", ""))
    sch.compute_at("T", sch.get_loops("B")[0])
    sch.rolling_buffer("T")
    check_schedule(sch, text, SIZES)
