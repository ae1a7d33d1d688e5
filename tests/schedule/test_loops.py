import itertools

import pytest
from plain_python import MATMUL, check_schedule, extents, refused, schedule

SIZES = [
    {"M": m, "N": n, "K": k} for m, n, k in [(5, 9, 7), (4, 8, 4), (1, 1, 1), (3, 2, 0), (0, 2, 3)]
]
TRIANGLE = """
def f(A: f32[M, M]):
    for i in range(1, M):
        for j in range(i, M):
            A[i, j] += A[i - 1, j]
"""


@pytest.mark.parametrize("factors", [[None, 4], [3, None], [2, None, 3], [None]], ids=str)
def test_split_every_loop(factors):
    sch = schedule(MATMUL)
    for loop in sch.get_loops("C"):
        assert len(sch.split(loop, factors)) == len(factors)
    check_schedule(sch, MATMUL, SIZES)


def test_split_a_loop_whose_bounds_vary():
    sch = schedule(TRIANGLE)
    i, j = sch.get_loops("A")
    sch.split(j, [None, 4])
    sch.split(i, [None, 2])
    check_schedule(sch, TRIANGLE, SIZES)


def test_split_a_reduction_over_a_sliding_window():
    text = (
        "def f(A: f32[M + 6], S: f32[M]):\n for i in range(M):\n  S[i] = tir.sum(A[k] for k in"
        " range(i, i + 7))"
    )
    sch = schedule(text)
    sch.vectorize(sch.split(sch.get_loops("S")[1], [None, 4])[1])
    check_schedule(sch, text, SIZES)


def test_split_a_loop_whose_bounds_are_data():
    text = """
    def f(Row: i32[4], X: f32[12], Y: f32[3]):
        for i in range(3):
            Y[i] = tir.sum(X[k] for k in range(Row[i], Row[i + 1]))
    """
    sch = schedule(text)
    i, k = sch.get_loops("Y")
    sch.vectorize(sch.split(k, [None, 4])[1])
    sch.parallel(i)
    check_schedule(sch, text, Row=[1, 6, 6, 12])


@pytest.mark.parametrize(
    ("factors", "message"),
    [
        ([None, None], "only one factor"),
        ([None, 0], "whole number"),
        ([2.0, None], "whole number"),
        ([4, 4], "less than the extent M"),
        ([], "no factors"),
        (4, "a list"),
    ],
)
def test_bad_factors(factors, message):
    sch = schedule(MATMUL)
    with refused(sch, message):
        sch.split(sch.get_loops("C")[0], factors)


@pytest.mark.parametrize("axes", [(0, 1), (1, 2), (0, 1, 2)], ids=str)
@pytest.mark.parametrize("is_fixed", [False, True])
def test_fuse_then_split(axes, is_fixed):
    text = MATMUL.translate(str.maketrans("MNK", "597")) if is_fixed else MATMUL
    sch = schedule(text)
    loops = sch.get_loops("C")
    outer, _ = sch.split(sch.fuse(*(loops[axis] for axis in axes)), [None, 4])
    if 2 in axes:
        with refused(sch, r"C\["):
            sch.parallel(outer)
    else:
        sch.parallel(outer)
    check_schedule(sch, text, SIZES[:1] if is_fixed else SIZES)


def test_fuse_needs_a_rectangle():
    sch = schedule(TRIANGLE)
    with refused(sch, "bounds of loop j depend"):
        sch.fuse(*sch.get_loops("A"))
    with refused(sch, "must be a loop of its own"):
        sch.fuse(*reversed(sch.get_loops("A")))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3)))[1:], ids=str)
def test_reorder_a_reduction(order):
    sch = schedule(MATMUL)
    loops = sch.get_loops("C")
    sch.reorder(*(loops[at] for at in order))
    assert [str(extent) for extent in extents(sch, "C")] == ["MNK"[at] for at in order]
    check_schedule(sch, MATMUL, SIZES)


def test_reorder_a_triangle():
    sch = schedule(TRIANGLE)
    sch.reorder(*reversed(sch.get_loops("A")))
    check_schedule(sch, TRIANGLE, SIZES)


def test_reorder_around_other_blocks():
    text = """
    def f(A: f32[M, N], B: f32[M, N], S: f32[M]):
        for i in range(M):
            S[i] = 1
            for j in range(N):
                B[i, j] = A[i, j] + S[i]
            S[i] = tir.sum(B[i, k] for k in range(N))
    """
    sch = schedule(text)
    sch.reorder(*reversed(sch.get_loops("B")))
    check_schedule(sch, text, SIZES)


@pytest.mark.parametrize(
    "statement",
    [
        "A[i + 1, j] = A[i, j + 1]",
        "A[0, i + j] = i",
        "A[0, 0] = A[0, 0] * 0.5 + i",
        "A[0, 0] += A[0, 0] * j",
        "A[0, I[i, j]] = j",
    ],
)
def test_reorder_gives_a_counterexample(statement):
    sch = schedule(
        f"def f(A: f32[9, 9], I: i32[4, 4]):\n for i, j in tir.grid(4, 4):\n  {statement}"
    )
    with refused(
        sch,
        r"(?s)reorder\(j, i\) would change the result: .*\(i=\d, j=\d\).*A\[.*\(i=\d,"
        r" j=\d\).*# <--",
    ):
        sch.reorder(*reversed(sch.get_loops("A")))


def test_add_unit_loop():
    sch = schedule(text := "def f(A: f32[()]):\n A[()] += 1")
    sch.vectorize(sch.add_unit_loop("A"))
    check_schedule(sch, text)
