"""Program texts, traces and tuning records that a release wrote open whole, and mean the same.

The stored trace of each single primitive is in tests/schedule/golden.
"""

import json
import platform
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from plain_python import TYPES, assert_same, random_array
from released import samples

import tir
from tir.codegen import build
from tir.codegen.c.host import host_cpu
from tir.schedule import Schedule, Trace, auto_schedule, tune

HERE = Path(__file__).parent
DTYPES = {np.dtype(dtype).name: dtype for dtype in TYPES.values()}
# The type of these now depends on their values, as in Python, so the printer spells out a cast.
RESPELLED = {
    "(-2) ** i": "int((-2) ** i)",
    "B[i] if B[i] > 0 else -7": "i32(B[i] if B[i] > 0 else -7)",
    "(1 if i < 3 else 0.5)": "float(1 if i < 3 else 0.5)",
}


def stored(pattern):
    """Runs a test on each release's files of one kind."""
    paths = sorted(HERE.glob(f"*/{pattern}"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(HERE)))


def text_of(path):
    return path.read_text(encoding="utf-8").removesuffix("\n")


@stored("programs/*.txt")
def test_a_program_computes_what_it_did(path):
    program = tir.parse(text_of(path))
    arguments = json.loads(path.with_suffix(".json").read_bytes())
    for run in (build(program), lambda *args: tir.interpret(program, *args)):
        arrays = [np.array(one["before"], DTYPES[one["dtype"]]) for one in arguments]
        pairs = list(zip(arguments, arrays, strict=True))
        run(*(array[()] if one["is_scalar"] else array for one, array in pairs))
        for one, array in pairs:
            assert_same(array, np.array(one["after"], array.dtype), one["name"])


@stored("programs/*.txt")
def test_a_program_prints_as_it_did(path):
    """Tuning records are found by this text."""
    expected = text_of(path)
    for old, new in RESPELLED.items():
        expected = expected.replace(old, new)
    assert str(tir.parse(text_of(path))) == expected


@stored("schedules/*")
def test_a_schedule_by_the_rules_replays_and_reads_back(path):
    program = tir.parse(text_of(path / "program.txt"))
    trace = Trace.from_json((path / "trace.json").read_bytes())
    assert json.loads(trace.to_json()) == json.loads((path / "trace.json").read_bytes())
    sch = Schedule(program)
    trace.apply(sch)

    rng = np.random.default_rng(0)
    inputs = [random_array(rng, param.dtype.dtype, param.shape) for param in program.params[:-1]]
    expected = tir.interpret(program, *inputs)
    for scheduled in {sch.program, tir.parse(text_of(path / "scheduled.txt"))}:
        if "tir.bind" in str(scheduled):
            kernel = build(scheduled, "cuda:sm_90a", emulate=True)
        else:
            kernel = build(scheduled)
        assert_same(kernel(*inputs), expected)


def released_name_of_this_cpu():
    """Records are found by this text too. The caller sets one thread."""
    info = Path("/proc/cpuinfo")
    text = info.read_text().partition("\n\n")[0] if info.exists() else ""
    names = re.findall(r"(?m)^model name\s*: (.*)", text) or [platform.machine()]
    numbers = re.findall(r"(?m)^(?:cpu family|model|CPU implementer|CPU part)\s*: (.*)", text)
    return f"{names[0]} ({'/'.join(numbers)}), {8 * host_cpu().vector_bytes}-bit vectors, 1 thread"


@stored("records.sql")
def test_records_are_found_and_resumed(path, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    records = tmp_path / "records.db"
    with closing(sqlite3.connect(records)) as db, db:
        db.executescript(text_of(path))
        db.execute("UPDATE tasks SET hardware = ?", [released_name_of_this_cpu()])

    for program in (samples.transpose(), samples.symbolic_row_sums()):
        assert auto_schedule(program, records=records).trace.decisions == {"factors": (None, 7)}

    resumed = tune(samples.transpose(), space=samples.tiles, records=records, progress=False)
    assert resumed.trace.decisions == {"factors": (None, 7)}
    assert "ok" not in [trial.status for trial in resumed.trials], "a known kernel was timed again"
