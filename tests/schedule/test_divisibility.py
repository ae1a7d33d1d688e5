import numpy as np
import pytest
from plain_python import check_schedule, refused, schedule

from tir.errors import ScheduleError

SIZES = [{"M": 3, "N": 5, "K": 6}, {"M": 2, "N": 1, "K": 0}, {"M": 4, "N": 4, "K": 8}]


def product_of(function):
    return f"""
def f(A: f32[M, K], B: f32[K, N], C: f32[M, N]):
    X = tir.alloc(f32[M, K])
    Y = tir.alloc(f32[K, N])
    for i, k in tir.grid(M, K):
        X[i, k] = {function}(A[i, k])
    for k, j in tir.grid(K, N):
        Y[k, j] = {function}(B[k, j])
    for i, j in tir.grid(M, N):
        C[i, j] = tir.sum(X[i, k] * Y[k, j] for k in range(K))
"""


SOFTMAX = """
def f(A: f32[M, K], B: f32[M, K], Unused: f32[N]):
    E = tir.alloc(f32[M, K])
    for i in range(M):
        top = tir.max(A[i, k] for k in range(K))
        for k in range(K):
            E[i, k] = tir.exp(A[i, k] - top)
        total = tir.sum(E[i, k] for k in range(K))
        for k in range(K):
            B[i, k] = E[i, k] / total
"""


def selects(sch):
    """The blocks with one, besides the copies of the arguments."""
    lines = [line.strip() for line in str(sch.program).splitlines() if " else " in line]
    return [line.partition("[")[0] for line in lines if not line.startswith(("A_pad", "B_pad"))]


@pytest.mark.parametrize(
    "function, factors, expected",
    [
        ("", {"K": 4}, []),
        ("abs", {"K": 4}, []),
        ("tir.exp", {"K": 4}, ["X", "Y"]),
        ("tir.exp", {"M": 4, ("B", -1): 8}, []),
    ],
)
def test_a_select_comes_only_where_the_padding_is_wrong(function, factors, expected):
    sch = schedule(text := product_of(function))
    sch.pad_for_divisibility(factors)
    assert selects(sch) == expected
    check_schedule(sch, text, SIZES)


def test_a_maximum_gets_its_identity_from_the_fill():
    sch = schedule(SOFTMAX)
    sch.pad_for_divisibility({"K": 4, "M": 2})
    assert "-tir.inf" in next(
        line for line in str(sch.program).splitlines() if "A_pad[i0, i1] =" in line
    )
    assert selects(sch) == ["E"]
    assert [name for name in sch.program.buffers if name.endswith("_pad")] == ["A_pad", "B_pad"]
    check_schedule(sch, SOFTMAX, SIZES, A=lambda a: -np.abs(a) - 1)


@pytest.mark.parametrize(
    "statement",
    ["S[0] += A[k] + 1", "S[0] = A[k]", "S[0] = tir.maximum(S[0], k)", "A[k] = A[k] * S[0]"],
)
def test_extra_iterations_change_nothing(statement):
    text = f"""
def f(A: i32[K], S: i32[1], Z: f32[M, N]):
 for k in range(K):
  Z0 = A[k]
  {statement}"""
    sch = schedule(text)
    sch.pad_for_divisibility({"K": 4})
    check_schedule(sch, text, SIZES)


def test_ensure_padding():
    sch = schedule(text := product_of("abs"))
    sch.pad_for_divisibility({"K": 4})
    before = sch.program
    sch.ensure_padding("X", 0)
    assert sch.program == before
    sch.ensure_padding("X", 1)
    assert selects(sch) == ["X"]  # Y's zeros still make the terms vanish
    sch.ensure_padding("B_pad", 2)
    assert selects(sch) == ["X", "C"]
    check_schedule(sch, text, SIZES)


@pytest.mark.parametrize(
    "body, key, message",
    [
        ("B[i] = A[i] + W[i + 1]", "N", r"uses W\[i \+ 1\], which does not"),
        ("B[i] = tir.sum(A[k] for k in range(i))", "N", "the range of loop k depends on it"),
        ("B[i] = A[i]", "Q", "no size named 'Q'"),
        ("B[i] = A[i]", ("A", 1), "no axis 1"),
    ],
)
def test_a_dimension_that_cannot_grow(body, key, message):
    sch = schedule(f"def f(A: f32[N], W: f32[N + 1], B: f32[N]):\n for i in range(N):\n  {body}")
    with refused(sch, message):
        sch.pad_for_divisibility({key: 4})
    with refused(sch, "no padding that is tracked"):
        sch.ensure_padding("A", 0)


def test_a_layout_must_still_hold_the_padded_shape():
    sch = schedule(text := product_of("abs").replace("K", "6"))
    (sizes,), other = SIZES[:1], sch.copy()
    sch.transform_layout("X", "{1,0:T(*,4)}")
    sch.pad_for_divisibility({("A", 1): 4})
    check_schedule(sch, text, [sizes])
    other.transform_layout("X", lambda i, k: (i, 5 - k))
    with refused(other, "the layout would put X.0, [67]. at a negative index"):
        other.pad_for_divisibility({("A", 1): 4})


def test_a_loop_that_grows_may_not_read_padding_that_no_writer_reaches():
    """The copies' loops spell the extent in another way, so they would not grow with the rest."""
    sch = schedule("def f(A: i32[N + 2], B: i32[N + 2]):\n for i in range(N + 2):\n  B[i] += A[i]")
    sch.pad_einsum("B", [3])
    with pytest.raises(ScheduleError, match=r"reads A_pad\[\d+\], which nothing has written"):
        sch.pad_for_divisibility({("B_pad", 0): 4})
