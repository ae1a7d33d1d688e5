import pytest
from plain_python import check_schedule, refused, schedule

SIZES = [{"N": 7}, {"N": 1}]


def chain(first, second, dtype="f32", between="pass"):
    return f"""
def f(A: f32[N, N], B: f32[N, N]):
    T = tir.alloc({dtype}[N, N])
    for i, j in tir.grid(N, N):
        {first}
    {between}
    for i, j in tir.grid(N, N):
        {second}
"""


@pytest.mark.parametrize(
    ("step", "text"),
    [
        (
            "compute_inline",
            chain("T[j, N - 1 - i] = A[i, j] + i", "B[i, j] = T[i, j] * T[j, i // 2]"),
        ),
        ("compute_inline", chain("T[i, j] = A[i, j] * 3", "B[i, j] = T[i, j] / 2", "i8")),
        ("compute_inline", chain("T[i, j] = A[i, j] / 3", "B[i, j] = T[i, j]", "f16")),
        (
            "compute_inline",
            chain(
                "T[i, j] = i8(i * 60)",
                "B[i, j] = tir.sum(f32(T[k, j]) for k in range(N) if T[i, k] > 0)",
                "i8",
            ),
        ),
        (
            "reverse_compute_inline",
            chain("T[i, j] = A[i, j] * 3", "B[j, i] += T[N - 1 - i, j] + A[j, i]", "i32"),
        ),
        ("reverse_compute_inline", chain("T[i, j] = A[i, j] * 3", "if j < i: B[i, j] = T[i, j]")),
        (
            "reverse_compute_inline",
            chain("T[i, j] = tir.sum(A[i, k] for k in range(j))", "B[j, i] = T[i, j]"),
        ),
        (
            "reverse_compute_inline",
            chain("T[i, j] = tir.sum(A[i, k] for k in range(j))", "B[i, j] += T[i, j]"),
        ),
    ],
    ids=range(8),
)
def test_the_temporary_goes_and_its_cast_stays(step, text):
    sch = schedule(text)
    getattr(sch, step)("T" if step == "compute_inline" else "B")
    assert set(sch.program.buffers) == {"A", "B"}
    check_schedule(sch, text, SIZES)


@pytest.mark.parametrize(
    ("step", "block", "text", "message"),
    [
        (
            "compute_inline",
            "B",
            chain("T[i, j] = A[i, j]", "B[i, j] = T[i, j]"),
            "B is an argument",
        ),
        (
            "compute_inline",
            "T",
            chain("T[i, j] = A[i, j]", "A[i, j] = T[j, i]"),
            r"would change the result: .*A\[",
        ),
        (
            "compute_inline",
            "T",
            chain("T[i, j] = tir.sum(A[i, k] for k in range(N))", "B[i, j] = T[i, j]"),
            "earlier values",
        ),
        (
            "compute_inline",
            "T",
            chain("T[i, j] = 1", "B[i, j] = T[i, j]", between="if N: T[0, 0] = 2"),
            "writes T too",
        ),
        (
            "reverse_compute_inline",
            "B",
            chain("T[i, j] = A[i, j]", "B[i, j] = T[i, 0]"),
            "try compute_inline",
        ),
        (
            "reverse_compute_inline",
            "B",
            chain("T[i, j] = B[j, i]", "B[i, j] = T[i, j]"),
            "would change the result",
        ),
        (
            "reverse_compute_inline",
            "B",
            chain("T[i, j] = tir.sum(A[i, k] for k in range(N))", "B[i, j] = T[i, j] + 1"),
            "plain copy",
        ),
    ],
    ids=range(7),
)
def test_refusals(step, block, text, message):
    sch = schedule(text)
    with refused(sch, message):
        getattr(sch, step)(block)


@pytest.mark.parametrize(
    ("value", "dtype", "inlined"),
    [
        ("A[i, j] * 3", "f32", "tir.rounded(A[i, j] * 3) + 1"),
        ("-A[i, j] ** 2", "f32", "-tir.rounded(A[i, j] ** 2) + 1"),
        (
            "A[i, j] * 3 if i < j else A[j, i]",
            "f32",
            "(tir.rounded(A[i, j] * 3) if i < j else A[j, i]) + 1",
        ),
        (
            "(A[i, j] * 3 if i < j else 0) + A[j, i]",
            "f32",
            "(tir.rounded(A[i, j] * 3) if i < j else 0) + A[j, i] + 1",
        ),
        ("f32(i) * 0.1 + A[j, i]", "f32", "tir.rounded(f32(i) * 0.1) + A[j, i] + 1"),
        ("A[i, j] * 3 + A[j, i]", "f32", "A[i, j] * 3 + A[j, i] + 1"),
        ("A[i, j] * 3", "f64", "f64(A[i, j] * 3) + 1"),
    ],
)
def test_a_stored_product_stays_rounded(value, dtype, inlined):
    sch = schedule(text := chain(f"T[i, j] = {value}", "B[i, j] = T[i, j] + 1", dtype))
    sch.compute_inline("T")
    assert str(sch.get("B").value) == inlined
    check_schedule(sch, text, SIZES)


BRANCHES = """
def f(A: i32[N], B: u8[N + 1]):
    for i in range(N):
        if {test}:
            B[i + 1] {then}
        {otherwise}:
            B[i + 1] = B[i] + 1
"""


@pytest.mark.parametrize("then", ["= A[i] * 100", "+= 200"])
@pytest.mark.parametrize("test", ["A[i] > 0", "A[i] > 0 and B[i] < 3"])
def test_merge_branches(test, then):
    text = BRANCHES.format(test=test, then=then, otherwise="else")
    sch = schedule(text)
    sch.merge_branches("B")
    assert not sch.get("B").when and str(sch.program).count("B[i + 1] = ") == 1
    check_schedule(sch, text, [{"N": 19}])


def test_branches_that_leave_a_case_out_stay_apart():
    sch = schedule(BRANCHES.format(test="A[i] > 0", then="= 0", otherwise="elif A[i] < -2"))
    with refused(sch, "under the opposite of a test"):
        sch.merge_branches("B")


def test_a_test_that_reads_the_target_is_made_twice():
    text = BRANCHES.format(test="B[i + 1] > 3", then="= 0", otherwise="if not B[i + 1] > 3")
    with refused(sch := schedule(text), "does not read that"):
        sch.merge_branches("B")
