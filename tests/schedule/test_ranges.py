import pytest
from plain_python import MATMUL, check_schedule, extents, refused, schedule

SIZES = [{"N": n} for n in (0, 1, 3, 11)]
PAIR = """
def f(A: f32[N + 1], B: f32[N + 1]):
    for i in range(N):
        A[i + 1] = B[{}] + 1
        B[i + 1] = A[i + 1] * 0.5
"""
WAVE = """
def f(A: i32[N + 1, N + 2]):
    for i in range(1, N + 1):
        for j in range(1, N + 1):
            A[i, j] = A[i - 1, j + {}] + 3 * A[i, j - 1]
"""
TRIANGLE = """
def f(A: f32[N, N], S: f32[N]):
    for i in range(N):
        S[i] = tir.sum(A[i, k] for k in range(i))
"""
APART = """
def f(A: i32[13], B: i32[13], S: i32[()]):
    for i in range(8):
        A[i] += 1
    S[()] = {}
    for j in range(4, 12):
        B[j] = {}
"""


@pytest.mark.parametrize("sizes", [[2], [None, 4], [2, None, 3]])
def test_partition_of_a_loop_that_may_be_shorter_than_its_parts(sizes):
    sch = schedule(text := PAIR.format("i"))
    assert len(sch.loop_partition(sch.get_loops("A")[0], sizes)) == max(len(sizes), 2)
    check_schedule(sch, text, SIZES)


def test_partition_of_a_reduction_starts_it_once():
    sch = schedule(TRIANGLE)
    sch.loop_partition(sch.get_loops("S")[1], [2, None])
    check_schedule(sch, TRIANGLE, SIZES)


def test_partition_sizes():
    sch = schedule(APART.format(0, 0))
    (j,) = sch.get_loops("B")
    with refused(sch, "add up to 9, but loop j has 8 iterations"):
        sch.loop_partition(j, [4, 5])
    sch.loop_partition(j, [3, 5])
    assert extents(sch, "B") + extents(sch, "B_1") == [3, 5]
    with refused(sch, r"loop j is gone: loop_partition\(j, \[3, 5\]\) consumed it"):
        sch.reverse(j)


@pytest.mark.parametrize(("between", "second"), [("A[7]", "A[j - 1]"), ("5", "A[j] + S[()]")])
def test_merge_covers_both_ranges_and_moves_what_is_between(between, second):
    sch = schedule(text := APART.format(between, second))
    assert sch.get(sch.merge(*sch.get_loops("A"), *sch.get_loops("B"))).extent == 12
    check_schedule(sch, text)


@pytest.mark.parametrize(("between", "second"), [("0", "A[j + 1]"), ("A[7]", "S[()]")])
def test_merge_keeps_dependences(between, second):
    sch = schedule(APART.format(between, second))
    (i,), (j,) = sch.get_loops("A"), sch.get_loops("B")
    with refused(sch, r"merge\(i, j\) would change the result: .*A\[\d\]"):
        sch.merge(i, j)
    with refused(sch, "two or more different loops"):
        sch.merge(i, i)


def test_fission_and_reverse():
    sch = schedule(text := PAIR.format("i + 1"))
    (i,) = sch.get_loops("A")
    with refused(sch, "block B must be in loop i, and not the last one"):
        sch.fission(i, after="B")
    first, second = sch.fission(i, after="A")
    assert [first, second] == sch.get_loops("A") + sch.get_loops("B")
    sch.reverse(second)
    check_schedule(sch, text, SIZES)


def test_a_carried_value_stops_fission_and_reverse():
    sch = schedule(PAIR.format("i"))
    (i,) = sch.get_loops("A")
    with refused(sch, r"would change the result: .*reads B\[1\]"):
        sch.fission(i, after="A")
    with refused(sch, r"reverse\(i\) would change the result: .*B\[1\]"):
        sch.reverse(i)


@pytest.mark.parametrize(("lean", "factor"), [(0, 1), (1, 2)])
def test_a_skewed_wavefront_is_parallel(lean, factor):
    sch = schedule(text := WAVE.format(lean))
    i, j = sch.get_loops("A")
    with refused(sch, "would change the result"):
        sch.parallel(i)
    with refused(sch, "loop j is not around loop i"):
        sch.skew(i, by=j)
    sch.skew(j, by=i, factor=factor)
    sch.reorder(j, i)
    sch.parallel(i)
    check_schedule(sch, text, SIZES)


def test_a_skew_the_wrong_way_cannot_be_reordered():
    sch = schedule(WAVE.format(0))
    i, j = sch.get_loops("A")
    sch.skew(j, by=i, factor=-1)
    with refused(sch, r"reorder\(j, i\) would change the result: .*reads A"):
        sch.reorder(j, i)


@pytest.mark.parametrize("step", ["pass", "sch.reverse(k)", "sch.reverse(i)", "sch.skew(k, i, -2)"])
def test_reorder_of_a_triangular_reduction(step):
    sch = schedule(TRIANGLE)
    i, k = sch.get_loops("S")
    exec(step, {"sch": sch, "i": i, "k": k})
    sch.reorder(k, i)
    assert sch.get_loops("S") == [k, i]
    check_schedule(sch, TRIANGLE, SIZES)


def test_unit_loops():
    sch = schedule(text := APART.format("A[7]", "S[()]"))
    sch.parallel(sch.add_unit_loop("S"))
    sch.add_unit_loop(sch.get_loops("B")[0])
    assert (extents(sch, "S"), extents(sch, "B")) == ([1], [1, 8])
    check_schedule(sch, text)


def test_a_symbolic_fusion_has_no_range_to_change():
    sch = schedule(MATMUL)
    fused = sch.fuse(*sch.get_loops("C")[:2])
    with refused(sch, "part of a split or fusion of symbolic extents"):
        sch.reverse(fused)
