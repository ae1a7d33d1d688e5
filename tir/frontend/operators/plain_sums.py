"""Undoes `sums.write_long_sum`.

`shard` needs that: it can cut a sum along a dimension only if one reduction runs over all of it.
"""

from dataclasses import replace
from typing import NamedTuple

from tir.frontend.operators.nests import element_at
from tir.frontend.operators.sums import Sum
from tir.ir.arith import interval, simplify
from tir.ir.dtypes import f32, f64
from tir.ir.expr import Expr, Var
from tir.ir.nodes import Stmt
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Block, Body, For, plain_axes
from tir.ir.tree import nest, substitute, touched
from tir.text.draft import of_sizes


class _SumNest(NamedTuple):
    name: str  # of its block
    sum: Sum


def with_plain_sums(program: Program) -> Program:
    """Writes each widened or chunked sum as one reduction again. Only the rounding changes."""
    for buffer in reversed(program.temporaries):
        program = _without_accumulator(program, buffer)
    return program


def _without_accumulator(program: Program, buffer: Buffer) -> Program:
    """The program as it is, unless the buffer is a long sum's wide total or its partial sums."""
    users = [at for at, stmt in enumerate(program.body) if buffer.name in touched(stmt)]
    if len(users) < 2:
        return program
    start, stop = users[0], users[-1] + 1
    if stop - start != len(users):  # other nests stand between them
        return program
    nests = list(filter(None, map(_as_sum, program.body[start:stop])))
    if len(nests) != len(users):
        return program
    *writers, reader = (one.sum for one in nests)
    if any(writer.target.buffer != buffer.name for writer in writers):
        return program
    whole = _joined(writers, reader) if reader.summed else _narrowed(writers, reader)
    if whole is None or touched(whole.term) & {buffer.name, whole.target.buffer}:
        return program
    body = (*program.body[:start], *_as_nest(nests[0].name, whole), *program.body[stop:])
    temporaries = tuple(other for other in program.temporaries if other is not buffer)
    return replace(program, body=body, temporaries=temporaries)


def _as_sum(stmt: Stmt) -> _SumNest | None:
    """Reads a nest that is plain loops around one sum. A store counts as a sum over no loops."""
    extents = {}
    while isinstance(stmt, For):
        is_plain = stmt.start == 0 and stmt.kind == "serial" and of_sizes(stmt.stop)
        if not is_plain or len(stmt.body) != 1:
            return None
        extents[stmt.var] = stmt.stop
        stmt = stmt.body[0]
    if not isinstance(stmt, Block) or stmt.where or stmt.when:
        return None
    if stmt.axes != plain_axes(list(extents)) or stmt.reducer != ("sum" if stmt.over else None):
        return None
    outer = {var: extent for var, extent in extents.items() if var not in stmt.over}
    summed = {var: extents[var] for var in stmt.over}
    return _SumNest(stmt.name, Sum(stmt.target, simplify(stmt.value), outer, summed))


def _as_nest(name: str, whole: Sum) -> Body:
    loops = [For(var, 0, extent, ()) for var, extent in whole.loops.items()]
    return nest(loops, (whole.as_block(name),))


def _has_own_elements(one: Sum) -> bool:
    """Whether the target is a buffer with just one element for each outer iteration."""
    return one.target.indices == element_at(one.outer)


def _narrowed(writers: list[Sum], store: Sum) -> Sum | None:
    """The sum in f32, if the one writer sums in f64 and `store` copies its result."""
    wide, *others = writers
    if others or not wide.summed:
        return None
    is_copy = store.term == wide.target and store.outer == wide.outer and _has_own_elements(wide)
    is_narrowing = wide.target.dtype is f64 and store.target.dtype is f32
    return replace(wide, target=store.target) if is_copy and is_narrowing else None


def _joined(writers: list[Sum], total: Sum) -> Sum | None:
    """The whole sum, if the writers sum its full chunks and its rest, and `total` adds those up."""
    chunks, *rests = writers
    *outside, counter = total.summed
    if len(rests) > 1 or not chunks.summed or counter not in chunks.outer:
        return None
    if chunks.target.dtype is not total.target.dtype:
        return None

    # Work out what `write_long_sum` would have been given, and then check all that it would write.
    (cut, length), *inside = chunks.summed.items()
    full_chunks = chunks.outer[counter]
    rest = rests[0].summed.get(cut, 0) if rests else 0
    around = {var: extent for var, extent in chunks.outer.items() if var != counter}
    term = simplify(substitute(chunks.term, {counter: 0}))

    chunk_term = simplify(substitute(term, {cut: Var(counter) * length + Var(cut)}))
    after_full = {counter: full_chunks}
    rest_sum = Sum(
        target=simplify(substitute(chunks.target, after_full)),
        term=simplify(substitute(chunks.term, after_full)),
        outer=around,
        summed={cut: rest, **dict(inside)},
    )
    total_loops = {**around, counter: simplify(full_chunks + len(rests))}
    agreements = [
        _has_own_elements(chunks),
        chunks.term == chunk_term,
        all(one == rest_sum for one in rests),
        total.term == chunks.target,
        total.loops == total_loops,
        isinstance(length, int) and all(map(_is_never_negative, (length, full_chunks, rest))),
    ]
    if not all(agreements):
        return None
    summed = {var: total.summed[var] for var in outside}
    summed[cut] = simplify(full_chunks * length + rest)
    summed.update(inside)
    return Sum(total.target, term, total.outer, summed)


def _is_never_negative(extent: Expr) -> bool:
    least, _ = interval(extent)
    return bool(least >= 0)
