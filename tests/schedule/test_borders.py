import pytest
from plain_python import check_schedule, refused, schedule

BORDER = """
def f(A: f32[N, 3], B: f32[N + 2, 5]):
    for i, j in tir.grid(N + 2, 5):
        B[i, j] = {}
"""


@pytest.mark.parametrize("depth", [0, 1])
@pytest.mark.parametrize(
    "value",
    ["A[i - 1, j - 1] if 1 <= i <= N and 1 <= j < 4 else 7", "-1 if j > 2 else B[i, j] * 2"],
)
def test_the_constant_gets_a_block_of_its_own(value, depth):
    sch = schedule(text := BORDER.format(value))
    assert sch.decompose_padding("B", sch.get_loops("B")[depth]).name == "B_pad_const"
    assert "else" not in str(sch.program)
    check_schedule(sch, text, [{"N": 0}, {"N": 4}])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("i + j", "does not store a value or a constant according to its indices"),
        ("B[i, j] if B[i, j] > 0 else 0", "does not store a value or a constant"),
        ("B[i, j + 1] if j < 4 else 0", r"would change the result: .*B\[0, 4\]"),
    ],
)
def test_refusals(value, message):
    with refused(sch := schedule(BORDER.format(value)), message):
        sch.decompose_padding("B", sch.get_loops("B")[0])
