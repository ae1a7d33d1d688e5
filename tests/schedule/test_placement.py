import pytest
from plain_python import check_schedule, extents, refused, schedule

SIZES = [{"M": 5, "N": 11}, {"M": 2, "N": 4}, {"M": 1, "N": 0}]
BLUR = """
def f(A: f32[M + 2, N + 1], B: f32[M, N]):
    T = tir.alloc(f32[M + 2, N])
    for y, x in tir.grid(M + 2, N):
        T[y, x] = A[y, x] + A[y, x + 1]
    for y, x in tir.grid(M, N):
        B[y, x] = T[y, x] - T[y + 2, x]
"""
SOFTMAX = """
def f(A: f32[M, N], B: f32[M, N]):
    S = tir.alloc(f32[M])
    for i in range(M):
        S[i] = tir.sum(tir.exp(A[i, k]) for k in range(N))
    for i, j in tir.grid(M, N):
        B[i, j] = tir.exp(A[i, j]) / S[i]
"""


@pytest.mark.parametrize("depth", range(4))
@pytest.mark.parametrize(
    ("step", "moved", "host"), [("compute_at", "T", "B"), ("reverse_compute_at", "B", "T")]
)
def test_a_stencil_at_every_depth(step, moved, host, depth):
    sch = schedule(BLUR)
    y, x = sch.get_loops(host)
    (yo, yi), (xo, xi) = sch.split(y, [None, 2]), sch.split(x, [None, 4])
    sch.reorder(yo, xo, yi, xi)
    getattr(sch, step)(moved, [yo, xo, yi, xi][depth])
    check_schedule(sch, BLUR, SIZES)


def test_a_block_that_overlapping_tiles_repeat_moves_inside_each_of_them():
    text = """
def f(A: f32[10, 3], B: f32[8]):
    T = tir.alloc(f32[10])
    for y in range(10):
        T[y] = tir.sum(A[y, k] for k in range(3))
    for y in range(8):
        B[y] = T[y] - T[y + 2]
"""
    sch = schedule(text)
    sch.compute_at("T", sch.split(sch.get_loops("B")[0], [None, 4])[0])
    _, rows, k = sch.get_loops("T")
    sch.rfactor(k, 0)
    sch.reverse_compute_at("T", rows)
    assert extents(sch, "T") == [2, 6, 3]
    check_schedule(sch, text)


def test_a_producer_covers_just_what_a_tile_reads():
    sch = schedule(BLUR)
    yo, _ = sch.split(sch.get_loops("B")[0], [None, 4])
    sch.compute_at("T", yo)
    assert extents(sch, "T")[1] == 6
    sch.parallel(yo)
    check_schedule(sch, BLUR, SIZES)


@pytest.mark.parametrize(
    ("step", "moved", "host", "depth"),
    [("compute_at", "S", "B", 0), ("compute_at", "S", "B", 1), ("reverse_compute_at", "B", "S", 0)],
)
def test_around_a_reduction(step, moved, host, depth):
    sch = schedule(SOFTMAX)
    getattr(sch, step)(moved, sch.get_loops(host)[depth])
    sch.parallel(sch.get_loops("B")[0])
    check_schedule(sch, SOFTMAX, SIZES)


def test_the_wrong_direction_names_the_right_one():
    sch = schedule(BLUR)
    with refused(sch, "use reverse_compute_at"):
        sch.compute_at("B", sch.get_loops("T")[0])
    with refused(sch, "use compute_at"):
        sch.reverse_compute_at("T", sch.get_loops("B")[0])


@pytest.mark.parametrize(
    ("last", "named"), [("A[i + 1] = T[i]", "A"), ("A[i] = T[i // 2]", "[AT]")]
)
def test_a_move_that_changes_a_value(last, named):
    sch = schedule(
        "def f(A: f32[9], T: f32[8]):\n for i in range(8):\n  T[i] = A[i]\n for i in range(8):\n "
        f" {last}"
    )
    with refused(sch, rf"would change the result: .*{named}\[\d\]"):
        sch.compute_at("T", sch.get_loops("A")[0])
