"""Sizes at which a schedule is most likely to be wrong."""

import itertools
import math

from tir.analysis.facts import Facts
from tir.ir.expr import Op
from tir.ir.program import Program
from tir.ir.stmt import Block, For, Unravel
from tir.ir.traversal import find, size_names, variables
from tir.ir.tree import paths, substitute
from tir.running.arguments import Signature

MODEST = (5, 3, 7, 2)  # unlike each other, so that no two axes can be mistaken for one another
MOST_ELEMENTS = 2**22
MOST_WORK = 2**25  # iterations of the reference


def factors(program: Program) -> dict[str, list[int]]:
    """For each size, the constants that the schedule cuts it by."""
    found: dict[str, set[int]] = {name: set() for name in size_names(program.params)}

    def note(part: object, loops: list[For]) -> None:
        roots = (part, [(loop.start, loop.stop) for loop in loops])
        numbers = {
            arg
            for node in find(roots, Op)
            if node.name in ("*", "//", "%")
            for arg in node.args
            if isinstance(arg, int)
        }
        numbers |= {loop.stop for loop in loops if isinstance(loop.stop, int)}
        numbers |= {lanes for loop in loops if loop.kind == "vectorized" for lanes in (4, 8, 16)}
        for name in size_names(roots):
            found[name] |= {number for number in numbers if number > 1}

    for stmt, path in paths(program.body):
        loops = {loop.var: loop for loop in path if isinstance(loop, For)}
        if isinstance(stmt, Unravel):
            note(stmt.extents, [loops[name] for name in stmt.pieces])
        for part in (*stmt.bindings.values(), *stmt.where) if isinstance(stmt, Block) else ():
            note(part, [loops[name] for name in variables(part) & set(loops)])
    for buffer in program.buffers.values():
        if layout := buffer.layout:
            for place in layout.indices:
                note(substitute(place, dict(zip(layout.vars, buffer.shape, strict=True))), [])
    return {name: sorted(numbers) for name, numbers in found.items()}


def hurtful_sizes(program: Program, fixed: dict[str, int]) -> list[dict[str, int]]:
    """0, 1, and each factor, less and plus one: for each size alone, then for all at once.

    Asserts are respected.
    """
    cuts = {name: numbers for name, numbers in factors(program).items() if name not in fixed}
    modest = dict(zip(cuts, itertools.cycle(MODEST)))
    wanted = [modest, *(dict.fromkeys(cuts, value) for value in (0, 1))]
    for name, numbers in cuts.items():
        wanted += [
            {**modest, name: value}
            for value in (0, 1, *(number + step for number in numbers for step in (-1, 0, 1)))
        ]
    for rank, step in itertools.product(range(max(map(len, cuts.values()), default=0)), (-1, 0, 1)):
        wanted.append(
            {
                name: numbers[min(rank, len(numbers) - 1)] + step if numbers else modest[name]
                for name, numbers in cuts.items()
            }
        )
    wanted.append({name: 2 * numbers[0] + 1 if numbers else 19 for name, numbers in cuts.items()})

    facts, signature = Facts.of(program), Signature(program)
    chosen: list[dict[str, int]] = []
    for sizes in wanted:
        allowed = facts.nearest_sizes({**fixed, **sizes})
        if allowed is not None and allowed not in chosen and signature.allows(allowed):
            largest = max(
                (math.prod(signature.shape(name, allowed)) for name in signature.shapes), default=0
            )
            if not chosen or (
                largest <= MOST_ELEMENTS
                and math.prod(max(allowed[name], 1) for name in cuts) <= MOST_WORK
            ):
                chosen.append(allowed)
    return chosen
