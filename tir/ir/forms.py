"""Tells whether some statements equal others but for their names and constant offsets.

The *form* of statements is a tuple in which each name has become a number, and from whose indices
the offsets have been taken. Statements with equal forms do the same, each to its own arguments.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from tir.ir.arith import linear
from tir.ir.expr import Expr, Load, Op, Scalar, Var
from tir.ir.nodes import Stmt, memoized
from tir.ir.program import Buffer
from tir.ir.stack import recursive
from tir.ir.stmt import Block, Body, For, Unravel
from tir.ir.tree import substitute

# For some buffers, the index at which the part in use starts on each axis. None stands for an axis
# that is used whole.
Corners: TypeAlias = Mapping[str, tuple[int | None, ...]]
Scope: TypeAlias = tuple[str, ...]  # the variables that have values, outermost first


class Form(NamedTuple):
    key: Hashable
    temporaries: tuple[str, ...]  # the buffers that are no arguments, in the order of first use
    blocks: tuple[str, ...]


def form_of(
    body: Body,
    arguments: Sequence[Buffer | Scalar],
    declared: Mapping[str, Buffer],
    corners: Corners,
) -> Form:
    """Arguments are numbered as they are listed. `declared` has all other buffers."""
    reader = _Reader([argument.name for argument in arguments], corners)
    statements = reader.body(body, ())
    temporaries = tuple(reader.numbers)[len(arguments) :]
    named = (*arguments, *(declared[name] for name in temporaries))
    types = tuple(replace(one, name="") for one in named)
    return Form((len(arguments), types, statements), temporaries, tuple(reader.blocks))


@memoized
@recursive
def uses_data(expr: Expr) -> bool:
    """Whether an expression names a buffer or a scalar argument."""
    if isinstance(expr, Op):
        return any(map(uses_data, expr.args))
    return isinstance(expr, Load | Scalar)


@memoized
def _with_numbered_variables(expr: Expr, scope: Scope) -> Expr:
    return substitute(expr, {name: Var(str(depth)) for depth, name in enumerate(scope)})


class _Reader:
    def __init__(self, arguments: list[str], corners: Corners) -> None:
        self.numbers = {name: number for number, name in enumerate(arguments)}
        self.corners = corners
        self.blocks: list[str] = []

    def number(self, name: str) -> int:
        return self.numbers.setdefault(name, len(self.numbers))

    def body(self, body: Body, scope: Scope) -> Hashable:
        return tuple(self.statement(stmt, scope) for stmt in body)

    def statement(self, stmt: Stmt, scope: Scope) -> Hashable:
        # Each pattern lists all fields of its class, as any of them may tell two forms apart.
        match stmt:
            case For(var, start, stop, body, kind, prefetches, stages, intrinsic, _):
                fetched = tuple((self.number(name), ahead) for name, ahead in prefetches)
                bounds = self.each((start, stop), scope)
                inner = self.body(body, (*scope, var))
                return For, bounds, kind, fetched, stages, intrinsic, inner
            case Unravel(pieces, names, extents, body, _):
                outer = self.each([*map(Var, pieces), *extents], scope)
                return Unravel, len(pieces), outer, self.body(body, (*scope, *names))
            case Block(name, axes, target, value, reducer, over, where, when):
                self.blocks.append(name)
                of_loops = self.each([*(axis.value for axis in axes), *where], scope)
                own = tuple(axis.name for axis in axes)
                of_axes = self.each([*map(Var, over), target, value, *when], own)
                return Block, len(axes), len(over), reducer, of_loops, of_axes
        raise TypeError(f"a {type(stmt).__name__} has no form")

    def each(self, exprs: Sequence[Expr], scope: Scope) -> Hashable:
        return tuple([self.expression(expr, scope) for expr in exprs])

    @recursive
    def expression(self, expr: Expr, scope: Scope) -> Hashable:
        if isinstance(expr, int):
            return expr
        if not uses_data(expr):
            return _with_numbered_variables(expr, scope)
        if isinstance(expr, Op):
            return expr.name, expr.dtype, self.each(expr.args, scope)
        if isinstance(expr, Scalar):
            return Scalar, self.number(expr.name)
        assert isinstance(expr, Load)
        corner = self.corners.get(expr.buffer)
        indices = shifted(expr.indices, corner, -1) if corner else expr.indices
        return Load, self.number(expr.buffer), self.each(indices, scope)


def shifted(indices: Sequence[Expr], corner: Sequence[int | None], sign: int) -> tuple[Expr, ...]:
    """The indices plus or minus a corner. Equal results are spelled alike, whatever the corner."""
    return tuple(
        index if start is None else _plus(index, sign * start)
        for index, start in zip(indices, corner, strict=True)
    )


def _plus(index: Expr, offset: int) -> Expr:
    return linear(index).plus(linear(offset)).expr()
