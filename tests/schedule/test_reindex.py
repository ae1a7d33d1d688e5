import pytest
from plain_python import check_schedule, extents, refused, schedule

CONTRACTION = """
def f(A: f32[N, 2, 3, 4], B: f32[4, 5, 2], C: f32[3, 5, N]):
    for a, b, n in tir.grid(N, 3, 5):
        C[b, n, a] {} tir.sum(A[a, k, b, r] * B[r, n, k] for k in range(2) for r in range(4))
"""
CONVOLUTION = """
def f(X: f32[2, 7], W: f32[3, 2, 3], Y: f32[3, 7]):
    for o, x in tir.grid(3, 7):
        Y[o, x] = tir.sum(
            (X[c, x + r - 1] if 1 <= x + r < 8 else 0) * W[o, c, r]
            for c in range(2) for r in range(3)
        )
"""


@pytest.mark.parametrize("assign", ["=", "+="])
def test_a_contraction_becomes_a_matmul(assign):
    sch = schedule(text := CONTRACTION.format(assign))
    block = "C" if assign == "=" else sch.get_producers("C")[0]
    stages = sch.reindex(block, [["a", "b"], ["n"], ["k", "r"]])
    assert [one.name for one in stages.reads] == ["A_reindex", "B_reindex"]
    assert extents(sch, block)[1:] == [5, 8]
    assert sch.program.buffers["B_reindex"].shape == (5, 8)
    check_schedule(sch, text, [{"N": 0}, {"N": 3}])


def test_a_border_goes_into_the_copy_which_inlines_into_the_padding():
    sch = schedule(CONVOLUTION)
    sch.reindex("Y", [["c", "r"]])
    assert " if " not in str(sch.get("Y").value)
    sch.pad_einsum("Y", [4, 4, 4])
    sch.compute_inline("X_reindex")
    assert extents(sch, "Y") == [4, 8, 8]
    check_schedule(sch, CONVOLUTION)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([["a", "k"]], "must all be reduced over or none"),
        ([["b", "a"]], "constant extents but for the first"),
        ([["a"], ["a"]], "axis a is named twice"),
        ([["z"]], "there is no axis named 'z'"),
        (["a", "b"], "the groups are lists of the names of axes"),
    ],
)
def test_bad_groups(groups, message):
    with refused(sch := schedule(CONTRACTION.format("=")), message):
        sch.reindex("C", groups)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("A[i + 1] = A[i] * 2", "reads its own results"),
        ("A[i] = B[At[i]]", "depends on data"),
        ("A[i] = B[i + 1] * 2 if i < 7 else B[0]", r"after it, block B_reindex .* reads B\[8\]"),
    ],
)
def test_blocks_that_do_not_fit(line, message):
    with refused(
        sch := schedule(f"def f(A: f32[9], B: f32[8], At: i32[8]):\n for i in range(8):\n  {line}"),
        message,
    ):
        sch.reindex("A", [["i"]])


def test_a_split_block_does_not_fit():
    sch = schedule(CONVOLUTION)
    sch.split(sch.get_loops("Y")[1], [None, 2])
    with refused(sch, "must be one loop with fixed bounds and no guard"):
        sch.reindex("Y", [["c", "r"]])
