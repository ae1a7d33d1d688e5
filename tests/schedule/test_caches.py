import pytest
from plain_python import MATMUL, check_schedule, refused, schedule

SIZES = [{"M": 5, "N": 9, "K": 7}, {"M": 1, "N": 1, "K": 0}]
HEAD = "def f(A: f32[M, N], I: i32[M, N], B: f32[M, N]):\n for i, j in tir.grid(M, N):\n  "
INDICES = {"I": lambda array: abs(array) % array.shape[1]}


def test_a_matmul_in_cached_tiles():
    sch = schedule(MATMUL)
    i, j, k = sch.get_loops("C")
    (io, ii), (jo, ji) = sch.split(i, [None, 2]), sch.split(j, [None, 4])
    sch.reorder(io, jo, k, ii, ji)
    copies = [
        sch.cache_read("C", 0, "local"),
        sch.cache_read("C", "B", "shared"),
        sch.cache_write("C", 0, "local"),
    ]
    assert [copy.name for copy in copies] == ["A_local", "B_shared", "C_local"]
    sch.compute_at(copies[0], io)
    sch.compute_at(copies[1], k)
    sch.reverse_compute_at(copies[2], jo)
    sch.parallel(io)
    sch.vectorize(ji)
    check_schedule(sch, MATMUL, SIZES)


@pytest.mark.parametrize(
    "statement",
    [
        "B[i, j] += A[i, j]",
        "B[i, j // 4] += A[i, j] * 2",
        "B[i, j % 2] = tir.maximum(B[i, j % 2], A[i, j])",
        "B[i, j // 2 * 2] = A[i, j]",
        "B[i, j] = B[i, j - 1] + A[i, j] if j else 0",
        "if A[i, j] > 0:\n   B[i, j] = 1",
        "if j <= i:\n   B[i, j] = 1",
        "B[i, I[i, j]] = A[i, j]",
    ],
)
def test_cache_write_keeps_what_the_block_does_not_write(statement):
    sch = schedule(HEAD + statement)
    sch.cache_write("B", "B", "local")
    check_schedule(sch, HEAD + statement, SIZES, **INDICES)


@pytest.mark.parametrize(
    "statement", ["S[i] += A[i, j]", "S[i] *= A[i, j]", "S[i] = tir.maximum(S[i], A[i, j])"]
)
def test_cache_write_of_an_update_joins_the_old_value(statement):
    sch = schedule(text := HEAD.replace("B: f32[M, N]", "S: f32[M]") + statement)
    sch.cache_write("S", "S", "local")
    check_schedule(sch, text, [{"M": 3, "N": 4}, {"M": 3, "N": 0}])


def test_cache_write_of_an_update_that_never_runs():
    sch = schedule(text := HEAD + "B[i, 0] += A[i, j]")
    sch.cache_write("B", "B", "local")
    check_schedule(sch, text, [{"M": 3, "N": 4}, {"M": 3, "N": 0}])


@pytest.mark.parametrize(
    ("statement", "buffer"),
    [
        ("B[i, j] = A[i, I[i, j]]", "A"),
        ("B[i, I[i, j]] = A[i, j]", "I"),
        ("B[i, j] = B[i - 1, j] + 1 if i else 0", "B"),
        ("B[i, j] = A[i, j] + A[M - 1 - i, j // 2]", "A"),
    ],
)
def test_cache_read_sees_current_values(statement, buffer):
    sch = schedule(HEAD + statement)
    sch.cache_read("B", buffer, "local")
    check_schedule(sch, HEAD + statement, SIZES, **INDICES)


def test_refusals():
    sch = schedule(MATMUL)
    with refused(sch, "block C reads A, B; 2 is not one of them"):
        sch.cache_read("C", 2)
    with refused(sch, "block C writes C; 'A' is not one of them"):
        sch.cache_write("C", "A")
    with refused(sch, "no scope named 'locl'; did you mean local"):
        sch.cache_read("C", "A", "locl")
