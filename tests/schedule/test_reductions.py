import pytest
from plain_python import MATMUL, check_schedule, refused, schedule

SIZES = [{"M": 3, "N": 5, "K": 11}, {"M": 2, "N": 1, "K": 2}, {"M": 1, "N": 2, "K": 0}]
HEAD = "def f(A: f64[M, K], S: f64[M]):\n for i in range(M):\n  "


@pytest.mark.parametrize("depth", range(3))
def test_decompose_reduction(depth):
    sch = schedule(MATMUL)
    assert sch.decompose_reduction("C", sch.get_loops("C")[depth]).name == "C_init"
    with refused(sch, "already decomposed"):
        sch.decompose_reduction("C", sch.get_loops("C")[0])
    check_schedule(sch, MATMUL, SIZES)


def test_the_init_stays_outside_the_reduction():
    sch = schedule(MATMUL)
    i, j, k = sch.get_loops("C")
    sch.reorder(k, j)
    with refused(sch, "must run before reduction loop k"):
        sch.decompose_reduction("C", j)


@pytest.mark.parametrize("part", [0, 1])
@pytest.mark.parametrize(
    "statement",
    [
        "S[i] = tir.prod(A[i, k] for k in range(K))",
        "S[i] = tir.max(-abs(A[i, k]) for k in range(1, K))",
        "S[i] = tir.sum(A[i, k] for k in range(K) if A[i, k] > 0)",
        "S[i] = tir.min(A[i, k] for k in range(K) if k >= i)",
        "for k in range(K): S[i] += A[i, k]",
    ],
)
def test_rfactor_frees_a_loop_for_threads(statement, part):
    sch = schedule(HEAD + statement)
    loop = sch.split(sch.get_loops("S")[1], [None, 4])[part]
    assert sch.rfactor(loop, -part).name == "S_rf"
    sch.parallel(loop)
    check_schedule(sch, HEAD + statement, SIZES)


def test_rfactor_of_the_only_reduction_loop():
    sch = schedule(MATMUL)
    sch.rfactor(sch.get_loops("C")[2], 1)
    assert str(sch.program.buffers["C_rf"].shape) == "(M, K, N)"
    check_schedule(sch, MATMUL, SIZES)


@pytest.mark.parametrize(
    ("statement", "depth", "axis", "message"),
    [
        ("S[i] += A[i, k]", 0, 0, "no block reduces over loop i"),
        ("S[i] += A[i, k]", 1, 2, "factor_axis must be from -2 to 1"),
        ("S[i] += A[i, k] * S[i]", 1, 0, "read its target"),
        ("S[i] = S[i] * 2 + A[i, k]", 1, 0, "no block reduces"),
    ],
)
def test_rfactor_refuses(statement, depth, axis, message):
    sch = schedule(f"{HEAD}for k in range(K): {statement}")
    with refused(sch, message):
        sch.rfactor(sch.get_loops("S")[depth], axis)
