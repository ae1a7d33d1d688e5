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
from tir.ir.expr import Expr, is_const, number
from tir.ir.inits import expand
from tir.ir.program import Program
from tir.ir.stmt import Block, Body, For, Unravel
from tir.ir.traversal import variables
from tir.ir.tree import substitute

Element: TypeAlias = tuple[
    str, tuple[int | None, ...]
]  # a buffer and indices, of which one that data decides is None
Values: TypeAlias = Mapping[str, int]


class Execution(NamedTuple):
    """A guard on data is taken to hold. An update's `reads` are those of its term."""

    block: Block
    loops: Values  # outermost first
    instance: tuple[int | None, ...]
    runs: bool  # or else `where` skips it, and it touches nothing
    reads: tuple[Element, ...] = ()
    target: Element | None = None


class TooManyTurns(ProgramError):
    """There are more iterations than the caller would wait for."""


def executions(program: Program, most: int) -> list[Execution]:
    """In order, inits and skipped iterations too.

    The program's sizes are fixed, and its loops may take `most` turns in all.
    """
    names_in, turns = functools.cache(lambda expr: tuple(variables(expr))), 0

    @functools.cache
    def folded(expr: Expr, values: tuple[int | None, ...]) -> int | None:
        result = substitute(
            expr,
            {
                name: one
                for name, one in zip(names_in(expr), values, strict=True)
                if one is not None
            },
        )
        return int(number(result)) if is_const(result) else None

    def value(expr: Expr, known: Mapping[str, int | None]) -> int | None:
        return folded(expr, tuple(known[name] for name in names_in(expr)))

    def hold(tests: tuple[Expr, ...], known: Mapping[str, int | None]) -> bool:
        return all(value(test, known) != 0 for test in tests)

    def bound(expr: Expr, loops: Values) -> int:
        if (found := value(expr, loops)) is None:
            raise ProgramError(
                f"the loop bound `{expr}` comes from data, so the iterations are not known"
            )
        return found

    def execution(block: Block, loops: Values) -> Execution:
        own = {axis.name: value(axis.value, loops) for axis in block.axes}
        if not hold(block.where, loops):
            return Execution(block, loops, tuple(own.values()), False)
        parts = (*block.when, block.value, *block.target.indices)
        loads = [
            one for at, part in enumerate(parts) for one in guarded_loads(part, block.when[:at])
        ]
        *reads, target = (
            (load.buffer, tuple(value(index, own) for index in load.indices))
            if hold(tests, own)
            else None
            for load, tests in (*loads, (block.target, block.when))
        )
        return Execution(
            block, loops, tuple(own.values()), True, tuple(filter(None, reads)), target
        )

    def run(body: Body, loops: Values, stops: Values) -> Iterator[Execution]:
        nonlocal turns
        for stmt in body:
            if isinstance(stmt, For):
                start, stop = bound(stmt.start, loops), bound(stmt.stop, loops)
                if (turns := turns + max(stop - start, 0)) > most:
                    raise TooManyTurns(f"the loops of {program.name} take more than {most:,} turns")
                for at in range(start, stop):
                    yield from run(stmt.body, {**loops, stmt.var: at}, {**stops, stmt.var: stop})
            elif isinstance(stmt, Unravel):
                position = functools.reduce(
                    lambda outer, piece: outer * stops[piece] + loops[piece], stmt.pieces, 0
                )
                extents = [max(bound(extent, loops), 0) for extent in stmt.extents]
                if position < math.prod(extents):
                    found = zip(
                        stmt.vars, map(int, np.unravel_index(position, extents)), strict=True
                    )
                    yield from run(stmt.body, {**loops, **dict(found)}, stops)
            elif isinstance(stmt, Block):
                yield execution(stmt, loops)

    return list(run(expand(program.body), {}, {}))
