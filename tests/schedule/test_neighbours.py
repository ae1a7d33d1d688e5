import pytest
from plain_python import refused, schedule

TEXT = """
def f(A: f32[8], B: f32[4], C: f32[4], S: f32[()]):
    T = tir.alloc(f32[8])
    for i in range(8):
        T[i] = A[i]
    for i in range(4):
        T[i] = 1
    for i in range(4):
        B[i] = T[i]
    for i in range(4):
        C[i] = T[i + 4] + B[i]
    S[()] = tir.sum(C[k] for k in range(4))
"""


@pytest.mark.parametrize(
    ("block", "producers", "consumers"),
    [
        ("T", [], ["C"]),
        ("T_1", [], ["B"]),
        ("B", ["T_1"], ["C"]),
        ("C", ["B", "T"], ["S"]),
        ("S", ["C"], []),
    ],
)
def test_producers_and_consumers_follow_values_not_names(block, producers, consumers):
    sch = schedule(TEXT)
    assert sorted(one.name for one in sch.get_producers(block)) == producers
    assert sorted(one.name for one in sch.get_consumers(sch.get_block(block))) == consumers


def test_a_mistyped_name():
    with refused(sch := schedule(TEXT), "no block named 'T_2'; did you mean T_1"):
        sch.get_consumers("T_2")
