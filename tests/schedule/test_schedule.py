"""Handles, copies and the trace."""

import pytest
from plain_python import MATMUL, check_schedule, refused, schedule

import tir
from tir.schedule import Schedule


def test_a_handle_survives_until_a_step_consumes_it():
    sch = schedule(MATMUL)
    i, j, _ = sch.get_loops("C")
    other = sch.copy()
    sch.split(i, [None, 4])
    assert (
        str(sch.get(j).extent) == "N" and str(other.get(i).extent) == "M" and len(other.trace) == 0
    )
    with refused(sch, r"loop i is gone: split\(i, \[None, 4\]\) consumed it"):
        sch.parallel(i)
    with refused(sch, "belongs to another schedule"):
        sch.parallel(schedule(MATMUL).get_loops("C")[0])


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda sch: sch.get_block("CC"), "did you mean C"),
        (lambda sch: sch.cache_read("C", "a"), "did you mean A"),
        (
            lambda sch: sch.split(sch.get_loops("C")[0], factor=[None, 2]),
            "no keyword named 'factor'; did you mean factors",
        ),
        (lambda sch: sch.parallel("i"), "expected a loop"),
        (
            lambda sch: sch.compute_inline(sch.get_loops("C")[0]),
            "expected a block or its name, not loop i",
        ),
        (lambda sch: sch.split(sch.get_loops("C")[0]), r"split\(loop, factors, absolute\)"),
        (lambda sch: sch.set_scope("Q", "local"), "no buffer named 'Q'"),
        (lambda sch: Schedule(MATMUL), "takes a program"),
    ],
)
def test_misuse(misuse, message):
    sch = schedule(MATMUL)
    with refused(sch, message):
        misuse(sch)


def test_producers_and_consumers():
    sch = schedule(MATMUL)
    stages = sch.pad_einsum("C", [2, 2, 2])
    assert set(sch.get_producers("C")) == set(stages.reads) and sch.get_consumers("C") == [
        stages.write
    ]


def test_a_trace_applies_to_another_program_or_not_at_all():
    sch = schedule(MATMUL)
    i, j, k = sch.get_loops("C")
    sch.reorder(k, *sch.split(j, factors=[None, 4]))
    sch.parallel(i)
    doubles = schedule(text := MATMUL.replace("f32", "f64"))
    sch.trace.apply(doubles)
    assert str(doubles.program) == str(sch.program).replace("f32", "f64")
    check_schedule(doubles, text, [{"M": 2, "N": 5, "K": 3}])
    racing = Schedule(
        tir.parse("def f(C: f32[1]):\n for i, j, k in tir.grid(2, 2, 2):\n  C[0] += 1")
    )
    with refused(racing, r"step 4 of the trace, parallel\(i\)"):
        sch.trace.apply(racing)
