"""Sizes at which a schedule is most likely to be wrong."""

import itertools
import math
from collections.abc import Iterator

from tir.analysis.facts import Facts
from tir.ir.expr import Op
from tir.ir.program import Program
from tir.ir.stmt import Block, For, Unravel
from tir.ir.traversal import find, size_names, variables
from tir.ir.tree import paths, substitute
from tir.running.arguments import Signature

MODEST = (5, 3, 7, 2)  # unlike each other, so that no two axes can be mistaken for one another
LANE_COUNTS = {4, 8, 16}  # that a vectorized loop may be cut by
MOST_ELEMENTS = 2**22  # in one argument
MOST_WORK = 2**25  # iterations of the reference


def factors(program: Program) -> dict[str, list[int]]:
    """For each size, the constants that the schedule cuts it by."""
    found: dict[str, set[int]] = {name: set() for name in size_names(program.params)}

    def note(part: object, loops: list[For]) -> None:
        """The constants in an expression and in its loops count for the sizes in either."""
        roots = part, [(loop.start, loop.stop) for loop in loops]
        numbers = {loop.stop for loop in loops if isinstance(loop.stop, int)}
        for node in find(roots, Op):
            if node.name in ("*", "//", "%"):
                numbers |= {arg for arg in node.args if isinstance(arg, int)}
        if any(loop.kind == "vectorized" for loop in loops):
            numbers |= LANE_COUNTS
        for name in size_names(roots):
            found[name] |= {number for number in numbers if number > 1}

    for stmt, path in paths(program.body):
        loops = {loop.var: loop for loop in path if isinstance(loop, For)}
        if isinstance(stmt, Unravel):
            note(stmt.extents, [loops[name] for name in stmt.pieces])
        if isinstance(stmt, Block):
            for part in (*stmt.bindings.values(), *stmt.where):
                note(part, [loops[name] for name in variables(part) & set(loops)])
    for buffer in program.buffers.values():
        if layout := buffer.layout:
            extents = dict(zip(layout.vars, buffer.shape, strict=True))
            for index in layout.indices:
                note(substitute(index, extents), [])
    return {name: sorted(numbers) for name, numbers in found.items()}


def hurtful_sizes(program: Program, fixed: dict[str, int]) -> list[dict[str, int]]:
    """Sizes around the schedule's factors, moved to the nearest that the asserts allow.

    Except for the first, those that would take the reference too long are left out.
    """
    free = {name: numbers for name, numbers in factors(program).items() if name not in fixed}
    facts, signature = Facts.of(program), Signature(program)

    def is_affordable(sizes: dict[str, int]) -> bool:
        elements = [math.prod(signature.shape(name, sizes)) for name in signature.shapes]
        work = math.prod(max(sizes[name], 1) for name in free)
        return max(elements, default=0) <= MOST_ELEMENTS and work <= MOST_WORK

    chosen: list[dict[str, int]] = []
    for wanted in _around_factors(free):
        sizes = facts.nearest_sizes({**fixed, **wanted})
        if sizes is None or sizes in chosen or not signature.allows(sizes):
            continue
        if not chosen or is_affordable(sizes):
            chosen.append(sizes)
    return chosen


def _around_factors(factors_of: dict[str, list[int]]) -> Iterator[dict[str, int]]:
    """0, 1, and each factor, less and plus one: for each size alone, and then for all at once."""
    modest = dict(zip(factors_of, itertools.cycle(MODEST)))
    yield modest
    yield dict.fromkeys(factors_of, 0)
    yield dict.fromkeys(factors_of, 1)
    for name, numbers in factors_of.items():
        near = [number + step for number in numbers for step in (-1, 0, 1)]
        for value in (0, 1, *near):
            yield modest | {name: value}
    cut = {name: numbers for name, numbers in factors_of.items() if numbers}
    for rank in range(max(map(len, cut.values()), default=0)):
        ranked = {name: numbers[min(rank, len(numbers) - 1)] for name, numbers in cut.items()}
        for step in (-1, 0, 1):
            yield modest | {name: factor + step for name, factor in ranked.items()}
    two_tiles_and_one = {name: 2 * numbers[0] + 1 for name, numbers in cut.items()}
    yield dict.fromkeys(factors_of, 19) | two_tiles_and_one
