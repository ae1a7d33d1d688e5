"""Loops written by hand."""

import pytest
from plain_python import check_schedule, extents, refused, schedule

import tir
from tir.schedule import Trace

TRANSPOSE = """
def f(A: f32[N, N], B: f32[N, N]):
    for i, j in tir.grid(N, N):
        B[j, i] = A[i, j]
"""
TILES = """
def f(A: f32[N, N], B: f32[N, N]):
    for a, b in tir.grid((N + 3) // 4, (N + 3) // 4):
        for y in range(4 * b, tir.minimum(4 * b + 4, N)):
            for x in range(4 * a, tir.minimum(4 * a + 4, N)):
                with tir.block("B", j=y, i=x):
                    B[j, i] = A[i, j]
"""
SIZES = [{"N": 0}, {"N": 1}, {"N": 9}]
SUMS = """
def f(A: f32[5, 7], S: f32[5]):
    for i in range(5):
        S[i] = tir.sum(A[i, k] for k in range(7))
"""
SPLIT_SUMS = """
def f(A: f32[5, 7], S: f32[5]):
    for ko, i, ki in tir.grid(2, 5, 4):
        if ko * 4 + ki < 7:
            with tir.block("S", i=i, k=ko * 4 + ki):
                S[i] = tir.sum(A[i, k], over=k)
"""
SPARSE = """
def f(Start: i32[4], A: f32[9], S: f32[3]):
    for i in range(3):
        S[i] = tir.sum(A[k] for k in range(Start[i], Start[i + 1]))
"""
STENCIL = """
def f(A: f32[10], B: f32[8]):
    T = tir.alloc(f32[10])
    for i in range(10):
        T[i] = A[i] * 2
    for i in range(8):
        B[i] = T[i] + T[i + 2]
"""


def test_tiles_by_hand_are_a_step_like_any_other():
    sch = schedule(TRANSPOSE)
    sch.rewrite(tir.parse(TILES))
    assert list(sch.get("B").bindings) == ["i", "j"]
    sch.vectorize(sch.get_loops("B")[-1])
    check_schedule(sch, TRANSPOSE, SIZES)
    Trace.from_json(sch.trace.to_json()).apply(again := schedule(TRANSPOSE))
    assert again.program == sch.program


@pytest.mark.parametrize(
    "body",
    [
        "for j, i in tir.grid(N, N):\n  B[j, i] = A[i, j]",
        (
            "for io, j, ii in tir.grid((N + 1) // 2, N, 2):\n  if io * 2 + ii < N:\n   B[j, io * 2"
            " + ii] = A[io * 2 + ii, j]"
        ),
        "for i in tir.parallel(N):\n  for j in range(N):\n   B[N - 1 - j, i] = A[i, N - 1 - j]",
        "for i in range(N):\n  B[0, i] = A[i, 0]\n  for j in range(1, N):\n   B[j, i] = A[i, j]",
    ],
    ids=["swapped", "split", "reversed", "peeled"],
)
def test_blocks_need_no_bindings(body):
    sch = schedule(TRANSPOSE)
    sch.rewrite(f"def g(A: f32[N, N], B: f32[N, N]):\n {body}")
    assert sch.program.name == "f"
    check_schedule(sch, TRANSPOSE, SIZES)


@pytest.mark.parametrize(
    "body",
    [
        (
            "for i in range(5):\n  S[i] = tir.sum(A[i, a * 4 + b] for a in range(2) for b in"
            " range(4) if a * 4 + b < 7)"
        ),
        "for i in range(5):\n  S[i] = 0\n for k, i in tir.grid(7, 5):\n  S[i] += A[i, k]",
    ],
    ids=["split", "decomposed"],
)
def test_a_reduction_needs_no_bindings(body):
    sch, text = schedule(SUMS), f"def f(A: f32[5, 7], S: f32[5]):\n {body}"
    with refused(sch, r"k=6\) would no longer run"):
        sch.rewrite(text.replace("< 7", "< 6").replace("grid(7", "grid(6"))
    sch.rewrite(text)
    check_schedule(sch, SUMS)


@pytest.mark.parametrize(
    ("text", "edited", "message"),
    [
        (
            TRANSPOSE,
            TILES.replace("(N + 3) // 4,", "N // 4,"),
            r"with N=\d+, the caller reads B\[.*no longer get",
        ),
        (TRANSPOSE, TILES.replace("A[i, j]", "A[j, i]"), "block B"),
        (TRANSPOSE, TILES.replace("A[i, j]", "A[i, j] + 1"), "block B would compute"),
        (TRANSPOSE, TILES.replace("4 * b + 4, N", "4 * b + 4, N + 1"), "outside its shape"),
        (TRANSPOSE, TILES.replace("B: f32", "B: f64"), "arguments must keep"),
        (TRANSPOSE, TILES.replace("    for a", "    assert N > 4\n    for a"), "asserts"),
        (TRANSPOSE, TILES.replace("    for a", "    T = tir.alloc(f32[2])\n    for a"), "T is new"),
        (TRANSPOSE, TILES + "    for i in range(N):\n        B[i, i] = 0", "is new"),
        (TRANSPOSE, TILES.replace(" in range", " range"), "line 4"),
        (TRANSPOSE, None, "a program or its text"),
        (SUMS, SPLIT_SUMS.replace("< 7", "< 6"), "k=6"),
        (SUMS, SPLIT_SUMS.replace("ko * 4", "ko * 3"), r"k=3\) would update S\[\d\] twice"),
        (
            SUMS,
            SPLIT_SUMS.replace("S[i] = tir.sum(A[i, k], over=k)", "S[i] += A[i, k]"),
            r"S \(init\)",
        ),
        (SUMS, SUMS.replace("tir.sum", "tir.max"), "block S"),
        (SPARSE, SPARSE.replace("+ 1])", "+ 1] - 1)"), "assumes the worst"),
        (SPARSE, SPARSE.replace("(Start[i],", "(Start[0],"), "assumes the worst"),
        (SPARSE, SPARSE.replace("(Start[i],", "(int(Start[i]) + 1,"), "assumes the worst"),
    ],
)
def test_a_wrong_edit_is_refused(text, edited, message):
    sch = schedule(text)
    with refused(sch, rf"(?s)^rewrite\(\.\.\.\) .*{message}"):
        sch.rewrite(edited)


def test_loops_whose_bounds_come_from_data():
    sch = schedule(SPARSE)
    sch.split(sch.get_loops("S")[1], [None, 2])
    sch.rewrite(SPARSE.replace("in range(3)", "in tir.parallel(3)"))
    assert len(sch.get_loops("S")) == 2
    check_schedule(sch, SPARSE, Start=[0, 4, 4, 9])


def test_a_producer_may_be_computed_again():
    fused = """
def f(A: f32[10], B: f32[8]):
    T = tir.alloc(f32[10])
    for i in tir.parallel(8):
        for x in range(2):
            with tir.block("T", i=i + 2 * x):
                T[i] = A[i] * 2
        B[i] = T[i] + T[i + 2]
"""
    sch = schedule(STENCIL)
    sch.rewrite(fused)
    check_schedule(sch, STENCIL)
    sch.rewrite(STENCIL)
    assert extents(sch, "T") == [10]


def test_a_nest_that_stays_keeps_its_handles():
    sch = schedule(STENCIL)
    (first,), (second,) = sch.get_loops("T"), sch.get_loops("B")
    sch.rewrite(
        STENCIL.replace("range(8)", "tir.unrolled(8)").replace("f32[10])", 'f32[10], "local")')
    )
    sch.vectorize(first)
    assert sch.program.buffers["T"].scope == "local"
    with refused(sch, r"loop i is gone: rewrite\(\.\.\.\) consumed it"):
        sch.parallel(second)


def test_attempt_takes_back_its_steps_and_keeps_the_refusal():
    sch = schedule(SUMS)
    i, k = sch.get_loops("S")
    with sch.attempt() as outer:
        sch.parallel(i)
        before = sch.program, sch.trace
        with sch.attempt() as inner:
            sch.parallel(sch.split(k, [None, 4])[0])
        assert (sch.program, sch.trace) == before
        sch.vectorize(k)
    assert outer.refusal is None and "rfactor" in str(inner.refusal)
    assert [step.name for step in sch.trace] == ["get_loops", "parallel", "vectorize"]
    with pytest.raises(ZeroDivisionError), sch.attempt():
        raise ZeroDivisionError


def test_names_stay_short_through_splits_and_fusions():
    sch = schedule(TRANSPOSE.replace("N", "12"))
    for _ in range(40):
        sch.fuse(*sch.split(sch.get_loops("B")[0], [None, 2]))
    assert len(str(sch.program)) < 400


def test_an_instance_that_never_ran_is_named_as_such():
    diagonal = """
def f(A: f32[3, 3]):
    for i in range(3):
        with tir.block("A", i=i, j=i):
            A[i, j] = 1
"""
    with refused(
        sch := schedule(diagonal), r"block A at \(i=\d, j=\d\) would run, which it did not"
    ):
        sch.rewrite(
            "def f(A: f32[3, 3]):\n for i, j in tir.grid(3, 3):\n  A[i, j] = 1\n A[0, 0] = 1"
        )


def test_a_block_with_other_axes_is_not_said_to_run_twice():
    sch = schedule("def f(B: f32[6]):\n for i in range(6):\n  B[i] = 1")
    with pytest.raises(tir.ScheduleError, match="block B cannot be matched"):
        sch.rewrite("def f(B: f32[6]):\n for a, b in tir.grid(6, 2):\n  B[a] = 1")


def test_an_old_instance_at_another_time_is_not_called_new():
    text = """
def f(A: f32[3, 2], B: f32[3], C: f32[3]):
    for i, k in tir.grid(3, 2):
        A[i, k] = 1
        if k == 1:
            with tir.block("B", i=i):
                B[i] = A[i, 1]
    for i in range(3):
        C[i] = 1
"""
    sch = schedule(text)
    with refused(sch, "block B cannot be matched"):
        sch.rewrite(text.replace("k == 1", "k == 0") + "    for i in range(0):\n        C[i] = 1")
