"""Reads a whole function: the settings around it, its arguments and its body."""

import ast
from collections import ChainMap
from collections.abc import Mapping, Set
from dataclasses import replace
from typing import Any

from tir.errors import ProgramError
from tir.ir.dtypes import DType
from tir.ir.layouts import BufferType
from tir.ir.program import Program
from tir.ir.stack import on_one_chunk
from tir.text.draft import Draft
from tir.text.language import sizes
from tir.text.parser.declarations import read_type
from tir.text.parser.expressions import Reader
from tir.text.parser.findings import Findings
from tir.text.parser.source import Source
from tir.text.parser.statements import Statements
from tir.text.parser.syntax import plain_names


def read_text(
    source: Source, node: ast.FunctionDef, assignments: list[ast.Assign], words: Mapping[str, Any]
) -> Program:
    """Reads a function, after the settings: the sizes and constants that stand around it."""
    outside = dict(words)
    reader = Reader(Draft(node.name), source, outside, ChainMap())
    for assignment in assignments:
        with source.at(assignment):
            source.check_depth(assignment)
            outside |= _read_settings(reader, assignment)
    return read_function(source, node, outside, None, settings=outside.keys() - words.keys())


def _read_settings(reader: Reader, assignment: ast.Assign) -> dict[str, Any]:
    match assignment.value:
        case ast.Call(ast.Attribute(ast.Name("tir"), "sizes") | ast.Name("sizes"), args, []):
            value = sizes(*reader.values(args))
        case other:
            value = reader.value(other)
    if reader.draft.body:
        raise ProgramError("a reduction cannot stand outside the function")
    match assignment.targets:
        case [ast.Name(name)]:
            return {name: value}
        case [ast.Tuple(targets) | ast.List(targets)] if isinstance(value, tuple):
            names = plain_names(targets)
            if names is not None and len(names) == len(value):
                return dict(zip(names, value, strict=True))
    raise ProgramError(
        "outside the function, only names can be assigned to, each with a value of its own"
    )


@on_one_chunk
def read_function(
    source: Source,
    node: ast.FunctionDef,
    outside: Mapping[str, Any],
    annotations: Mapping[str, Any] | None,
    settings: Set[str] = frozenset(),
) -> Program:
    """Reads a function that sees the names of `outside`.

    `annotations` are the types that Python has evaluated. Text has None, and there a name in a type
    declares a size, unless it is among the `settings`.
    """
    source.check_depth(node)
    reader = Reader(Draft(node.name), source, outside, ChainMap(), settings=settings)
    _read_arguments(reader, node, annotations)
    Statements(reader, Findings()).body(node.body)
    return reader.draft.finish()


def _read_arguments(
    reader: Reader, node: ast.FunctionDef, annotations: Mapping[str, Any] | None
) -> None:
    args = node.args
    with reader.source.at(node):
        if args.vararg or args.kwarg or args.kwonlyargs or args.defaults:
            raise ProgramError("a program takes plain positional arguments, with no defaults")
    type_reader = replace(reader, declares_sizes=annotations is None)
    params = {}
    for arg in (*args.posonlyargs, *args.args):
        with reader.source.at(arg):
            if arg.annotation is None:
                raise ProgramError(f"argument {arg.arg} needs a type, such as f32[M, N]")
            of: Any = (annotations or {}).get(arg.arg)
            if not isinstance(of, BufferType | DType):
                of = read_type(type_reader, arg.annotation)
            params[arg.arg] = reader.draft.arg(arg.arg, of)
    # As in Python, the arguments are not visible in one another's types.
    reader.names.update(params)
