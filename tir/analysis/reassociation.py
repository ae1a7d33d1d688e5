"""Two lemmas that regroup the terms of an associative operator. Each builds the new program.

The gate trusts what they build, once their conditions hold.
"""

import functools
import itertools
import math
from dataclasses import replace

from tir.analysis.regions import writes_once
from tir.analysis.unravel import is_piece, visible_vars
from tir.errors import ScheduleError
from tir.ir.arith import ceil_div, is_affine, is_invariant, simplify
from tir.ir.expr import Expr, Load, Op, Var, all_of, cast, const, op, select
from tir.ir.inits import reduction_vars
from tir.ir.operators import REDUCERS, identity
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Axis, Block, For
from tir.ir.traversal import variables
from tir.ir.tree import all_names, claim, path_to, reads, substitute, swap, touched

MOST_TERMS = 64  # of a reduction that is written out


def written_out(program: Program, block: Block) -> Program:
    """The program with a short reduction as one store of all its terms combined."""
    path = path_to(program, block)
    reducing = reduction_vars(block, path)
    inner = path[len(path) - len(reducing) :]
    loops = [loop for loop in inner if isinstance(loop, For) and loop.var in reducing]
    is_alone = len(loops) == len(reducing) > 0 and all(len(loop.body) == 1 for loop in loops)
    bounds = [(loop.start, loop.stop) for loop in loops]
    ranges = [range(a, b) for a, b in bounds if isinstance(a, int) and isinstance(b, int)]
    is_short = len(ranges) == len(loops) and 0 < math.prod(map(len, ranges)) <= MOST_TERMS
    summed_values = [block.bindings[axis] for axis in block.over]
    is_plain = variables(summed_values) <= reducing and not variables(block.where) & reducing
    if not (is_alone and is_short and is_plain) or block.target.buffer in touched(reads(block)):
        raise ScheduleError(
            f"block {block.name} builds on earlier values of {block.target.buffer}, and is no"
            f" reduction of {MOST_TERMS} terms or fewer in unguarded, innermost loops of its own"
        )

    assert block.reducer is not None
    dtype = block.target.dtype
    nothing = const(identity(block.reducer, dtype), dtype)
    term = select(all_of(block.when), cast(block.value, dtype), nothing)
    terms = []
    for point in itertools.product(*ranges):
        at_point = {loop.var: value for loop, value in zip(loops, point, strict=True)}
        values = substitute(tuple(summed_values), at_point)
        terms.append(simplify(substitute(term, dict(zip(block.over, values, strict=True)))))
    # Each loop's terms are combined first, as overlapping windows can then share whole rows.
    combine = functools.partial(op, REDUCERS[block.reducer])
    for count in map(len, reversed(ranges)):
        rows = [terms[at : at + count] for at in range(0, len(terms), count)]
        terms = [functools.reduce(combine, row) for row in rows]
    (total,) = terms
    axes = tuple(axis for axis in block.axes if axis.name not in block.over)
    return swap(program, loops[0], Block(block.name, axes, block.target, total, where=block.where))


def scanned_in_blocks(program: Program, loop: For, size: int) -> Program:
    """The program with `S[i] = S[i - 1] + term` in three loops, as `blocked_scan` describes."""
    block, axis, reducer, term = _scan_in(program, loop)
    taken, dtype = all_names(program), block.target.dtype
    part, offset = Var(claim(f"{loop.var}o", taken)), Var(claim(f"{loop.var}i", taken))
    whole_parts = simplify(op("maximum", loop.extent, 0) // size)
    totals = Buffer(claim(f"{block.target.buffer}_totals", taken), dtype, (whole_parts,))
    position = simplify(loop.start + part * size + offset)
    outer_axes = tuple(one for one in block.axes if one.name != axis)
    axes = tuple(Axis(axis, position) if one.name == axis else one for one in block.axes)
    by_part = (*outer_axes, Axis(part.name, part))

    summing = Block(
        totals.name,
        (*by_part, Axis(offset.name, offset)),
        totals[part],
        simplify(substitute(term, {axis: position})),
        reducer,
        over=(offset.name,),
    )
    last, earlier_last = (
        simplify(substitute(block.target, {axis: loop.start + (part + parts) * size - 1}))
        for parts in (1, 0)
    )
    carried = op(REDUCERS[reducer], earlier_last, totals[part])
    carrying = Block(claim(f"{block.name}_carry", taken), by_part, last, carried)
    rest = replace(block, axes=axes, where=(op("<", position, loop.stop),))
    loops = (
        For(part.name, 0, whole_parts, (For(offset.name, 0, size, (summing,)),)),
        For(part.name, 0, whole_parts, (carrying,)),
        For(part.name, 0, ceil_div(loop.extent, size), (For(offset.name, 0, size - 1, (rest,)),)),
    )
    return replace(swap(program, loop, loops), temporaries=(*program.temporaries, totals))


def _scan_in(program: Program, loop: For) -> tuple[Block, str, str, Expr]:
    """The block, its axis along the loop, the reducer, and the term."""
    match loop.body:
        case [Block(reducer=None, where=(), when=()) as block] if not is_piece(loop):
            pass
        case _:
            raise ScheduleError(f"loop {loop.var} must hold one unguarded store, and nothing else")
    axes = [axis for axis in block.axes if loop.var in variables(axis)]
    is_fixed = all(is_invariant(bound) and is_affine(bound) for bound in (loop.start, loop.stop))
    if [axis.value for axis in axes] != [Var(loop.var)] or not is_fixed or loop.kind != "serial":
        raise ScheduleError(f"loop {loop.var} must be a serial axis, and have fixed bounds")

    axis, dtype = axes[0].name, block.target.dtype
    previous = simplify(substitute(block.target, {axis: Var(axis) - 1}))
    reducers = {REDUCERS[name]: name for name in ("sum", "prod", "max", "min")}
    value = block.value
    is_combination = isinstance(value, Op) and value.name in reducers and value.dtype is dtype
    operands = value.args if isinstance(value, Op) and is_combination else ()
    terms = [one for one in operands if not (isinstance(one, Load) and simplify(one) == previous)]
    depth = len(visible_vars(path_to(program, loop)))
    is_scan = len(terms) == 1 and block.target.buffer not in touched(terms) and not dtype.is_half
    if not is_scan or dtype.kind == "b" or not writes_once(program, block.name, depth):
        raise ScheduleError(
            f"block {block.name} is no scan: it must add, multiply, or take the maximum or minimum"
            f" of `{previous}` and a term that does not read {block.target.buffer}"
        )
    assert isinstance(value, Op)
    return block, axis, reducers[value.name], cast(terms[0], dtype)
