import pytest
from plain_python import MATMUL, check_schedule, refused, schedule

from tir.codegen import build

SIZES = [{"M": m, "N": n, "K": k} for m, n, k in [(3, 35, 17), (2, 16, 8), (1, 1, 1), (2, 3, 0)]]


@pytest.mark.parametrize(
    ("step", "axis"),
    [("parallel", 0), ("parallel", 1), ("vectorize", 0), ("vectorize", 1), ("vectorize", 2)],
)
def test_any_loop_of_a_matmul(step, axis):
    sch = schedule(MATMUL)
    getattr(sch, step)(sch.get_loops("C")[axis])
    check_schedule(sch, MATMUL, SIZES)


@pytest.mark.parametrize("name", ["f16", "f64", "i8", "u16", "i64", "boolean"])
def test_lanes_combine_for_every_reducer(name):
    reducers = {"f16": ["sum", "max"], "boolean": ["any", "all", "max", "min"]}.get(
        name, ["sum", "prod", "max", "min"]
    )
    text = f"def f(A: {name}[M, N], R: {name}[4, M]):\n for i in range(M):\n"
    for at, reducer in enumerate(reducers):
        text += (
            f"  with tir.block('{reducer}'):\n   R[{at}, i] = tir.{reducer}(A[i, k] for k in"
            " range(N))\n"
        )
    sch = schedule(text)
    for reducer in reducers:
        sch.vectorize(sch.get_loops(reducer)[1])
    check_schedule(sch, text, [{"M": 6, "N": n} for n in (1, 3, 32, 71)])


@pytest.mark.parametrize("step", ["parallel", "vectorize"])
def test_a_temporary_is_private_to_an_iteration(step):
    text = """
    def f(A: f32[M, N], B: f32[M, N]):
        T = tir.alloc(f32[N])
        for i in range(M):
            for j in range(N):
                T[j] = A[i, j] * 2
            top = tir.max(T[k] for k in range(N))
            for j in range(N):
                B[i, j] = T[N - 1 - j] - top
    """
    sch = schedule(text)
    getattr(sch, step)(sch.get_loops("B")[0])
    check_schedule(sch, text, [{"M": 37, "N": 50}, {"M": 2, "N": 0}])


@pytest.mark.parametrize("step", ["parallel", "vectorize"])
@pytest.mark.parametrize(
    "statement", ["A[i + 1] = A[i]", "A[i] = A[i + 1]", "A[0] = i", "A[I[i]] = i"]
)
def test_a_race_is_refused(step, statement):
    sch = schedule(f"def f(A: f32[N + 1], I: i32[N]):\n for i in range(N):\n  {statement}")
    with refused(sch, r"would change the result: .*i=\d.*A\[.*i=\d"):
        getattr(sch, step)(sch.get_loops("A")[0])


def test_threads_may_not_share_a_sum():
    sch = schedule(MATMUL)
    with refused(sch, "rfactor"):
        sch.parallel(sch.get_loops("C")[2])


def test_a_later_step_may_not_break_a_promise():
    sch = schedule(
        "def f(A: f32[9, 9]):\n for i, j in tir.grid(8, 8):\n  A[i + 1, j + 1] = A[i, j]"
    )
    i, j = sch.get_loops("A")
    sch.parallel(j)
    with refused(sch, r"reorder\(j, i\) would change the result"):
        sch.reorder(j, i)
    with refused(sch, "already parallel"):
        sch.unroll(j)


def test_a_long_unrolled_loop_is_written_out_in_chunks():
    text = """
def f(A: f32[N], B: f32[N]):
    for i in range(3, 4099):
        if i < N:
            B[i] = B[i - 1] + A[i] * (i % 3)"""
    sch = schedule(text)
    sch.unroll(sch.get_loops("B")[0])
    assert 100 < build(sch.program).source.count("A[") < 500
    check_schedule(sch, text, [{"N": 0}, {"N": 700}, {"N": 4090}, {"N": 4200}])


def test_a_prefetch_does_not_count_as_a_read_that_may_leave_its_buffer():
    text = "def f(A: f32[9, 40], B: f32[9]):\n for i, j in tir.grid(9, 40):\n  B[i] += A[i, j]"
    sch = schedule(text)
    sch.prefetch(sch.get_loops("B")[0], "A")
    source = build(sch.program).source
    assert "tir_prefetch(" in source and "tir_stay_inside" not in source


def test_unroll_and_prefetch():
    sch = schedule(MATMUL)
    i, j, k = sch.get_loops("C")
    with refused(sch, "constant"):
        sch.unroll(k)
    ko, ki = sch.split(k, [None, 3])
    sch.unroll(ki)
    sch.prefetch(ko, "B", 100)
    sch.prefetch(i, "A")
    with refused(sch, "ahead must be a whole number"):
        sch.prefetch(j, "B", -1)
    check_schedule(sch, MATMUL, SIZES)
