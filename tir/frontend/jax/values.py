"""JAX's types and shapes as those of programs."""

import ast
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tir.errors import ProgramError
from tir.frontend.operators.extents import normal
from tir.frontend.operators.indices import Shape
from tir.ir.dtypes import DType, from_numpy
from tir.ir.expr import Expr, Size, op

_ARITHMETIC: dict[type, Callable[[Any, Any], Expr]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
}
_FUNCTIONS = {"floordiv": "//", "mod": "%", "max": "maximum", "min": "minimum"}


class Equation(NamedTuple):
    """What a primitive is given besides its operands."""

    name: str
    params: Mapping[str, Any]
    shape: Shape  # of its first result
    dtype: DType


def element_type(numpy_type: Any, what: str) -> DType:
    if isinstance(numpy_type, np.dtype) and (dtype := from_numpy(numpy_type)):
        return dtype
    raise ProgramError(f"{what} has the type {numpy_type}, which programs do not have")


def extent_of(dimension: Any) -> Expr:
    """A number, or a symbolic dimension, whose text is JAX's only public account of it."""
    if isinstance(dimension, int | np.integer):
        return int(dimension)
    return normal(_parsed(ast.parse(str(dimension).replace("^", "**"), mode="eval").body))


def shape_of(dimensions: Iterable[Any]) -> Shape:
    return tuple(map(extent_of, dimensions))


def _parsed(node: ast.expr) -> Expr:
    match node:
        case ast.Constant(int() as value):
            return value
        case ast.Name(name):
            return Size(name)
        case ast.UnaryOp(ast.USub(), operand):
            return -_parsed(operand)
        case ast.BinOp(base, ast.Pow(), ast.Constant(int() as exponent)):
            lower = ast.BinOp(base, ast.Pow(), ast.Constant(exponent - 1))
            return _parsed(base) * _parsed(lower) if exponent else 1
        case ast.BinOp(left, symbol, right) if type(symbol) in _ARITHMETIC:
            return _ARITHMETIC[type(symbol)](_parsed(left), _parsed(right))
        case ast.Call(ast.Name(name), args) if name in _FUNCTIONS:
            return op(_FUNCTIONS[name], *(normal(_parsed(arg)) for arg in args))
    raise ProgramError(f"the symbolic dimension {ast.unparse(node)} is not supported")
