"""PyTorch's types, sizes and strides as those of programs."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tir.errors import ProgramError
from tir.frontend.operators.extents import normal
from tir.frontend.operators.indices import Shape
from tir.ir.dtypes import STRONG, DType
from tir.ir.expr import Expr, Size, op

DTYPES = {getattr(torch, dtype.numpy_name): dtype for dtype in STRONG}
TORCH_TYPES = {dtype: own for own, dtype in DTYPES.items()}
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# By the name of the class in sympy, or in PyTorch's additions to it.
_FUNCTIONS = {
    "Add": "+",
    "Mul": "*",
    "Max": "maximum",
    "Min": "minimum",
    "Abs": "abs",
    "FloorDiv": "//",
    "CleanDiv": "//",
    "Mod": "%",
    "PythonMod": "%",
}


def element_type(dtype: torch.dtype) -> DType:
    if dtype not in DTYPES:
        raise ProgramError(f"programs do not have the type {dtype}")
    return DTYPES[dtype]


def check_tensor(example: torch.Tensor) -> None:
    """Refuses a tensor that a kernel cannot take."""
    element_type(example.dtype)
    if example.layout != torch.strided or example.is_nested:
        raise ProgramError("it has a sparse or nested tensor")
    if example.device.type not in ("cpu", "cuda"):
        raise ProgramError(f"there is no target for the device {example.device}")
    shape_of(example.shape)


def extent_of(size: int | torch.SymInt) -> Expr:
    if isinstance(size, int):
        return size
    return normal(_converted(size.node.expr, size.node.shape_env))


def shape_of(sizes: Iterable[int | torch.SymInt]) -> Shape:
    return tuple(map(extent_of, sizes))


def least_sizes(size: torch.SymInt) -> dict[str, int]:
    """The least value of each symbol in a size that can be one of a program."""
    shape_env, found = size.node.shape_env, {}
    for symbol in sorted(size.node.expr.free_symbols, key=str):
        least = shape_env.var_to_range[symbol].lower
        if least >= 0 and not shape_env.is_unbacked_symint(symbol):
            found[symbol.name] = int(least)
    return found


def _converted(expr: Any, shape_env: Any) -> Expr:
    kind = type(expr).__name__
    if isinstance(expr, sympy.Integer):
        return int(expr)
    if isinstance(expr, sympy.Symbol) and expr.is_integer:
        if shape_env.is_unbacked_symint(expr):
            raise ProgramError("one of its sizes depends on data")
        if shape_env.var_to_range[expr].lower < 0:
            raise ProgramError("it takes an integer that may be negative where a size is needed")
        return Size(expr.name)
    args = [_converted(arg, shape_env) for arg in expr.args]
    if kind in ("Pow", "PowByNatural") and isinstance(args[1], int) and args[1] > 0:
        return functools.reduce(operator.mul, [args[0]] * args[1])
    if kind not in _FUNCTIONS:
        raise ProgramError(f"the size {expr} is not a polynomial or a quotient of integers")
    if len(args) == 1:
        return op(_FUNCTIONS[kind], *args)
    return functools.reduce(functools.partial(op, _FUNCTIONS[kind]), map(normal, args))


def memory_order(example: torch.Tensor) -> tuple[int, ...] | None:
    """The axes from the outermost in memory to the innermost, if the elements lie without gaps."""
    sizes, strides = example.shape, example.stride()
    if any(statically_known_true(size == 0) for size in sizes):
        return tuple(range(len(sizes)))
    long_axes = [axis for axis, size in enumerate(sizes) if not statically_known_true(size == 1)]
    remaining, order = list(long_axes), []
    expected: Any = 1
    while remaining:
        fitting = [axis for axis in remaining if _is_stride(strides[axis], expected)]
        if not fitting:
            return None
        remaining.remove(fitting[-1])
        order.append(fitting[-1])
        expected = expected * sizes[fitting[-1]]
    return tuple(order.pop() if axis in long_axes else axis for axis in range(len(sizes)))


def _is_stride(stride: Any, count: Any) -> bool:
    """In strides, PyTorch writes `max(1, size)`. That differs only if there are no elements."""
    if isinstance(stride, int) or isinstance(count, int):
        return statically_known_true(stride == count)
    plain = stride.node.expr.replace(_is_at_least_one, lambda bounded: bounded.args[1])
    return statically_known_true(stride == count) or sympy.expand(plain - count.node.expr) == 0


def _is_at_least_one(expr: Any) -> bool:
    return type(expr).__name__ == "Max" and len(expr.args) == 2 and expr.args[0] == 1
