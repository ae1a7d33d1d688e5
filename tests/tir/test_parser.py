import math
import pickle
import textwrap
from typing import NamedTuple

import numpy as np
import pytest
from plain_python import MATMUL

import tir
from tir import f32, f64, i32

M, N = tir.sizes("M", "N")
PLAIN = "def f(A: f32[N]):\n    for i in range(N):\n        A[i] = 1\n"
SPELLINGS = {
    "tabs": PLAIN.replace("    ", "\t"),
    "CRLF": PLAIN.replace("\n", "\r\n"),
    "BOM": "\ufeff" + PLAIN,
    "no last newline": PLAIN.rstrip(),
    "indented": "\n" + textwrap.indent(PLAIN, "      ") + "   ",
    "comment at the margin": "# größe\n" + textwrap.indent(PLAIN, "\t") + "# end",
    "docstring": textwrap.indent(PLAIN, "  ").replace("):\n", '):\n      """One\ntwo"""\n', 1),
    "whole file": "import tir\nfrom tir import f32\n\n@tir.program\n"
    + PLAIN.replace("):", ") -> None:", 1),
    "docstring first": '"""What it is.\n\nAnd more.\n"""\n\n' + PLAIN,
    "indented docstring first": '\n    """One\ntwo"""\n' + textwrap.indent(PLAIN, "    "),
    "sizes and constants": '(N,) = tir.sizes("N")\nONE, dtype = 3 - 2, f32\n'
    + PLAIN.replace("1", "ONE").replace("f32", "dtype"),
    "script": f"#!/usr/bin/env python\n{PLAIN}\nif __name__ == '__main__':\n    print(f)\n",
    "Markdown": f"\n```python\n{PLAIN}```\n",
    "continued line": PLAIN.replace("= 1", "= \\\n1"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling_makes_no_difference(name):
    assert tir.parse(SPELLINGS[name]) == tir.parse(PLAIN)


@pytest.mark.parametrize(
    ("statement", "marked", "message"),
    [
        ("A[i] = größe + 1", "größe", "no variable named 'größe'"),
        ("größe = A[i] + Aa[i]", "Aa", "did you mean A"),
        ("A[i] = tir.expp(1)", "tir.expp", "did you mean .*exp"),
        ("A[i, i] = 1", "A[i, i]", "A has 1 dimensions, but 2 indices"),
        ("A[i / 2] = 1", "A[i / 2]", "must be an integer"),
        ("A[i] = A", "A", "A is a buffer; index it"),
        ("A[i] = A[1:]", "A[1:]", "slices"),
        ("A[i] = A[i] & 1", "A[i] & 1", "& needs integers"),
        ("A[i] = tir.max(A[i], 0)", "tir.max(A[i], 0)", "see tir.maximum"),
        ("A[i] = tir.exp(1, 2)", "tir.exp(1, 2)", "takes 1 argument"),
        ("A[i] = 'one'", "'one'", "expected a number"),
        ("A[i] = 1j", "1j", "expected a number"),
        ("A[i] = tir.sum(A[k] for k in A)", "A", "runs over range"),
        ("A[i] = tir.sum(1 for k in range(0, N, 0))", "range(0, N, 0)", "other than 0"),
        ("A[i] = tir.sum(1 for k in range(N, 0, -0.5))", "range(N, 0, -0.5)", "other than 0"),
        ("A[i] = tir.sum(1 for k in range(N / 2))", "range(N / 2)", "must be integers"),
        ("A[i] = open('file')", "open", "no variable named 'open'"),
        ("A[i] = tir.__class__", "tir.__class__", "no attribute"),
        ("break", "break", "not part of the language"),
        ("A = 0", "A = 0", "cannot be assigned"),
        ("assert N > 0", "assert N > 0", "outside every loop"),
        ("A[i] = = 1", "=", "invalid syntax"),
    ],
)
def test_an_error_shows_its_line_and_a_caret(statement, marked, message):
    with pytest.raises(tir.ProgramError, match=message) as caught:
        tir.parse(PLAIN.replace("A[i] = 1", statement))
    *_, place, line, caret = str(caught.value).split("\n")
    assert place.endswith("line 3") and line.strip() == statement
    assert line[caret.index("^") : len(caret)] == marked


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "one `def`"),
        (PLAIN * 2, "one `def`"),
        (f"{PLAIN}print(f)", r"(?s)one `def`.*line 4"),
        (f"K = open('file')\n{PLAIN}", r"(?s)no variable named 'open'.*line 1"),
        (f"```\n{PLAIN.replace('1', 'q')}```", r"(?s)no variable named 'q'.*line 4"),
        ("def f(A): pass", "argument A needs a type"),
        ("def f(A: f32[-1]): pass", "a dimension must be"),
        ("def f(x: f32 = 1): pass", "no defaults"),
        ("def f(N: f32[N]): pass", "used for two things"),
        ("def f(A: f32[N]):\0", "null"),
        (PLAIN.replace("A[i]", "A[i + 1]"), r"A\[\d+\]"),
        (PLAIN.replace("A[i]", "A[-1]"), r"A\[-1\]"),
        (
            PLAIN.replace("1", "tir.argmax(A[k] for r in range(N) for k in range(r))"),
            "rows must be of one length",
        ),
        ("def f(A: f32[2]):\n T = tir.alloc(f32[2])\n T[0] = 1\n A[0] = T[1]", r"T\[1\]"),
        (PLAIN.replace("range", "tir.parallel").replace("A[i]", "A[0]"), r"A\[0\]"),
        (PLAIN.replace("1", "+".join("i" * 5000)), "too deeply"),
        (PLAIN.replace("1", "9 ** 9 ** 9"), "too large"),
        (len, "takes the text of a function"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_programs(text, message):
    with pytest.raises(tir.ProgramError, match=message):
        tir.parse(text)


def test_a_constant_beside_the_function_is_not_a_size():
    assert tir.parse(f"N = 2 * 4\n{PLAIN}") == tir.parse(PLAIN).specialize(N=8)


def test_a_program_is_a_value():
    program = tir.parse(MATMUL)
    assert {program, pickle.loads(pickle.dumps(program)), tir.parse(str(program))} == {program}
    assert str(program) == MATMUL.strip()


class Settings(NamedTuple):
    taps: tuple[float, ...]
    mode: str


def gelu(x, half=0.5):
    """A helper may have a docstring and defaults."""
    return half * x * (1 + tir.erf(x / math.sqrt(2)))


def dot(row, X, count):
    return tir.sum(X[row, k] * X[row, k] for k in range(count))


@pytest.mark.parametrize(
    ("activation", "reference"),
    [
        (gelu, lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2),
        (lambda x: max(x, 0), lambda x: np.maximum(x, 0)),
        (np.tanh, np.tanh),
        (tir.exp, np.exp),
    ],
)
@pytest.mark.parametrize("mode", ["add", "scale"])
def test_a_function_makes_a_family_of_programs(activation, reference, mode):
    dtype, settings, width = f64, Settings((0.25, 2.0), mode), np.int64(4)

    @tir.program
    def layer(X: dtype[M, width], Y: dtype[M, width]):
        for i, j in tir.grid(*Y.shape):
            if settings.mode == "add":
                Y[i, j] = activation(X[i, j]) + dot(i, X, count=width)
            else:
                Y[i, j] = activation(X[i, j]) * settings.taps[-1]

    x = np.random.default_rng(0).standard_normal((3, 4))
    want = reference(x) + (x * x).sum(1, keepdims=True) if mode == "add" else reference(x) * 2
    np.testing.assert_allclose(tir.interpret(layer, x), want, 1e-13)
    assert tir.parse(str(layer)) == layer


def test_lambdas_on_one_line_are_told_apart():
    double, square, adder = (lambda x: x * 2), (lambda x: x * x), (lambda by: lambda x: x + by)
    add_one = adder(1)

    @tir.program
    def f(x: i32, R: i32[()]):
        R[()] = add_one(double(square(x)))

    assert tir.interpret(f, 3) == 19


def test_a_helper_takes_numbers_from_a_tuple_or_a_default():
    pair = (1.5, 2.5)

    def clamp(x, low=-0.5, high=0.5):
        return low if x < low else high if high < x else x

    def ordered(a, b):
        return a < b

    @tir.program
    def f(x: f32, R: f32[()]):
        R[()] = clamp(x) + ordered(*pair) + max(*pair)

    assert tir.interpret(f, 3) == 4


def test_a_helper_takes_keywords_from_a_dict():
    options = {"half": 2.0}

    @tir.program
    def f(x: f64, R: f64[()]):
        R[()] = gelu(x, **options)

    assert tir.interpret(f, 50) == 200


def test_annotations_in_quotes_see_the_callers_names():
    rows = 3

    @tir.program
    def f(A: "f32[rows, N]"):
        pass

    assert f.buffers["A"].shape == (3, N)


def test_a_helper_of_two_statements_is_refused_where_it_is_called():
    def helper(x):
        y = x + 1
        return y

    with pytest.raises(
        tir.ProgramError, match=r"(?s)must be one `return`.*test_parser.py, line \d+.*\^{9}$"
    ):

        @tir.program
        def f(x: f32, R: f32[()]):
            R[()] = helper(x)


def test_a_function_without_source():
    scope = {"f32": f32, "N": N}
    exec(PLAIN, scope)
    with pytest.raises(tir.ProgramError, match="no source for f.*tir.parse"):
        tir.program(scope["f"])
