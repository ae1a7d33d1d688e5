"""Reads what schedules leave in a program's text: annotations, `tir.unravel` and blocks' axes."""

import ast
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from tir.errors import ProgramError
from tir.ir.arith import is_affine
from tir.ir.dtypes import index
from tir.ir.expr import Expr, Load, Var, as_expr, dtype_of
from tir.ir.limits import check_size
from tir.ir.operators import REDUCERS
from tir.ir.program import Buffer
from tir.ir.stmt import BOUND, MOST_STAGES, Axis, Block, For, Unravel
from tir.ir.traversal import variables
from tir.targets.registry import intrinsic_named
from tir.text.draft import Draft
from tir.text.parser.expressions import BINARY, Reader
from tir.text.parser.mixed import as_index, for_store, settle
from tir.text.parser.syntax import items_of, names_in, plain_names
from tir.text.parser.variables import Unreadable, Variable

EXAMPLE_ARGUMENTS = {
    "prefetch": "A, ahead=1",
    "bind": '"threadIdx.x"',
    "pipeline": "stages=2",
    "tensorize": '"mma_f16_nn"',
}
UNRAVEL_USAGE = "this is written: for i, j in tir.unravel((outer, inner), (M, N))"


def annotate_loop(draft: Draft, word: str, args: list[Any]) -> None:
    """Applies `tir.<word>(*args)` to the loop that it stands in."""
    loop = draft.loops[-1] if draft.loops else None
    if not isinstance(loop, For):
        raise ProgramError(f"tir.{word} stands in the loop that it speaks of")
    match word, args:
        case "prefetch", [Buffer(name), int() as ahead] if 0 <= ahead < 2**31:
            loop = replace(loop, prefetches=(*loop.prefetches, (name, ahead)))
        case "bind", [str() as axis] if axis in BOUND and loop.kind == "serial":
            loop = replace(loop, kind=axis)
        case "pipeline", [int() as stages] if 0 < stages <= MOST_STAGES:
            loop = replace(loop, stages=stages)
        case "tensorize", [str() as name]:
            loop = replace(loop, intrinsic=intrinsic_named(name).name)
        case _:
            raise ProgramError(f"this is written: tir.{word}({EXAMPLE_ARGUMENTS[word]})")
    draft.annotate_loop(loop)


@contextmanager
def open_unravel(reader: Reader, target: ast.expr, call: ast.Call) -> Iterator[None]:
    """Opens `for target in tir.unravel(pieces, extents)`, and binds its names in the reader."""
    match reader.values(call.args):
        case [[*pieces], [*extents]] if pieces and extents:
            names = plain_names(items_of(target))
        case _:
            raise ProgramError(UNRAVEL_USAGE)
    if names is None or len(names) != len(extents):
        raise ProgramError(UNRAVEL_USAGE)
    are_loops = all(isinstance(piece, Var) for piece in pieces)
    if not are_loops or not all(dtype_of(as_expr(extent)) is index for extent in extents):
        raise ProgramError(UNRAVEL_USAGE)
    own_vars = tuple(map(reader.draft.var, names))
    if len(set(own_vars)) != len(own_vars):
        raise ProgramError(UNRAVEL_USAGE)
    reader.names.update(zip(names, map(Var, own_vars), strict=True))
    piece_names = tuple(piece.name for piece in pieces)
    with reader.draft.open(Unravel(piece_names, own_vars, tuple(extents), ())):
        yield


class _Store(NamedTuple):
    target: Load
    value: Expr
    reducer: str | None = None
    over: tuple[str, ...] = ()


def add_block_with_axes(
    reader: Reader, name: Any, bindings: list[ast.keyword], body: list[ast.stmt]
) -> None:
    """Adds `with tir.block(name, **bindings): body`."""
    draft = reader.draft
    axes = _read_axes(reader, bindings)
    inner = _inside_block(reader, axes, body)
    when: tuple[Expr, ...] = ()
    with draft.trial() as added:
        match body:
            case [ast.If(test, guarded, [])]:
                when = (inner.test(test),)
                body = guarded
        store = _read_store(inner, body)
        if added or _needs_own_accumulator(store):
            raise ProgramError(
                "a block with axes of its own cannot hold a reduction that needs a temporary"
            )
    target, value, reducer, over = store
    check_size(target, value, *when, *(axis.value for axis in axes))
    name = draft.block_name(name, target)
    draft.append(Block(name, axes, target, value, reducer, over, draft.guards, when))


def _read_axes(reader: Reader, bindings: list[ast.keyword]) -> tuple[Axis, ...]:
    axes = tuple(Axis(one.arg or "", as_index(reader.number(one.value))) for one in bindings)
    are_affine = all(dtype_of(axis.value) is index and is_affine(axis.value) for axis in axes)
    if not are_affine or not reader.draft.add_axes([axis.name for axis in axes]):
        raise ProgramError("a block's axes need names of their own, and affine values")
    return axes


def _inside_block(reader: Reader, axes: tuple[Axis, ...], body: list[ast.stmt]) -> Reader:
    """A reader that sees a block's axes in place of the loops around it."""
    inner = reader.scope()
    used = dict.fromkeys(name for stmt in body for name in names_in(stmt))
    for name in used:
        meaning = reader.names.get(name)
        if isinstance(meaning, Variable):
            meaning = settle(meaning.value)
        if not isinstance(meaning, Buffer) and variables(meaning):
            inner.names[name] = Unreadable(
                f"there is no variable named {name!r} in this block, which sees the loops only"
                " through its axes",
                hidden=None,
            )
    inner.names.update({axis.name: Var(axis.name) for axis in axes})
    return inner


def _read_store(reader: Reader, body: list[ast.stmt]) -> _Store:
    match body:
        case [ast.Assign([target], ast.Call(_, [term], [ast.keyword("over", over)]) as call)]:
            reducer = getattr(reader.callee(call), "name", None)
            summand = reader.expr(term)
            axes = reader.values(items_of(over))
            are_axes = bool(axes) and all(isinstance(axis, Var) for axis in axes)
            if reducer not in REDUCERS or not are_axes:
                raise ProgramError("this is written: C[i] = tir.sum(term, over=k)")
            axis_names = tuple(axis.name for axis in axes)
            return _Store(reader.element(target), summand, reducer, axis_names)
        case [ast.Assign([target], right)]:
            value = reader.number(right)
        case [ast.AugAssign(target, operator, right)] if type(operator) in BINARY:
            operands = reader.number(target), reader.number(right)
            value = reader.apply(BINARY[type(operator)], *operands)
        case _:
            raise ProgramError("a block with axes of its own holds one assignment")
    element = reader.element(target)
    return _Store(element, for_store(value, element.dtype))


def _needs_own_accumulator(store: _Store) -> bool:
    dtype = store.target.dtype
    if store.reducer in ("any", "all"):
        return dtype.kind != "b"
    return store.reducer is not None and dtype.is_half
