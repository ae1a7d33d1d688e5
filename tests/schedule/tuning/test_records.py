import json
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tir
from tir import f32
from tir.codegen import build
from tir.schedule import Schedule, TuningError, auto_schedule, jit
from tir.schedule.records import Records
from tir.schedule.trials import Task, Trial

GOLDEN = (
    Path(__file__).parent.parent / "golden" / "records_1.sql"
)  # written by an earlier release: never rewrite it
WAVE = "def f(A: f32[9]):\n    for i in range(1, 9):\n        A[i] = A[i - 1] + 1"


def split(program, size):
    sch = Schedule(program)
    sch.split(
        sch.get_loops(program.params[-1].name)[0],
        [None, sch.sample_categorical([size], name="size")],
    )
    return sch.trace.to_json()


def test_a_killed_tuner_leaves_its_trials_and_no_process(lab):
    process = lab.script("""
def space(sch):
    size = sch.sample_categorical([2, 3, 4], name="size")
    sch.split(sch.get_loops("B")[0], [None, size])
    if size == 3 and sch.sample_categorical([False, True]):
        print("stuck", flush=True)
        while True:
            __import__("time").sleep(1)

tune(program, space=space, seconds=600, time_limit=600, records=file, progress=False)
""")
    assert process.stdout.readline() == "stuck\n"
    process.kill()
    assert process.stdout.read() == ""  # its workers hold the pipe as long as they live
    assert lab.query("SELECT status FROM trials") == [("ok",)] * 3
    assert auto_schedule(lab.program, records=lab.file).trace.decisions["size"] in (2, 3, 4)

    def space(sch):
        sch.split(sch.get_loops("B")[0], [None, sch.sample_categorical([2, 3, 4, 5], name="size")])

    tuned = lab.tune(space, records=lab.file)
    assert [trial.decisions for trial in tuned.trials] == [{"size": 5}]
    assert auto_schedule(lab.program, records=lab.file).trace.to_json() == tuned.trace.to_json()


def test_two_writers(lab):
    text = """
from tir.schedule.records import Records, Task, Trial
print("ready", flush=True)
while not os.path.exists(file + ".go"):
    __import__("time").sleep(0.001)
for number in range(40):
    trial = Trial("hung", message=f"{0} {{number}}")
    Records(file, create=True).add(Task("other", "c", "any", "{{}}"), trial)
def space(sch):
    sch.split(sch.get_loops("B")[0], [None, {0}])
tune(program, space=space, records=file, progress=False)
"""
    processes = [lab.script(text.format(size)) for size in (2, 3)]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 2
    Path(f"{lab.file}.go").touch()
    assert [process.wait(300) for process in processes] == [0, 0]
    assert lab.query("SELECT status, count(DISTINCT message || trace) FROM trials GROUP BY 1") == [
        ("hung", 80),
        ("ok", 2),
    ]
    assert lab.query("SELECT (SELECT count(*) FROM tasks), count(*) FROM winners") == [(2, 2)]


def test_a_stored_finalist_is_proved_and_validated_again(lab):
    records, task = Records(lab.file, create=True), Task.here(lab.program, "c", {})
    lab.among("wrong")(sch := Schedule(lab.program))
    records.add(task, Trial("ok", seconds=1e-12, trace=sch.trace.to_json(), digest="1"))
    records.add(
        task,
        Trial(
            "ok", seconds=1e-12, trace=sch.trace.to_json().replace("wrong", "undefined"), digest="2"
        ),
    )
    records.add_winner(task, sch.trace.to_json())
    assert lab.tune(lab.among("right"), records=lab.file).trace.decisions == {"code": "right"}
    assert lab.query("SELECT digest FROM trials WHERE status != 'ok'") == [("1",)]
    assert sch.trace.to_json() not in records.traces(task)


def test_a_trace_that_no_longer_fits_is_skipped(lab):
    program, records = tir.parse(WAVE), Records(lab.file, create=True)
    racing = Schedule(tir.parse(WAVE.replace("i - 1", "i")))
    racing.parallel(racing.get_loops("A")[0])
    for trace in (split(program, 3), racing.trace.to_json(), "no trace"):
        records.add_winner(Task.here(program, "c", {}), trace)
    assert auto_schedule(program, records=lab.file).trace.decisions == {"size": 3}


def test_other_programs_targets_and_hardware_get_the_rules(lab, monkeypatch):
    Records(lab.file, create=True).add_winner(
        Task.here(lab.program, "c", {}), split(lab.program, 3)
    )
    assert auto_schedule(lab.program, records=str(lab.file)).trace.decisions == {"size": 3}
    assert "size" not in auto_schedule(tir.parse(lab.text), records=lab.file).trace.decisions
    assert "size" not in auto_schedule(lab.program, "cuda:sm_80", records=lab.file).trace.decisions
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert "size" not in auto_schedule(lab.program, records=lab.file).trace.decisions


def test_jit_uses_the_records(lab, monkeypatch):
    built, symbolic, records = [], tir.parse(lab.text), Records(lab.file, create=True)
    monkeypatch.setitem(
        jit.__globals__,
        "build",
        lambda program, target: built.append(str(program)) or build(program, target),
    )
    for program, sizes, size in (
        (symbolic.specialize(N=20), {}, 3),
        (symbolic, {"N": 30}, 7),
        (tir.einsum("i,i->i", f32[20], f32[20]), {}, 11),
    ):
        records.add_winner(Task.here(program, "c", sizes), split(program, size))
    for length in (20, 30, 40):
        np.testing.assert_array_equal(
            jit(symbolic, records=lab.file)(a := np.arange(length, dtype=np.float32)), 2 * a
        )
    np.testing.assert_array_equal(jit("i,i->i", records=lab.file)(a[:20], a[:20]), a[:20] ** 2)
    assert [[size for size in (3, 7, 11) if f"io * {size} + ii" in text] for text in built] == [
        [3],
        [7],
        [],
        [11],
    ]


def test_version_1_keeps_loading(lab):
    with closing(sqlite3.connect(lab.file)) as db:
        db.executescript(GOLDEN.read_text())
    task = Task.here(lab.program, "c", {})
    lab.query(f"UPDATE tasks SET hardware = '{task.hardware}'")
    records = Records(lab.file, create=True)
    found = {trial.decisions.get("factors"): trial.status for trial in records.trials(task)}
    assert found == {None: "ok", (None, 3): "ok", (1, 1): "refused"}
    (winner,) = lab.query("SELECT trace FROM winners")[0]
    assert json.loads(auto_schedule(lab.program, records=lab.file).trace.to_json()) == json.loads(
        winner
    )
    records.add(task, trial := replace(records.trials(task)[0], seconds=1.0))
    assert records.trials(task)[-1] == trial


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("newer", "version 2 of the format, and this release reads up to 1"),
        ("foreign", "not one of tuning records"),
        ("text", "not a database"),
        ("one byte", "not one of tuning records"),
        ("cut short", "malformed"),
        ("scribbled", "damaged|malformed"),
    ],
)
def test_a_file_that_cannot_be_used_is_left_alone(lab, kind, message):
    if kind in ("newer", "cut short", "scribbled"):
        Records(lab.file, create=True).add_winner(
            Task.here(lab.program, "c", {}), split(lab.program, 2)
        )
        whole = lab.file.read_bytes()
    match kind:
        case "newer" | "foreign":
            lab.query("PRAGMA user_version = 2" if kind == "newer" else "CREATE TABLE trials (x)")
        case "text" | "one byte":
            lab.file.write_text("x" if kind == "one byte" else "my notes\n" * 100)
        case _:
            lab.file.write_bytes(
                whole[:5000] + b"\xff" * (len(whole) - 5000) * (kind == "scribbled")
            )
    before = lab.file.read_bytes()
    for use in (
        lambda: lab.tune(None, records=lab.file),
        lambda: auto_schedule(lab.program, records=lab.file),
    ):
        with pytest.raises(TuningError, match=f"left as they are: .*({message})"):
            use()
    assert lab.file.read_bytes() == before and list(lab.file.parent.iterdir()) == [lab.file]


def test_missing_files(lab):
    with pytest.raises(TuningError, match="there is no such file"):
        auto_schedule(lab.program, records=lab.file)
    with pytest.raises(TuningError, match="its folder does not exist"):
        lab.tune(None, records=lab.file / "inside.db")
    assert not lab.file.exists()
