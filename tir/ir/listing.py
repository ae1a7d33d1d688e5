"""Highlighted text, for a notebook or a terminal."""

from __future__ import annotations

import html
import os
import sys
from dataclasses import dataclass, replace
from typing import TextIO

from pygments import highlight
from pygments.formatters import HtmlFormatter, TerminalFormatter
from pygments.lexers import get_lexer_by_name
from pygments.style import Style
from pygments.token import Comment, Keyword, Name, Number, Operator, String

from tir.errors import ProgramError


class _MidTones(Style):
    """These read on white and on black, and all other text keeps the page's colour."""

    styles = {
        Keyword: "#b150d8",
        Operator.Word: "#b150d8",
        Keyword.Type: "#1f80e0",
        Name.Builtin: "#1f80e0",
        Name.Function: "bold",
        Number: "#c06a10",
        String: "#2a9148",
        Comment: "italic #7d858e",
        Comment.Preproc: "noitalic #b150d8",
    }


_CHANGED = {"+": "rgba(46,160,67,.2)", "-": "rgba(248,81,73,.2)"}
_PRE = (
    '<pre style="font:13px/1.35 Menlo,Consolas,monospace;margin:4px'
    ' 0;white-space:pre;overflow-x:auto">{}</pre>'
)


def wants_colour(file: TextIO) -> bool:
    return file.isatty() and not os.environ.get("NO_COLOR")


@dataclass(frozen=True, repr=False)
class Listing:
    """Code that a notebook highlights. `str` gives plain text, and a slice some of the lines."""

    text: str
    language: str = "python"
    is_diff: bool = False  # if so, each line starts with "+", "-" or a space

    def __repr__(self) -> str:
        return self.text

    def __getitem__(self, lines: slice) -> Listing:
        if not isinstance(lines, slice):
            raise ProgramError(
                f"a listing takes a slice of its lines, such as [:20], not {lines!r}"
            )
        return replace(self, text="\n".join(self.text.split("\n")[lines]))

    def print(self, file: TextIO | None = None) -> None:
        """In colour on a terminal, and plain elsewhere."""
        file = file or sys.stdout
        lexer = get_lexer_by_name("diff" if self.is_diff else self.language, stripnl=False)
        file.write(
            highlight(self.text, lexer, TerminalFormatter())
            if wants_colour(file)
            else f"{self.text}\n"
        )

    def folded(self, title: str) -> str:
        """HTML that shows only the title until it is clicked."""
        summary = f"<summary><code>{html.escape(title)}</code></summary>"
        return f"<details>{summary}{self._repr_html_()}</details>"

    def _repr_html_(self) -> str:
        """Styles are inline, and add only colour, because some viewers strip them."""
        formatter = HtmlFormatter(style=_MidTones, noclasses=True, nowrap=True)
        lines = self.text.split("\n")
        signs = [line[: self.is_diff] for line in lines]
        code = "".join(f"{line[self.is_diff :]}\n" for line in lines)
        marked = highlight(code, get_lexer_by_name(self.language, stripnl=False), formatter).split(
            "\n"
        )
        return _PRE.format(
            "\n".join(
                (
                    f'<span style="background:{_CHANGED[sign]}">{sign}{line}</span>'
                    if sign in _CHANGED
                    else sign + line
                )
                for sign, line in zip(signs, marked, strict=False)
            )
        )


def source_listing(source: str) -> Listing:
    return Listing(source.rstrip("\n"), "cuda")  # that lexer knows all of C as well
