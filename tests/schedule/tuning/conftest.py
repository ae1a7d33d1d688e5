import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

import tir
from tir.schedule import tune

TEXT = """
def double(A: f32[N], B: f32[N]):
    for i in range(N):
        B[i] = A[i] * 2
"""
RIGHT = "for (int n = 0; n < 4; ++n) ($B)[n] = ($A)[n] * 2;"
CODE = {
    "right": RIGHT,
    "slow": f"usleep(5000); {RIGHT}",
    "wrong": RIGHT.replace("* 2", "* 3"),
    "crashes": "abort();",
    "hangs": "for (;;) pause();",
    "unbuildable": "no C at all",
    # Validation runs it in a new process each time, so only a timing calls it this often.
    "crashes_later": f"static int calls; if (++calls > 1) abort(); {RIGHT}",
}
PRELUDE = f"""
import os, sys, tir
from tir.schedule import tune

program = tir.parse({TEXT!r}).specialize(N=4)
for name, code in {CODE!r}.items():
    tir.define_intrinsic(name, program, code, support="#include <stdlib.h>\\n#include <unistd.h>")

def among(*names):
    def space(sch):
        sch.tensorize(sch.get_loops("B")[0], sch.sample_categorical(names, name="code"))
    return space
"""


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr("tir.schedule.tuning.tune.MOST_WORKERS", 2)


@pytest.fixture
def lab(tmp_path):
    """A tiny program, spaces of intrinsics that behave as their names say, and scripts with no
    guard that tune it.
    """
    names, processes, file = {"__name__": "__main__"}, [], tmp_path / "records.db"
    exec(PRELUDE, names)

    def script(text):
        (path := tmp_path / f"script{len(processes)}.py").write_text(
            f"{PRELUDE}\nfile = {str(file)!r}\n{text}"
        )
        environment = {**os.environ, "PYTHONPATH": str(Path(tir.__file__).parent.parent)}
        processes.append(
            subprocess.Popen(
                [sys.executable, path], stdout=subprocess.PIPE, text=True, env=environment
            )
        )
        return processes[-1]

    def query(sql):
        with closing(sqlite3.connect(file, timeout=60)) as db, db:
            return db.execute(sql).fetchall()

    def until(condition):
        end = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < end
            time.sleep(0.05)

    def tuned(space, **options):
        return tune(names["program"], space=space, **{"seconds": 600, "progress": False, **options})

    yield SimpleNamespace(
        program=names["program"],
        among=names["among"],
        text=TEXT,
        file=file,
        script=script,
        query=query,
        until=until,
        tune=tuned,
    )
    for process in processes:
        process.kill()
        process.communicate()
