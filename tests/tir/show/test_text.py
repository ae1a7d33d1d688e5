"""Highlighted programs, source and differences."""

import html
import io
import re

import pytest

import tir
from tir import show
from tir.codegen import build
from tir.schedule import Schedule

NAME = "<img src=x onerror=x> & </pre>"
PROGRAM = tir.parse(
    f"def f(A: f32[9]):\n for i in range(9):\n  with tir.block({NAME!r}):\n   A[i] = 1 if i < 3"
    " else 2"
)


class Terminal(io.StringIO):
    def isatty(self):
        return True


def split():
    sch = Schedule(PROGRAM)
    sch.split(sch.get_loops(NAME)[0], [None, 4])
    return sch


def assert_reads_as(page, text):
    """Without its styles, as GitHub shows it, the page is the text, and holds no markup of the
    user's.
    """
    assert set(re.findall(r"</?(\w+)", page)) == {"pre", "span"} and page.count("</pre>") == 1
    assert html.unescape(re.sub(r"<[^>]*>", "", page)) == text


def test_html_is_the_text_and_names_are_escaped():
    sch = split()
    kernel = build(sch.program)
    for what, text in (
        (PROGRAM, str(PROGRAM)),
        (sch, str(sch)),
        (sch.trace, str(sch.trace)),
        (kernel, kernel.source.rstrip()),
    ):
        assert str(show.code(what)) == text
        assert_reads_as(show.code(what)._repr_html_(), text)
    assert_reads_as(show.diff(PROGRAM, sch)._repr_html_(), str(show.diff(PROGRAM, sch)))


def test_a_notebook_highlights_them_unasked():
    sch = split()
    for what in (sch.program, sch, sch.trace):
        assert_reads_as(what._repr_html_(), str(what))
    page = (kernel := build(sch.program))._repr_html_()
    assert (
        "&lt;kernel f(A)&gt;</code></summary>" in page and show.code(kernel)._repr_html_() in page
    )


def test_a_difference_gives_both_programs_back():
    lines = str(show.diff(PROGRAM, sch := split(), context=99)).split("\n")
    assert "\n".join(line[1:] for line in lines if line[0] != "+") == str(PROGRAM)
    assert "\n".join(line[1:] for line in lines if line[0] != "-") == str(sch)
    assert str(show.diff(sch, sch.program)) == "no difference"


def test_some_of_the_lines():
    lines = str(PROGRAM).split("\n")
    assert str(show.code(PROGRAM, around="range", context=1)).split("\n") == lines[:3]
    assert str(show.code(PROGRAM)[-1:]) == lines[-1]


@pytest.mark.parametrize(
    "shown", [show.code(PROGRAM), show.diff(PROGRAM, split()), show.space(split())], ids=type
)
def test_colour_only_on_a_terminal(shown, monkeypatch):
    def printed(file):
        shown.print(file)
        return file.getvalue()

    monkeypatch.delenv("NO_COLOR", raising=False)
    assert printed(io.StringIO()) == f"{shown}\n" != printed(Terminal())
    assert re.sub(r"\x1b\[[\d;]*m", "", printed(Terminal())) == f"{shown}\n"
    monkeypatch.setenv("NO_COLOR", "1")
    assert printed(Terminal()) == f"{shown}\n"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: show.code("def f"), "a trace or a kernel, not a str"),
        (lambda: show.code(PROGRAM, around="while"), "no line holds the text 'while'"),
        (lambda: show.code(PROGRAM)[2], "takes a slice"),
        (lambda: show.diff(PROGRAM, PROGRAM, context=-1), "a number of lines"),
        (lambda: show.diff(PROGRAM, build(split().program)), "only with another kernel"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(tir.ProgramError, match=message):
        call()
