"""Finds a function's syntax tree, and points at places in its text."""

from __future__ import annotations

import ast
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from tir.errors import ProgramError
from tir.ir.limits import MOST_DEPTH

TOO_DEEP = (
    f"the text nests too deeply: an expression may be {MOST_DEPTH} deep at most; use a reduction,"
    " or temporaries"
)
ONE_FUNCTION = (
    "the text of a program is one `def`; around it may stand imports, a docstring, sizes and"
    " constants"
)
FENCED = re.compile(
    r"(?P<before>\s*)```\w*[ \t]*(?P<code>\n.*\n)[ \t]*```\s*", re.DOTALL
)  # as Markdown has code


class LocatedError(ProgramError):
    """A ProgramError that already shows its line."""


@dataclass(frozen=True)
class Source:
    file: str
    lines: list[str]

    def error(self, message: str, line: int, column: int, width: int = 1) -> LocatedError:
        text = self.lines[line - 1].rstrip() if 0 < line <= len(self.lines) else ""
        margin = "".join(letter if letter == "\t" else " " for letter in text[:column])
        return LocatedError(
            f"{message}\n  {self.file}, line {line}\n    {text}\n    {margin}{'^' * max(width, 1)}"
        )

    def check_depth(self, function: ast.FunctionDef | ast.Assign) -> None:
        """Refuses syntax that nests too deeply.

        The limit on expressions is finer, and is checked as they are read.
        """
        level: list[ast.AST] = [function]
        depth = 0
        while level := [child for node in level for child in ast.iter_child_nodes(node)]:
            if (
                depth := depth + 1
            ) > MOST_DEPTH + 128:  # the statements around an expression count too
                line, column = (
                    getattr(level[0], "lineno", function.lineno),
                    getattr(level[0], "col_offset", 0),
                )
                raise self.error(TOO_DEEP, line, column)

    @contextmanager
    def at(self, node: ast.expr | ast.stmt | ast.arg) -> Iterator[None]:
        """Adds a node's place to the errors raised inside."""
        try:
            yield
        except LocatedError:
            raise
        except ProgramError as error:
            encoded = (
                self.lines[node.lineno - 1].rstrip().encode()
            )  # Python counts columns in bytes
            ends = (
                node.col_offset,
                node.end_col_offset if node.end_lineno == node.lineno else None,
            )
            start, stop = (len(encoded[:end].decode(errors="replace")) for end in ends)
            raise self.error(str(error), node.lineno, start, stop - start) from None


def from_text(text: str) -> tuple[Source, ast.FunctionDef, list[ast.Assign]]:
    """The function, and the assignments around it.

    Imports, docstrings and a script's main part are passed over.
    """
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if fenced := FENCED.fullmatch(text):
        text = fenced["before"] + fenced["code"]  # every line keeps its number
    text = textwrap.dedent(text)
    source = Source("<text>", text.split("\n"))
    # A comment or a docstring's line at the margin keeps `dedent` from moving the rest, which then
    # parses as a suite.
    indented = next(
        (
            line[0].isspace()
            for line in source.lines
            if line.strip() and not line.lstrip().startswith("#")
        ),
        False,
    )
    try:
        tree = ast.parse("if 1:\n" * indented + text)
    except SyntaxError as error:
        raise source.error(
            error.msg, (error.lineno or 1) - indented, (error.offset or 1) - 1
        ) from None
    except (
        RecursionError,
        MemoryError,
    ):  # the second is how Python's parser says that its stack is full
        raise ProgramError(TOO_DEEP) from None
    except ValueError as error:
        raise ProgramError(f"this text is not a program: {error}") from None
    ast.increment_lineno(tree, -indented)
    body = (
        tree.body[0].body
        if indented and isinstance(tree.body[0], ast.If) and len(tree.body) == 1
        else tree.body
    )
    body = [stmt for stmt in body if not _is_passed_over(stmt)]
    functions = [stmt for stmt in body if isinstance(stmt, ast.FunctionDef)]
    others = [
        stmt for stmt in body if not isinstance(stmt, ast.Assign) and stmt not in functions[:1]
    ]
    if not functions:
        raise ProgramError(ONE_FUNCTION)
    if others:
        with source.at(others[0]):
            raise ProgramError(ONE_FUNCTION)
    return source, functions[0], [stmt for stmt in body if isinstance(stmt, ast.Assign)]


def _is_passed_over(stmt: ast.stmt) -> bool:
    match stmt:
        case ast.Import() | ast.ImportFrom() | ast.Expr(ast.Constant(str())):
            return True
        case ast.If(
            ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]), _, []
        ):
            return True
    return False


def unquoted(string: ast.Constant) -> ast.expr:
    """The type that an annotation in quotes spells. Errors in it point at the whole string."""
    try:
        inside = ast.parse(str(string.value).strip(), mode="eval").body
    except (SyntaxError, ValueError, MemoryError):
        raise ProgramError("this is not a type, such as f32[M, N]") from None
    for node in ast.walk(inside):
        ast.copy_location(node, string)
    return inside


def from_function(function: Callable[..., Any]) -> tuple[Source, ast.FunctionDef | ast.Lambda]:
    code = function.__code__
    try:
        lines, _ = inspect.findsource(function)
        tree = ast.parse("".join(lines))
    except (OSError, SyntaxError):
        raise ProgramError(
            f"Python has kept no source for {function.__name__}; define it in a file or a notebook,"
            " or use tir.parse"
        ) from None
    spans = {
        ((row, column), (last, end))
        for row, last, column, end in code.co_positions()
        if column or end
    }

    def is_it(node: ast.AST) -> bool:
        if isinstance(node, ast.FunctionDef):
            return (
                node.name == code.co_name
                and min([node.lineno, *(one.lineno for one in node.decorator_list)])
                == code.co_firstlineno
            )
        if (
            not isinstance(node, ast.Lambda)
            or code.co_name != "<lambda>"
            or node.lineno != code.co_firstlineno
        ):
            return False
        first, last = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
        return all(first <= start and stop <= last for start, stop in spans)

    found = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.Lambda) and is_it(node)
    ]
    if not found:
        raise ProgramError(f"the source of {function.__name__} has changed since it was defined")
    return Source(code.co_filename, lines), found[-1]


def surroundings(function: Callable[..., Any]) -> dict[str, Any]:
    """The values of the names that a function can see."""
    seen = {**getattr(function, "__builtins__", {}), **function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            seen[name] = cell.cell_contents
    return seen
