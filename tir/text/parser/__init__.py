"""From Python's syntax to a program."""

import ast
import builtins
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from tir.errors import ProgramError
from tir.ir.dtypes import STRONG
from tir.ir.program import Program
from tir.text.language import WORDS
from tir.text.parser.function import read_function, read_text
from tir.text.parser.source import from_function, from_text, surroundings

__all__ = ["parse", "program"]

_TYPES = {dtype.name: dtype for dtype in STRONG}
_BUILTINS = ("range", "len", "abs", "int", "float", "bool", "min", "max", "sum", "any", "all")
# The names that text can use without defining them.
_PREDEFINED = {
    "tir": SimpleNamespace(**WORDS),
    **_TYPES,
    **{name: getattr(builtins, name) for name in _BUILTINS},
}


def parse(text: str) -> Program:
    """The program that the text of a function spells.

    A free name in a type is a size. Nothing is executed.
    """
    if not isinstance(text, str):
        raise ProgramError(
            f"tir.parse takes the text of a function, not a {type(text).__name__}; for a function,"
            " use @tir.program"
        )
    with _refusing_deep_nesting():
        source, node, assignments = from_text(text)
        return read_text(source, node, assignments, _PREDEFINED)


def program(function: Callable[..., Any]) -> Program:
    """Decorates a function of loops over typed buffers.

    It sees the numbers, types and one-expression helpers around it.
    """
    if not inspect.isfunction(function) or function.__name__ == "<lambda>":
        raise ProgramError(f"@tir.program decorates a `def`, not {function!r}")
    source, node = from_function(function)
    assert isinstance(node, ast.FunctionDef)
    outside = surroundings(function)
    if any(isinstance(annotation, str) for annotation in function.__annotations__.values()):
        # Postponed annotations may name the caller's locals, which the function's closure lacks.
        outside.update(sys._getframe(1).f_locals)
    with _refusing_deep_nesting():
        return read_function(source, node, outside, function.__annotations__)


@contextmanager
def _refusing_deep_nesting() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise ProgramError(
            "the program nests too deeply, or a helper function calls itself; give names to parts"
            " of its expressions"
        ) from None
