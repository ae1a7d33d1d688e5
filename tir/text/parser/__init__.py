"""From Python's syntax to a program."""

import ast
import builtins
import inspect
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from tir.errors import ProgramError
from tir.ir.dtypes import STRONG
from tir.ir.program import Program
from tir.text.language import WORDS
from tir.text.parser.source import from_function, from_text, surroundings
from tir.text.parser.statements import read_function, read_text

__all__ = ["parse", "program"]

_TYPES = {dtype.name: dtype for dtype in STRONG}
_BUILTINS = ("range", "len", "abs", "int", "float", "bool", "min", "max", "sum", "any", "all")
_TEXT_SEES = {
    "tir": SimpleNamespace(**WORDS, **_TYPES),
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
    return _read(lambda: read_text(*from_text(text), _TEXT_SEES))


def program(function: Callable[..., Any]) -> Program:
    """Decorates a function of loops over typed buffers.

    It sees the numbers, types and one-expression helpers around it.
    """
    if not inspect.isfunction(function) or function.__name__ == "<lambda>":
        raise ProgramError(f"@tir.program decorates a `def`, not {function!r}")
    source, node = from_function(function)
    assert isinstance(node, ast.FunctionDef)
    # Postponed annotations may name the caller's locals, which are not in the function's closure.
    outside = (
        {**surroundings(function), **sys._getframe(1).f_locals}
        if _is_postponed(function)
        else surroundings(function)
    )
    return _read(lambda: read_function(source, node, outside, function.__annotations__))


def _is_postponed(function: Callable[..., Any]) -> bool:
    return any(isinstance(one, str) for one in function.__annotations__.values())


def _read(reading: Callable[[], Program]) -> Program:
    try:
        return reading()
    except RecursionError:
        raise ProgramError(
            "the program nests too deeply, or a helper function calls itself; give names to parts"
            " of its expressions"
        ) from None
