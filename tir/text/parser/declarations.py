"""Reads types, and the statements that declare a buffer: `tir.alloc` and `tir.constant`."""

import ast
import base64
from dataclasses import replace
from typing import Any

import numpy as np

from tir.errors import ProgramError
from tir.ir.dtypes import DType
from tir.ir.expr import Expr, Var, number
from tir.ir.layouts import BufferType, index_map, stored_shape
from tir.ir.program import Buffer
from tir.ir.tiling import Layout
from tir.ir.traversal import size_names
from tir.text.parser.expressions import Reader, as_indices
from tir.text.parser.source import unquoted

STORAGE_KEYWORDS = {"real", "align", "swizzle"}


def read_type(reader: Reader, node: ast.expr) -> Any:
    """What stands where a type is expected. The draft checks that it is one."""
    with reader.source.at(node):
        match node:
            case ast.Constant(str()):
                return read_type(reader, unquoted(node))
            case ast.Subscript(base, inside):
                dtype = reader.static(base)
                if isinstance(dtype, DType):
                    return reader.subscript(dtype, inside)
            case ast.Call(ast.Attribute(base, "with_layout"), [layout], keywords):
                if isinstance(layout, ast.Lambda):
                    return _with_index_map(reader, read_type(reader, base), layout, keywords)
                if [keyword.arg for keyword in keywords] in ([], ["pad_value"]):
                    return _with_tiling(reader, read_type(reader, base), layout, keywords)
        return reader.static(node)


def _with_index_map(
    reader: Reader, of: Any, function: ast.Lambda, keywords: list[ast.keyword]
) -> BufferType:
    if not isinstance(of, BufferType) or any(keyword.arg != "pad_value" for keyword in keywords):
        raise ProgramError(
            "a layout is written f32[M, N].with_layout(lambda i, j: (j, i), pad_value=0)"
        )
    names = [arg.arg for arg in function.args.args]
    inner = reader.scope(declares_sizes=False)
    inner.names.update({name: Var(name) for name in names})
    indices = as_indices(inner.value(function.body))
    return replace(of, layout=index_map(names, indices, of, _pad_value(inner, keywords)))


def _with_tiling(
    reader: Reader, of: Any, node: ast.expr, keywords: list[ast.keyword]
) -> BufferType:
    layout = reader.static(node)
    if not isinstance(of, BufferType) or not isinstance(layout, Layout | str):
        raise ProgramError(
            'a layout is a lambda, a Layout that has a name, or text such as "{1,0:T(8,128)}"'
        )
    return of.with_layout(layout, _pad_value(replace(reader, declares_sizes=False), keywords))


def _pad_value(reader: Reader, keywords: list[ast.keyword]) -> Expr | None:
    return reader.expr(keywords[0].value) if keywords else None


def read_alloc(reader: Reader, name: str, call: ast.Call) -> Buffer:
    of, *scope = call.args
    options = {keyword.arg or "": reader.value(keyword.value) for keyword in call.keywords}
    allowed = STORAGE_KEYWORDS if scope else STORAGE_KEYWORDS | {"scope"}
    if len(scope) > 1 or options.keys() - allowed:
        raise ProgramError(
            "tir.alloc takes a type and a scope, and the keywords real, align and swizzle"
        )
    return reader.draft.alloc(name, read_type(reader, of), *reader.values(scope), **options)


def read_constant(reader: Reader, name: str, of: ast.expr, data: ast.expr) -> Buffer:
    declared = read_type(reader, of)
    return reader.draft.constant(name, _elements(declared, reader.value(data)), declared)


def _elements(of: Any, data: Any) -> np.ndarray[Any, Any]:
    """A constant's elements, from an array, from lists of numbers, or from bytes in base64.

    With a layout, they come in the order of its storage, as an argument's do.
    """
    is_fixed = isinstance(of, BufferType) and all(isinstance(extent, int) for extent in of.shape)
    if not is_fixed or size_names(of.layout):
        raise ProgramError("a constant needs a type of fixed shape, such as f32[2, 3]")
    shape = tuple(map(int, stored_shape(Buffer("", of.dtype, of.shape, layout=of.layout))))
    try:
        if isinstance(data, str):
            raw = base64.b64decode(data, validate=True)
            return np.frombuffer(raw, of.dtype.dtype).reshape(shape)
        return np.broadcast_to(np.asarray(_as_lists(data)), shape).astype(of.dtype.dtype)
    except (ValueError, TypeError, OverflowError, MemoryError, ProgramError) as error:
        raise ProgramError(
            f"these are not the elements of a {of.dtype}{list(of.shape)}: {error}"
        ) from None


def _as_lists(item: Any) -> Any:
    """Nested tuples of constant expressions, as lists of Python's numbers."""
    return list(map(_as_lists, item)) if isinstance(item, tuple) else number(item)
