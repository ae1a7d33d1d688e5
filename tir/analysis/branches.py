"""The lemma that the two arms of an `if`, which store to one element, are one store."""

import itertools
from dataclasses import replace

from tir.errors import ScheduleError
from tir.ir.arith import simplify
from tir.ir.expr import Expr, Load, all_of, cast, conjuncts, negate, op, select
from tir.ir.operators import REDUCERS
from tir.ir.program import Program
from tir.ir.stmt import Block
from tir.ir.traversal import find
from tir.ir.tree import path_to, swap


def with_branches_merged(program: Program, first: Block) -> Program:
    """The program with one block in place of this and the next. The proof trusts it."""
    path = path_to(program, first)
    pairs = itertools.pairwise(path[-1].body if path else program.body)
    second = next((after for one, after in pairs if one is first), None)
    if not isinstance(second, Block) or (merged := merged_branches(first, second)) is None:
        raise ScheduleError(
            f"the statement after block {first.name} must store to the same element, under the"
            " opposite of a test that does not read that"
        )
    return swap(swap(program, second, ()), first, merged)


def merged_branches(first: Block, second: Block) -> Block | None:
    if (first.target, first.axes, first.where) != (second.target, second.axes, second.where):
        return None
    both = zip(first.when, second.when, strict=False)
    shared = tuple(a for a, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], both))
    then, otherwise = first.when[len(shared) :], second.when[len(shared) :]
    if first.over or second.over or not then or not otherwise:
        return None
    if (
        conjuncts(negate(all_of(then))) != otherwise
        and conjuncts(negate(all_of(otherwise))) != then
    ):
        return None
    deciding = find((second.when, second.target.indices), Load)
    if not all(_is_another_element(load, first.target) for load in deciding):
        return None
    value = select(all_of(then), _stored(first), _stored(second))
    return replace(first, value=value, reducer=None, when=shared)


def _is_another_element(load: Load, target: Load) -> bool:
    if load.buffer != target.buffer:
        return True
    distances = (simplify(a - b) for a, b in zip(load.indices, target.indices, strict=True))
    return any(isinstance(distance, int) and distance != 0 for distance in distances)


def _stored(block: Block) -> Expr:
    value = op(REDUCERS[block.reducer], block.target, block.value) if block.reducer else block.value
    return cast(value, block.target.dtype)
