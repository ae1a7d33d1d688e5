"""`precompute` and `accumulate_at`, which make register tiles in any affine loops."""

import pytest
from plain_python import check_schedule, refused, schedule

TRIANGLE = """
def f(A: f64[N, K], m: f64[N], C: f64[N, N]):
    for i, k in tir.grid(N, K):
        for j in range(i + 1):
            C[i, j] {update}
"""
UPDATES = [
    "+= (A[i, k] - m[i]) * (A[j, k] - m[j])",
    "+= A[i, k] / A[j, k]",  # the zeros that fill a whole tile give inf and NaN
    "= tir.minimum(C[i, j], A[i, k] + A[j, k])",
]
SIZES = [{"N": 0, "K": 3}, {"N": 1, "K": 1}, {"N": 8, "K": 4}, {"N": 11, "K": 7}]


def tiled(text):
    sch = schedule(text)
    i, k, j = sch.get_loops("C")
    io, ii = sch.split(i, [None, 2])
    jo, ji = sch.split(j, [None, 4], absolute=True)
    ko, ki = sch.split(k, [None, 3])
    sch.reorder(ko, jo, io, ki, ii, ji)
    sch.unroll(ii)
    sch.vectorize(ji)
    return sch, (ko, jo, io, ki, ii, ji)


@pytest.mark.parametrize("whole_tiles", [False, True])
@pytest.mark.parametrize("update", UPDATES)
def test_a_packed_register_tile(update, whole_tiles):
    text = TRIANGLE.format(update=update)
    sch, (ko, jo, io, ki, ii, ji) = tiled(text)
    (right,) = sch.precompute("C", jo, ki, ji, whole_tiles=whole_tiles)
    (left,) = sch.precompute("C", io, ki, ii, whole_tiles=whole_tiles)
    sums = sch.accumulate_at("C", io, whole_tiles=whole_tiles)
    shapes = [sch.program.buffers[block.name].shape for block in (right, left, sums)]
    assert shapes == [(3, 4), (3, 2), (2, 4)]
    assert ("ji" in str(sch.get("C").where)) != whole_tiles
    check_schedule(sch, text, SIZES)


def test_an_operand_must_be_finished():
    sch = schedule(
        "def f(A: f32[8], B: f32[8]):\n for t, i, j in tir.grid(2, 3, 8):\n"
        "  B[j] = B[7 - j] * 2 + A[i]"
    )
    t, i, j = sch.get_loops("B")
    with refused(sch, "would change the result"):
        sch.precompute("B", t, j)


def test_sums_may_not_be_read_early():
    sch = schedule(
        "def f(A: f32[4, 8], C: f32[8], D: f32[4]):\n for t, k in tir.grid(1, 4):\n"
        "  for j in range(8):\n   C[j] += A[k, j]\n  D[k] = C[0]"
    )
    with refused(sch, "would change the result"):
        sch.accumulate_at("C", sch.get_loops("C")[0])


def test_bad_arguments():
    sch = schedule(TRIANGLE.format(update=UPDATES[0]))
    i, k, j = sch.get_loops("C")
    with refused(sch, "loop j must count from 0 to a constant or a size"):
        sch.precompute("C", i, k, j)
    with refused(sch, "loop i is not between loop k and block C"):
        sch.precompute("C", k, i)
    with refused(sch, "named twice"):
        sch.precompute("C", i, k, k)
    sch = schedule("def f(A: f32[4], B: f32[4, 4]):\n for i, j in tir.grid(4, 4):\n  B[i, j] = 1")
    i, j = sch.get_loops("B")
    with refused(sch, "no operand of block B"):
        sch.precompute("B", i, j)
    with refused(sch, "must be an update"):
        sch.accumulate_at("B", i)
