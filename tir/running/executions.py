"""Runs through a program's executions one by one, without data.

Only small, fixed sizes are practical.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from tir.analysis.sites import guarded_loads
from tir.errors import ProgramError
from tir.ir.expr import Expr, Load, is_const, number
from tir.ir.inits import expand
from tir.ir.program import Program
from tir.ir.stmt import Block, Body, For, Unravel
from tir.ir.traversal import variables
from tir.ir.tree import substitute

# The value of an index, or None if data decides it.
Index: TypeAlias = int | None
Element: TypeAlias = tuple[str, tuple[Index, ...]]  # a buffer's name, and indices
Iteration: TypeAlias = Mapping[str, int]  # the loops' variables, outermost first


class Execution(NamedTuple):
    """One iteration's run of a block. A guard on data is taken to hold."""

    block: Block
    loops: Iteration
    instance: tuple[Index, ...]  # the values of the block's axes
    runs: bool  # if not, the block's `where` skips it, and it touches nothing
    reads: tuple[Element, ...] = ()  # for an update, only those of its term
    target: Element | None = None


class TooManyTurns(ProgramError):
    """There are more iterations than the caller would wait for."""


def executions(program: Program, most: int) -> list[Execution]:
    """All executions of a program of fixed sizes, in order, with inits and skipped iterations.

    Its loops may take `most` turns in all.
    """
    return list(_Walk(program.name, most).body(expand(program.body), {}, {}))


class _Walk:
    def __init__(self, program_name: str, most_turns: int) -> None:
        self._program_name = program_name
        self._most_turns = most_turns
        self._turns = 0
        # An expression is evaluated once for each set of values of the variables that it uses.
        self._names_in = functools.cache(lambda expr: tuple(variables(expr)))
        self._folded = functools.cache(_folded)

    def body(self, body: Body, loops: Iteration, stops: Iteration) -> Iterator[Execution]:
        """`stops` has the upper bounds of the open loops."""
        for stmt in body:
            match stmt:
                case For():
                    yield from self._loop(stmt, loops, stops)
                case Unravel():
                    yield from self._unravel(stmt, loops, stops)
                case Block():
                    yield self._execution(stmt, loops)

    def _loop(self, loop: For, loops: Iteration, stops: Iteration) -> Iterator[Execution]:
        start, stop = self._bound(loop.start, loops), self._bound(loop.stop, loops)
        self._turns += max(stop - start, 0)
        if self._turns > self._most_turns:
            raise TooManyTurns(
                f"the loops of {self._program_name} take more than {self._most_turns:,} turns"
            )
        for value in range(start, stop):
            yield from self.body(loop.body, {**loops, loop.var: value}, {**stops, loop.var: stop})

    def _unravel(self, stmt: Unravel, loops: Iteration, stops: Iteration) -> Iterator[Execution]:
        position = 0
        for piece in stmt.pieces:
            position = position * stops[piece] + loops[piece]
        extents = [max(self._bound(extent, loops), 0) for extent in stmt.extents]
        if position < math.prod(extents):
            values = map(int, np.unravel_index(position, extents))
            own = dict(zip(stmt.vars, values, strict=True))
            yield from self.body(stmt.body, {**loops, **own}, stops)

    def _execution(self, block: Block, loops: Iteration) -> Execution:
        axes = {axis.name: self._value(axis.value, loops) for axis in block.axes}
        instance = tuple(axes.values())
        if not self._may_hold(block.where, loops):
            return Execution(block, loops, instance, runs=False)
        reads = []
        # Each part is evaluated only if the guards before it hold.
        for position, part in enumerate((*block.when, block.value, *block.target.indices)):
            for load, tests in guarded_loads(part, block.when[:position]):
                if self._may_hold(tests, axes):
                    reads.append(self._element(load, axes))
        stores = self._may_hold(block.when, axes)
        target = self._element(block.target, axes) if stores else None
        return Execution(block, loops, instance, True, tuple(reads), target)

    def _element(self, load: Load, axes: Mapping[str, Index]) -> Element:
        return load.buffer, tuple(self._value(index, axes) for index in load.indices)

    def _may_hold(self, tests: tuple[Expr, ...], known: Mapping[str, Index]) -> bool:
        return all(self._value(test, known) != 0 for test in tests)

    def _bound(self, expr: Expr, loops: Iteration) -> int:
        value = self._value(expr, loops)
        if value is None:
            raise ProgramError(
                f"the loop bound `{expr}` comes from data, so the iterations are not known"
            )
        return value

    def _value(self, expr: Expr, known: Mapping[str, Index]) -> Index:
        return self._folded(expr, tuple((name, known[name]) for name in self._names_in(expr)))


def _folded(expr: Expr, values: tuple[tuple[str, Index], ...]) -> Index:
    result = substitute(expr, {name: value for name, value in values if value is not None})
    return int(number(result)) if is_const(result) else None
