"""A short, seeded part of the fuzzer's run, and checks that the fuzzer itself can fail."""

import collections
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import schedule_fuzzer
import workers
from python_meaning import NoAnswer, run_as_python
from schedule_fuzzer import FAMILIES, check_against_python, fuzz_program

import tir
from tir.errors import TargetLimit


@pytest.mark.parametrize(
    ("family", "seed"), [("nests", 0), ("nests", 1), ("strides", 2), ("tails", 3), ("softmaxes", 4)]
)
def test_accepted_schedules_are_right_and_refusals_are_real(family, seed):
    counts = collections.Counter()
    for number in range(40 // FAMILIES[family].schedules):
        fuzz_program(random.Random(f"{seed} {number}"), counts, FAMILIES[family])
    assert counts["schedules"] >= 25 and counts["compared with Python"] >= 10


def test_python_has_the_types_and_identities_of_reductions():
    text = """
def f(A: i8[3], S: i32[2], Top: u8[1], At: i64[1]):
    S[0] = tir.sum(A[k] for k in range(3))
    S[1] = tir.sum(A[k] for k in range(3)) + 1
    Top[0] = tir.min(A[k] for k in range(N))
    At[0] = tir.argmax(A[k] for k in range(3) if k > 0)
"""
    args = {
        "A": np.int8([120, 90, 100]),
        "S": np.int32([0, 0]),
        "Top": np.uint8([0]),
        "At": np.int64([0]),
    }
    results = run_as_python(text, args, {"N": 0})
    assert [results[name].tolist() for name in ("S", "Top", "At")] == [[310, 55], [255], [2]]
    with pytest.raises(NoAnswer):
        run_as_python("def f(A: i8[3]):\n A[0] += 300", {"A": args["A"]}, {})
    with pytest.raises(NoAnswer, match="numpy boolean subtract"):
        text = "def f(A: i8[3]):\n A[0] = (A[1] > 0) - (A[2] > 0 if A[0] else 1)"
        run_as_python(text, {"A": args["A"]}, {})


def test_argmax_compares_signed_and_unsigned_integers_exactly():
    text = """
def f(A: u64[2], B: i32[1], At: i64[1]):
    At[0] = tir.argmax(A[k] if k < 2 else B[0] for k in range(3))
"""
    args = {"A": np.uint64([2**64 - 2, 2**64 - 1]), "B": np.int32([-1]), "At": np.int64([0])}
    assert run_as_python(text, args, {})["At"].tolist() == [1]
    check_against_python(text, tir.parse(text), args, {})


def test_all_gives_pythons_own_truth_value():
    text = "def f(A: i32[2]):\n x = tir.all(A[k] for k in range(2))\n A[0] = x + x - x + x"
    assert run_as_python(text, {"A": np.int32([5, 7])}, {})["A"].tolist() == [2, 7]


def test_a_program_that_differs_from_its_text_is_a_finding():
    text = "def f(A: i32[2]):\n for i in range(2):\n  A[i] = A[i] // 2"
    args = {"A": np.int32([-3, 3])}
    check_against_python(text, tir.parse(text), args, {})
    with pytest.raises(
        tir.ValidationError, match=r"as plain Python.*A\[0\] is -2, but the reference gives -1"
    ):
        check_against_python(text, tir.parse(text.replace("// 2", "/ 2")), args, {})


@pytest.mark.parametrize(
    ("error", "by_rules", "is_finding"),
    [(TargetLimit, False, False), (TargetLimit, True, True), (tir.BuildError, False, True)],
)
def test_only_a_limit_of_the_target_excuses_a_refused_build(
    monkeypatch, error, by_rules, is_finding
):
    def refuse(*_):
        raise error("refused")

    monkeypatch.setattr(schedule_fuzzer, "check_schedule", refuse)
    monkeypatch.setattr(schedule_fuzzer, "RULES_SHARE", int(by_rules))
    monkeypatch.setattr(schedule_fuzzer, "FAMILIES", {"tails": FAMILIES["tails"]})
    counts, finding = schedule_fuzzer.run_seed(0)
    assert (bool(finding), bool(counts["past a target's limit"])) == (is_finding, not is_finding)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_seeds_share_no_state_and_a_crash_costs_one():
    seen = []

    def run(seed):
        seen.append(seed)
        return os._exit(1) if seed == 2 else seen

    assert dict(workers.results(run, range(4), jobs=2)) == {0: [0], 1: [1], 2: None, 3: [3]}


def test_the_script_runs_from_any_folder(tmp_path):
    command = [sys.executable, schedule_fuzzer.__file__, "0"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
