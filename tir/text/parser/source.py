"""Finds a function's syntax tree, and points at places in its text."""

from __future__ import annotations

import ast
import functools
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import CodeType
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
# The statements around an expression add to the depth of its syntax.
MOST_SYNTAX_DEPTH = MOST_DEPTH + 128
MARKDOWN_CODE = re.compile(r"(?P<before>\s*)```\w*[ \t]*(?P<code>\n.*\n)[ \t]*```\s*", re.DOTALL)


class LocatedError(ProgramError):
    """A ProgramError that already shows its line."""


@dataclass(frozen=True)
class Source:
    file: str
    lines: list[str]

    def error(self, message: str, line: int, column: int, width: int = 1) -> LocatedError:
        text = self.lines[line - 1].rstrip() if 0 < line <= len(self.lines) else ""
        margin = "".join(letter if letter == "\t" else " " for letter in text[:column])
        carets = "^" * max(width, 1)
        return LocatedError(
            f"{message}\n  {self.file}, line {line}\n    {text}\n    {margin}{carets}"
        )

    def check_depth(self, root: ast.FunctionDef | ast.Assign) -> None:
        """Refuses syntax that nests too deeply.

        The limit on expressions is finer, and is checked as they are read.
        """
        level: list[ast.AST] = [root]
        for _ in range(MOST_SYNTAX_DEPTH + 1):
            level = [child for node in level for child in ast.iter_child_nodes(node)]
            if not level:
                return
        line = getattr(level[0], "lineno", root.lineno)
        raise self.error(TOO_DEEP, line, getattr(level[0], "col_offset", 0))

    @contextmanager
    def at(self, node: ast.expr | ast.stmt | ast.arg) -> Iterator[None]:
        """Adds a node's place to the errors raised inside."""
        try:
            yield
        except LocatedError:
            raise
        except ProgramError as error:
            end = node.end_col_offset if node.end_lineno == node.lineno else None
            start = self._column(node.lineno, node.col_offset)
            stop = self._column(node.lineno, end)
            raise self.error(str(error), node.lineno, start, stop - start) from None

    def _column(self, line: int, offset: int | None) -> int:
        """Python's offsets count bytes, not letters. None stands for the end of the line."""
        before = self.lines[line - 1].rstrip().encode()[:offset]
        return len(before.decode(errors="replace"))


def from_text(text: str) -> tuple[Source, ast.FunctionDef, list[ast.Assign]]:
    """The function in a text, and the assignments around it.

    Imports, docstrings and a script's main part are passed over.
    """
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if fenced := MARKDOWN_CODE.fullmatch(text):
        text = fenced["before"] + fenced["code"]  # every line keeps its number
    source = Source("<text>", textwrap.dedent(text).split("\n"))
    body = [stmt for stmt in _outermost_statements(source) if not _is_passed_over(stmt)]
    function = next((stmt for stmt in body if isinstance(stmt, ast.FunctionDef)), None)
    if function is None:
        raise ProgramError(ONE_FUNCTION)
    assignments = []
    for stmt in body:
        if isinstance(stmt, ast.Assign):
            assignments.append(stmt)
        elif stmt is not function:
            with source.at(stmt):
                raise ProgramError(ONE_FUNCTION)
    return source, function, assignments


def _outermost_statements(source: Source) -> list[ast.stmt]:
    code_lines = (line for line in source.lines if line.strip() and line.lstrip()[0] != "#")
    is_indented = next(code_lines, "")[:1].isspace()
    if not is_indented:
        return _parsed(source, header=[]).body
    # A comment or a docstring's line at the margin has kept `dedent` from moving the rest.
    tree = _parsed(source, header=["if 1:"])
    ast.increment_lineno(tree, -1)
    match tree.body:
        case [ast.If(body=body)]:
            return body
    return tree.body


def _parsed(source: Source, header: list[str]) -> ast.Module:
    try:
        return ast.parse("\n".join([*header, *source.lines]))
    except SyntaxError as error:
        line = (error.lineno or 1) - len(header)
        raise source.error(error.msg, line, (error.offset or 1) - 1) from None
    except (RecursionError, MemoryError):
        # MemoryError is how Python's parser says that its stack is full.
        raise ProgramError(TOO_DEEP) from None
    except ValueError as error:
        raise ProgramError(f"this text is not a program: {error}") from None


def _is_passed_over(stmt: ast.stmt) -> bool:
    match stmt:
        case ast.Import() | ast.ImportFrom() | ast.Expr(ast.Constant(str())):
            return True
        case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")])):
            return not stmt.orelse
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
    """The syntax of a Python function, from the file or the notebook that defined it."""
    code = function.__code__
    try:
        lines, _ = inspect.findsource(function)
        candidates = _functions_by_first_line("".join(lines)).get(code.co_firstlineno, [])
    except (OSError, SyntaxError):
        raise ProgramError(
            f"Python has kept no source for {function.__name__}; define it in a file or a notebook,"
            " or use tir.parse"
        ) from None
    found = [node for node in candidates if _is_source_of(node, code)]
    if not found:
        raise ProgramError(f"the source of {function.__name__} has changed since it was defined")
    return Source(code.co_filename, lines), found[-1]


@functools.lru_cache(maxsize=8)
def _functions_by_first_line(text: str) -> dict[int, list[ast.FunctionDef | ast.Lambda]]:
    """Outer functions come first. It is cached, as each call of a helper asks for its file."""
    found: dict[int, list[ast.FunctionDef | ast.Lambda]] = {}
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.FunctionDef):
            first_line = min([node.lineno, *(part.lineno for part in node.decorator_list)])
            found.setdefault(first_line, []).append(node)
        elif isinstance(node, ast.Lambda):
            found.setdefault(node.lineno, []).append(node)
    return found


def _is_source_of(node: ast.FunctionDef | ast.Lambda, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        return node.name == code.co_name
    if code.co_name != "<lambda>":
        return False
    # A line may hold several lambdas. The right one spans all of the code's instructions.
    start = (node.lineno, node.col_offset)
    end = (node.end_lineno, node.end_col_offset)
    return all(
        start <= (line, column) and (end_line, end_column) <= end
        for line, end_line, column, end_column in code.co_positions()
        if column or end_column
    )


def surroundings(function: Callable[..., Any]) -> dict[str, Any]:
    """The values of the names that a function can see."""
    seen = {**getattr(function, "__builtins__", {}), **function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            seen[name] = cell.cell_contents
    return seen
