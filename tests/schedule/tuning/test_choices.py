import numpy as np
import pytest
from plain_python import refused, schedule

import tir
from tir import f16, f32
from tir.codegen import build, validate
from tir.schedule import Schedule, Trace, auto_schedule
from tir.schedule.choices import Decisions, tile_sizes
from tir.schedule.rules import apply_rules

COPY = "def f(A: f32[100], B: f32[100]):\n    for i in range(100):\n        B[i] = A[i]"
SOFTMAX = """
def f(A: f32[140, 512], B: f32[140, 512]):
    for i in range(140):
        total = tir.sum(tir.exp(A[i, k]) for k in range(512))
        for j in range(512):
            B[i, j] = tir.exp(A[i, j]) / total
"""
STENCIL = """
def f(A: f32[42, 42], B: f32[40, 40]):
    for i, j in tir.grid(40, 40):
        B[i, j] = tir.sum(A[i + r, j + s] for r in range(3) for s in range(3))
"""


def driven(sch, wanted):
    sch._search = Decisions(wanted)
    return sch


def test_defaults_and_names():
    sch = schedule(COPY)
    (i,) = sch.get_loops("B")
    assert sch.sample_categorical(np.array([4, 8])) == 4
    assert sch.sample_categorical(range(3), default=None) is None
    assert sch.sample_categorical([[1, 2], [3, 4]], decision=[3, 4]) == (3, 4)
    assert (
        sch.sample_tile(i),
        sch.sample_tile(i, most=1000, multiple=16),
        sch.sample_tile(i, default=np.int32(7)),
    ) == (
        64,
        112,
        7,
    )
    assert sch.trace.decisions == {
        "choice": 4,
        "choice_1": None,
        "choice_2": (3, 4),
        "i": 64,
        "i_1": 112,
        "i_2": 7,
    }


def test_tiles_need_not_divide():
    assert tile_sizes(100, 8, 40, 1) == [8, 10, 12, 15, 16, 20, 24, 25, 32, 34, 40]
    assert tile_sizes(tir.sizes("M", "N")[0], 1, 64, 8) == [8, 16, 24, 32, 48, 64]
    assert tile_sizes(0, 4, 64, 1) == [4]


def test_a_search_decides_through_copies_and_attempts_but_not_in_a_replay():
    sch = driven(schedule(COPY), {"size": 9, "lost": True})
    with sch.attempt():
        assert sch.sample_categorical([1, True], name="lost") is True
        sch.get_block("missing")
    copy, (i,) = sch.copy(), sch.get_loops("B")
    copy.split(i, [None, copy.sample_categorical([2, 8, 32], name="size")])
    assert (copy.trace.decisions, sch.trace.decisions, sch._search.changed) == (
        {"size": 8},
        {},
        {"lost": True, "size": 8},
    )

    from_json, from_python = (driven(schedule(COPY), {"size": 32}) for _ in range(2))
    Trace.from_json(copy.trace.to_json()).apply(from_json)
    exec(str(copy.trace), {"sch": from_python})
    assert from_json.trace.to_json() == from_python.trace.to_json() == copy.trace.to_json()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("sample_categorical([])", "at least one value"),
        ("sample_categorical('abc')", "the candidates are a list"),
        ("sample_categorical([i])", "to choose a loop, choose its position"),
        ("sample_categorical([1], decision=2)", "not among its candidates"),
        ("sample_categorical([1], name=2)", "name is a string"),
        ("sample_tile('B')", "expected a loop"),
        ("sample_tile(i, default=0)", "must be a whole number"),
        ("sample_tile(i, least=9, most=15, multiple=8)", "no multiple of 8 lies between 9 and 15"),
    ],
)
def test_refusals(call, message):
    with refused(sch := schedule(COPY), message):
        eval(f"sch.{call}", {"sch": sch, "i": sch.get_loops("B")[0]})


@pytest.mark.parametrize(
    ("program", "target", "choices"),
    [
        (
            tir.einsum("ik,kj->ij", f32[70, 600], f32[600, 128]),
            "c",
            "tile k_block row_block l2_eighths pack_left prefetch_result",
        ),
        (tir.einsum("ik,kj->ij", f32[3, 50], f32[50, 300]), "c", "rows vectors k_step"),
        (tir.einsum("ik,jk->ij", f32[3, 50], f32[70, 50]), "c", "rows columns"),
        (tir.einsum("ij->ji", f32[70, 50]), "c", "rows columns"),
        (tir.parse(SOFTMAX), "c", "accumulators prefetch_every"),
        (tir.parse(STENCIL), "c", "rows partials"),
        (
            tir.einsum("ik,kj->ij", f32[70, 40], f32[40, 50]),
            "cuda:sm_80",
            "tile stages k_step group",
        ),
        (tir.einsum("ik,kj->ij", f16[128, 512], f16[512, 128]), "cuda:sm_90a", "tile stages"),
        (tir.einsum("ij->ji", f32[70, 50]), "cuda:sm_80", "tile threads"),
    ],
    ids=[
        "packed",
        "streamed",
        "dots",
        "transpose",
        "softmax",
        "stencil",
        "gpu",
        "wgmma",
        "gpu transpose",
    ],
)
def test_the_rules_hold_with_every_choice_changed(program, target, choices):
    apply_rules(default := driven(Schedule(program), {}), target)
    met = default._search.met
    assert {name.partition(".")[2] for name in met} >= set(choices.split())
    assert default.program == auto_schedule(program, target).program

    wanted = {
        name: next((one for one in choice.candidates if one != choice.default), None)
        for name, choice in met.items()
    }
    apply_rules(sch := driven(Schedule(program), wanted), target)
    assert sch.program != default.program
    assert sch.trace.decisions.keys() >= {
        name for name in met if name.partition(".")[2] in choices.split()
    }  # none was taken back
    validate(sch.program, program) if target == "c" else build(sch.program, target)
