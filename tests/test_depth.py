"""Expressions near the limits on depth, at Python's default limit on recursion."""

import copy
import pickle
import sys

import numpy as np
import pytest
from on_cuda import AMPERE, check_cuda
from plain_python import check_program, check_schedule, schedule

import tir
from tir.codegen import build, validate
from tir.ir.stack import recursive
from tir.schedule import auto_schedule

HEAD = "def f(A: f32[600], B: f32[9]):\n for i in range(9):\n  "


def joined(separator, part, count):
    return separator.join(part.format(k=k) for k in range(count))


DEEP = {
    "terms": HEAD + "B[i] = " + joined(" + ", "A[i + {k}]", 490),
    "products": HEAD + "B[i] = " + joined(" - ", "A[{k}] * 2", 490),
    "reduction": HEAD
    + "B[i] = tir.sum("
    + joined(" + ", "A[{k} + j]", 250)
    + " for j in range(i))",
    "signs": HEAD + "B[i] = " + "-" * 491 + "A[i]",
    "selections": HEAD + "B[i] = " + joined(" else ", "{k} if A[i] == {k} / 8", 200) + " else -1",
    "index": HEAD + "B[i] = A[i" + " + 2 - 1" * 240 + "]",
    "names": HEAD + "x = i\n  " + "x = x + 1\n  " * 490 + "B[i] = A[x] + x",
    "bound": HEAD + "for j in range(i" + " + 2 - 1" * 240 + "):\n   B[i] += A[j]",
    "and": HEAD + "if " + joined(" and ", "A[i] != {k}", 300) + ":\n   B[i] = 1",
    "or": HEAD
    + "if "
    + joined(" or ", "A[i] == {k} / 8", 200)
    + ":\n   B[i] = 1\n  else:\n   B[i] = 2",
    "calls": HEAD + "B[i] = " + "abs(1 - " * 140 + "A[i]" + ")" * 140,
    "arguments": HEAD + "B[i] = max(" + joined(", ", "A[i + {k}]", 140) + ")",
    "shape": "def f(B: f32[N"
    + " + 2 - 1" * 200
    + "]):\n assert N"
    + " + 1" * 400
    + " > 400\n B[0] = 1",
}


@pytest.fixture(autouse=True)
def default_limit():
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(1000)
    yield
    after = sys.getrecursionlimit()
    sys.setrecursionlimit(before)
    assert after == 1000


@pytest.mark.parametrize("name", DEEP)
def test_a_deep_expression_is_read_run_and_scheduled(name):
    text, sizes = DEEP[name], [{"N": 3}]
    check_program(text, sizes)
    program = tir.parse(text)
    assert pickle.loads(pickle.dumps(program)) == copy.deepcopy(program) == program
    assert hash(pickle.loads(pickle.dumps(program))) == hash(program)
    check_schedule(auto_schedule(program), text, sizes)


@pytest.mark.parametrize("name", ["signs", "selections"])
def test_a_deep_expression_on_cuda(name):
    check_cuda(auto_schedule(tir.parse(DEEP[name]), AMPERE), DEEP[name])


@pytest.mark.parametrize("name", ["products", "shape"])
def test_a_deep_expression_is_validated_and_exported(name, tmp_path):
    program = tir.parse(DEEP[name])
    validate(auto_schedule(program).program, program)
    build(program).export(tmp_path)
    assert (tmp_path / "f.h").exists()


def test_expressions_that_differ_only_at_the_bottom():
    assert tir.parse(DEEP["terms"]) != tir.parse(DEEP["terms"].replace("A[i + 0]", "A[i + 1]"))


def test_inlining_makes_a_deep_expression():
    text = HEAD.replace(" for", " T = tir.alloc(f32[9])\n for")
    text += (
        "T[i] = "
        + joined(" + ", "A[{k}] * 2", 240)
        + "\n  B[i] = T[i] + "
        + joined(" + ", "A[i + {k}]", 240)
    )
    (sch := schedule(text)).compute_inline("T")
    check_schedule(sch, text)


def test_a_chain_of_hundreds_of_elif():
    arms = joined("", "  elif {k} == 390:\n   B[i] = {k}\n", 400)
    check_program(HEAD + "if i == 0:\n   B[i] = -1\n" + arms)


def test_a_walk_keeps_its_errors_and_numpys_settings():
    @recursive
    def divide(levels):
        return divide(levels - 1) if levels else np.float32(1) / 0

    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        divide(3000)


def test_a_walk_that_never_ends():
    @recursive
    def again():
        again()

    with pytest.raises(RecursionError, match="10,000 levels"):
        again()
