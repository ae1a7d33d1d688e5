import functools
import itertools
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest
from matplotlib.figure import Figure

import tir
from tir import f32
from tir.codegen import build
from tir.codegen.cuda.driver import card
from tir.schedule import Schedule, TuningError, auto_schedule, tune
from tir.schedule.tuning.worker import Worker


def statuses(tuned):
    return {trial.decisions.get("code", "default"): trial.status for trial in tuned.trials}


def split_by(sch, sizes):
    sch.split(sch.get_loops("B")[0], [None, min(sch.sample_categorical(sizes), 4)])


def test_the_rules_are_the_default_space(capsys):
    program = tir.einsum("ij->ji", f32[50, 70])
    tuned = tune(program, trials=3, seconds=600)
    assert [trial.status for trial in tuned.trials] == ["ok"] * 3
    assert tuned.trials[0].trace == auto_schedule(program).trace.to_json()
    assert isinstance(tuned, Schedule) and tuned.trace.to_json() in [
        trial.trace for trial in tuned.trials
    ]
    np.testing.assert_array_equal(
        build(tuned.program)(a := np.arange(3500, dtype=np.float32).reshape(50, 70)), a.T
    )
    assert "3 ok" in capsys.readouterr().err

    dots, best, _ = tuned.plot(Figure().subplots()).lines
    assert (
        list(best.get_ydata()) == list(itertools.accumulate(dots.get_ydata(), min))
        and len(dots.get_ydata()) == 3
    )


def test_faults_are_recorded_and_the_search_goes_on(lab, monkeypatch):
    spans, call = [], Worker.call

    def logged(worker, method, *args):
        start = time.monotonic()
        try:
            return call(worker, method, *args)
        finally:
            spans.append((method, start, time.monotonic()))

    def space(sch):
        name = sch.sample_categorical(
            ["slow", "wrong", "crashes", "crashes_later", "unbuildable", "missing", "right"],
            name="code",
        )
        sch.tensorize(sch.get_loops("B")[0], name)

    monkeypatch.setattr(Worker, "call", logged)
    tuned = lab.tune(space, records=lab.file)
    assert statuses(tuned) == {
        "default": "ok",
        "wrong": "wrong",
        "crashes": "crashed",
        "crashes_later": "crashed",
        "unbuildable": "refused",
        "missing": "refused",
        "right": "ok",
    }
    assert tuned.trace.decisions == {"code": "right"}
    messages = "\n".join(message for (message,) in lab.query("SELECT message FROM trials"))
    for cause in (
        "but the reference gives",
        "the kernel crashed",
        "its worker died",
        "compiler failed",
        "no intrinsic named",
    ):
        assert cause in messages
    for one, other in itertools.permutations(spans, 2):
        assert one[0] != "time" or one[2] <= other[1] or other[2] <= one[1], (
            f"{other[0]} ran beside a timing"
        )


def test_a_hang_is_cut_off_even_in_the_default(lab):
    lab.tune(lab.among("right"))  # with the caches warm, a short limit is safe on a busy machine
    tuned = lab.tune(lab.among("hangs", "right"), time_limit=8)
    assert statuses(tuned) == {"default": "hung", "right": "ok"}
    assert (tuned.trace.decisions, tuned.speedup) == ({"code": "right"}, None)


def test_a_space_that_fails_or_returns_a_copy(lab):
    def space(sch):
        copy = sch.copy()
        if (size := copy.sample_categorical([2, 0, "exit"], name="code")) == "exit":
            os._exit(7)
        copy.split(copy.get_loops("B")[0], [None, 4 // size])
        return copy

    tuned = lab.tune(space)
    assert statuses(tuned) == {"default": "ok", 0: "crashed", "exit": "crashed"}
    assert all(cause in str(tuned.trials) for cause in ("ZeroDivisionError", "exit status 7"))
    assert "split" in str(tuned.trace)


def test_twins_are_timed_once_and_the_reference_runs_once_for_each_input(
    lab, tmp_path, monkeypatch
):
    def reference(a):
        with (tmp_path / "calls").open("a") as file:
            file.write(f"{a.size}\n")
        return a * 2

    monkeypatch.setattr("tir.schedule.tuning.tune.MOST_WORKERS", 1)
    space = functools.partial(
        split_by, sizes=[2, 4, 8, 16]
    )  # of a module that no worker could import
    tuned = tune(
        tir.parse(lab.text),
        space=space,
        sizes={"N": 37},
        reference=reference,
        seconds=600,
        progress=False,
    )
    assert len(tuned.trials) == 2
    assert (tmp_path / "calls").read_text().split() == ["37"] * 3  # plain data, infs and NaNs
    np.testing.assert_array_equal(build(tuned.program)(np.ones(5, np.float32)), 2)


def test_time_ends_the_search(lab):
    assert len(lab.tune(lab.among("right", "slow", "wrong"), seconds=1e-6).trials) == 1


def test_nothing_passes(lab):
    with pytest.raises(
        TuningError,
        match="no candidate has passed; the default's trial is 'wrong'.*the reference gives",
    ):
        lab.tune(lab.among("wrong"))


def test_inputs_that_random_data_cannot_replace():
    program = tir.parse(
        "def f(A: f32[3], At: i32[20], x: f32, B: f32[20]):\n for i in range(20):\n  B[i] +="
        " A[At[i]] * x"
    )
    with pytest.raises(TuningError, match=r"no candidate can be validated.*pass inputs="):
        tune(program, progress=False)
    assert (
        tune(
            program,
            inputs={"At": lambda rng, shape, sizes: rng.integers(3, size=shape)},
            progress=False,
        ).seconds
        > 0
    )


def test_ctrl_c_keeps_what_was_found(lab, tmp_path):
    process = lab.script("""
def space(sch):
    if sch.sample_categorical([False, True], name="stuck"):
        print("stuck", flush=True)
        while True:
            __import__("time").sleep(1)

import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background inherits none
tuned = tune(program, space=space, seconds=600, time_limit=600, records=file, progress=False)
print(tuned.trace.decisions, [trial.status for trial in tuned.trials])
""")
    assert process.stdout.readline() == "stuck\n"
    process.send_signal(signal.SIGINT)
    assert (
        process.stdout.read() == "{'stuck': False} ['ok']\n"
    )  # the pipe closes only when its workers are gone too
    assert process.wait() == 0 and len(lab.query("SELECT * FROM winners")) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": None}, r"needs sizes to be timed at, as in sizes=\{'N': 512\}"),
        ({"sizes": {"N": -1}}, "do not fit double"),
        ({"sizes": {"N": 4, "M": 4}}, "do not fit double"),
        ({"seconds": float("nan")}, "seconds must be a number above 0"),
        ({"trials": 0}, "trials must be a number above 0"),
        ({"space": "rules"}, "space is a function"),
        (
            {"space": functools.partial(lambda lock, sch: None, threading.Lock())},
            "hold something that cannot",
        ),
        ({"inputs": {"a": 1}}, "no argument named 'a'"),
        ({"hardware": "H100"}, "needs ray=True"),
        ({"target": "metal"}, "there is no target"),
    ],
)
def test_bad_arguments(lab, options, message):
    with pytest.raises(tir.Error, match=message):
        tune(tir.parse(lab.text), **{"sizes": {"N": 4}, "records": lab.file, **options})
    assert not lab.file.exists()


def test_a_missing_extra(lab, monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm", None)
    with pytest.raises(TuningError, match=r"pip install '.\[tune\]'"):
        tune(lab.program)


@pytest.mark.skipif(not card(), reason="there is no card")
def test_cuda_is_timed_on_a_card():
    program = tir.einsum("ij->ji", f32[500, 700])
    assert [trial.status for trial in tune(program, "cuda", trials=3).trials] == ["ok"] * 3


@pytest.mark.skipif(bool(card()), reason="there is a card")
def test_with_no_card_cuda_is_ranked_by_its_profile():
    def space(sch):
        loops = sch.get_loops("Out")
        is_across = sch.sample_categorical([True, False], name="across")
        sch.bind(loops[is_across], "blockIdx.x")
        sch.bind(loops[not is_across], "threadIdx.x")

    program = tir.einsum("ij,j->ij", f32[256, 256], f32[256])
    with pytest.warns(UserWarning, match="no card .* ranks the candidates by their profiles"):
        sch = tune(program, "cuda:sm_80", space=space, progress=False)
    assert sch.trace.decisions == {"across": False} and "profile" in sch.hardware
