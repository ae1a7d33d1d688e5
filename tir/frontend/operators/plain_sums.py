"""Undoes `sums.write_long_sum`, for `shard`, which can only cut a sum that runs along its dimension
in one reduction.
"""

from dataclasses import replace

from tir.frontend.operators.sums import Extents, Sum
from tir.ir.arith import interval, simplify
from tir.ir.dtypes import f32, f64
from tir.ir.expr import Load, Var
from tir.ir.nodes import Stmt
from tir.ir.program import Program
from tir.ir.stmt import Block, Body, For, plain_axes
from tir.ir.tree import nest, substitute, touched
from tir.text.draft import of_sizes


def with_plain_sums(program: Program) -> Program:
    """Each sum that is widened or in blocks as one reduction again. Only the rounding changes."""
    for buffer in reversed(program.temporaries):
        places = [at for at, stmt in enumerate(program.body) if buffer.name in touched(stmt)]
        if len(places) < 2 or places[-1] - places[0] >= len(places):
            continue
        start, stop = places[0], places[-1] + 1
        nests = [found for stmt in program.body[start:stop] if (found := _read(stmt))]
        if len(nests) < len(places) or any(
            one.target.buffer != buffer.name for _, one in nests[:-1]
        ):
            continue
        *parts, last = (one for _, one in nests)
        whole = _joined(parts, last) if last.summed else _narrowed(parts, last)
        if whole and not touched(whole.term) & {buffer.name, whole.target.buffer}:
            body = (*program.body[:start], *_written(nests[0][0], whole), *program.body[stop:])
            program = replace(
                program,
                body=body,
                temporaries=tuple(one for one in program.temporaries if one is not buffer),
            )
    return program


def _read(stmt: Stmt) -> tuple[str, Sum] | None:
    """The block's name and its sum, if a nest is just plain loops around one.

    A store counts as a sum over no loops.
    """
    extents = {}
    while (
        isinstance(stmt, For) and stmt.start == 0 and stmt.kind == "serial" and len(stmt.body) == 1
    ):
        if not of_sizes(stmt.stop):
            return None
        extents[stmt.var], stmt = stmt.stop, stmt.body[0]
    if (
        not isinstance(stmt, Block)
        or stmt.axes != plain_axes(list(extents))
        or stmt.where
        or stmt.when
    ):
        return None
    if stmt.reducer != ("sum" if stmt.over else None):
        return None
    outer = {name: extent for name, extent in extents.items() if name not in stmt.over}
    return stmt.name, Sum(
        stmt.target, simplify(stmt.value), outer, {name: extents[name] for name in stmt.over}
    )


def _written(name: str, whole: Sum) -> Body:
    extents: Extents = {**whole.outer, **whole.summed}
    block = Block(
        name, plain_axes(list(extents)), whole.target, whole.term, "sum", tuple(whole.summed)
    )
    return nest([For(var, 0, extent, ()) for var, extent in extents.items()], (block,))


def _is_one_for_each_iteration(target: Load, outer: Extents) -> bool:
    return target.indices == tuple(map(Var, outer))


def _narrowed(parts: list[Sum], store: Sum) -> Sum | None:
    wide, *others = parts
    is_copy = (
        store.term == wide.target
        and store.outer == wide.outer
        and _is_one_for_each_iteration(wide.target, wide.outer)
    )
    is_narrowing = wide.target.dtype is f64 and store.target.dtype is f32
    return (
        replace(wide, target=store.target)
        if is_copy and is_narrowing and wide.summed and not others
        else None
    )


def _joined(parts: list[Sum], total: Sum) -> Sum | None:
    """The sum of which `parts` are the full blocks and perhaps the rest, and `total` adds
    them up.
    """
    blocks, *rests = parts
    *outside, number = total.summed
    if (
        not blocks.summed
        or number not in blocks.outer
        or len(rests) > 1
        or blocks.target.dtype is not total.target.dtype
    ):
        return None
    (cut, size), *inside = blocks.summed.items()
    full, around = (
        blocks.outer[number],
        {name: extent for name, extent in blocks.outer.items() if name != number},
    )
    rest = rests[0].summed.get(cut, 0) if rests else 0
    term = simplify(substitute(blocks.term, {number: 0}))
    summed = {
        **{name: total.summed[name] for name in outside},
        cut: simplify(full * size + rest),
        **dict(inside),
    }
    last = {number: full}
    last_block = Sum(
        simplify(substitute(blocks.target, last)),
        simplify(substitute(blocks.term, last)),
        around,
        {cut: rest, **dict(inside)},
    )
    agreements = [
        _is_one_for_each_iteration(blocks.target, blocks.outer),
        blocks.term == simplify(substitute(term, {cut: Var(number) * size + Var(cut)})),
        all(one == last_block for one in rests),
        total.term == blocks.target,
        isinstance(size, int) and min(size, interval(full)[0], interval(rest)[0]) >= 0,
        {**total.outer, **total.summed} == {**around, number: simplify(full + len(rests))},
    ]
    return Sum(total.target, term, total.outer, summed) if all(agreements) else None
