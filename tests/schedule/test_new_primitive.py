"""A primitive needs only its function. The rest comes from its signature."""

from dataclasses import replace

import pytest
from plain_python import assert_runs_as, refused

import tir
from tir.codegen import build
from tir.ir.program import Program
from tir.ir.stmt import Block, For
from tir.ir.traversal import find
from tir.ir.tree import swap
from tir.schedule import Schedule, Trace, trace
from tir.schedule.gate import primitive
from tir.schedule.proposals import Reordered
from tir.schedule.schedule import method_for

TEXT = "def f(A: f32[4], B: f32[4]):\n for i in range(4):\n  A[i] = 1\n  B[i] = {}"


@primitive(Reordered)
def rotate(program: Program, loop: For, by: int = 1, gives: str = "blocks"):
    rotated = replace(loop, body=loop.body[by:] + loop.body[:by])
    yield Reordered(swap(program, loop, rotated))
    blocks = list(find(rotated, Block))
    return {"blocks": blocks, "loops": (rotated,), "both": (rotated, blocks[0])}[gives]


@pytest.fixture
def extended(monkeypatch):
    monkeypatch.setattr(Schedule, "rotate", method_for(rotate), raising=False)
    yield lambda text: Schedule(tir.parse(text))
    trace.STEP_NAMES.remove("rotate")


@pytest.mark.parametrize(
    ("gives", "result"),
    [("blocks", "[block B, block A]"), ("loops", "(i,)"), ("both", "(i, block B)")],
)
def test_it_gets_handles_and_is_traced(extended, gives, result):
    sch = extended(text := TEXT.format(2))
    (i,) = sch.get_loops("A")
    assert repr(sch.rotate(i, gives=gives)) == result
    sch.unroll(i)
    from_json, from_python = extended(text), extended(text)
    Trace.from_json(sch.trace.to_json()).apply(from_json)
    exec(str(sch.trace), {"sch": from_python})
    assert from_json.program == from_python.program == sch.program
    assert_runs_as(build(sch.program), text)


def test_it_is_proved(extended):
    sch = extended(TEXT.format("A[i]"))
    with refused(sch, r"rotate\(i\) would change the result"):
        sch.rotate(*sch.get_loops("A"))


def test_a_parameter_that_would_get_a_raw_handle_is_an_error():
    def unannotated(program: Program, loop):
        yield

    def listed(program: Program, loop: list[For]):
        yield

    def optional(program: Program, loop: For | None = None):
        yield

    for function in (unannotated, listed, optional):
        with pytest.raises(TypeError, match=f"parameter loop of {function.__name__} must be"):
            method_for(primitive(Reordered)(function))
