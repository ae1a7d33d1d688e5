import json
from pathlib import Path

import pytest
from every_step import STEPS, scheduled, text_of
from plain_python import assert_runs_as, refused, schedule

import tir
from tir.codegen import build
from tir.schedule import Trace
from tir.schedule.trace import STEP_NAMES

GOLDEN = (
    Path(__file__).parent / "golden"
)  # written by an earlier release: add to them, and never rewrite them


def one_step(name, *args, **keywords):
    step = {"step": name, "args": args, "keywords": keywords, "loops": []}
    return json.dumps({"format": "tir-trace", "version": 1, "steps": [step]})


def test_every_primitive_is_covered():
    assert {step.name for name in STEPS for step in scheduled(name).trace} == STEP_NAMES


@pytest.mark.parametrize("name", STEPS)
def test_json_and_python_replay(name):
    sch, from_json, from_python = scheduled(name), schedule(text_of(name)), schedule(text_of(name))
    loaded = Trace.from_json(sch.trace.to_json())
    assert (loaded.to_json(), str(loaded)) == (sch.trace.to_json(), str(sch.trace))
    loaded.apply(from_json)
    exec(str(loaded), {"sch": from_python})
    assert from_json.program == from_python.program == sch.program


@pytest.mark.parametrize("name", STEPS)
def test_stored_traces_and_programs_keep_loading(name):
    sch, stored = schedule(text_of(name)), tir.parse((GOLDEN / f"{name}.txt").read_text())
    Trace.from_json((GOLDEN / f"{name}.json").read_bytes()).apply(sch)
    for program in {sch.program, stored}:
        run = (
            (lambda *args, program=program: tir.interpret(program, *args))
            if name == "ring"
            else build(program)
        )
        assert_runs_as(run, text_of(name), [{"M": 3, "N": 5}])


def test_a_misfit_names_the_step_and_the_reason():
    trace = scheduled("ring").trace
    with refused(
        sch := schedule(text_of("ring").replace("B", "Z")),
        r"step 1 of the trace, cache_read.*no block named 'B'",
    ):
        trace.apply(sch)
    sch = schedule(
        text_of("ring")
        .replace("= A[i, j]", "= A[i, j]\n        A[i, j] = 0")
        .replace("A: f32", "A: f64")
    )
    with refused(sch, r"step \d+ of the trace, tensorize\(.*does not fit this program"):
        trace.apply(sch)
    with refused(
        sch, r"step 1 of the trace, get_loops\('B'\).*it gave 0 loops then, and gives 2 here"
    ):
        Trace.from_json(one_step("get_loops", "B")).apply(sch)


def test_loading_and_printing_execute_nothing(tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    for text in (
        one_step("__init__"),
        one_step(code),
        one_step("unroll", **{code: 1}),
        one_step("transform_layout", "A", {"vars": [code], "indices": []}),
        one_step("transform_layout", "A", {"vars": ["i"], "indices": [code]}),
    ):
        with pytest.raises(tir.ScheduleError, match="this is not a trace"):
            Trace.from_json(text)
    trace, sch = (
        Trace.from_json(one_step("compute_inline", f"'); {code}; ('")),
        schedule(text_of("ring")),
    )
    with refused(sch, "no block named"):
        exec(str(trace), {"sch": sch})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "this is not a trace"),
        pytest.param("[" * 100_000, "this is not a trace", id="deep"),
        ('{"format": "tir-trace", "version": 2}', "has version 2 of the format"),
        (one_step("unroll", {"loop": 0, "name": "i"}), "a loop that no earlier step gives"),
    ],
)
def test_what_is_no_trace(text, message):
    with pytest.raises(tir.ScheduleError, match=message):
        Trace.from_json(text)
