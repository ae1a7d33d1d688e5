"""Padding by factor."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

from tir.analysis.bounds import unproved_accesses
from tir.analysis.facts import Facts
from tir.analysis.origins import Origin
from tir.analysis.padding import Growth, choose_fills
from tir.analysis.sites import element_vars, site_of
from tir.errors import ScheduleError
from tir.ir.arith import ceil_div, is_affine, simplify
from tir.ir.expr import Expr, Load, Op, Var, all_of, cast, const, is_const, negate, op, select
from tir.ir.operators import identity
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Block, Body, For
from tir.ir.traversal import find, rewrite, variables
from tir.ir.tree import (
    Path,
    all_names,
    block_named,
    claim,
    fresh,
    hull,
    path_to,
    reads,
    substitute,
    swap,
)
from tir.schedule.gate import Proposing, primitive
from tir.schedule.primitives.counts import factor_list
from tir.schedule.primitives.nests import distribute, isolated, loop_with_id
from tir.schedule.primitives.stages import Indices, Staging, redirected, starts_fresh
from tir.schedule.proposals import Copied, Reordered
from tir.text.draft import of_sizes

T = TypeVar("T")


class PadStages(NamedTuple, Generic[T]):
    """The blocks that `pad_einsum` or `reindex` made: the copies in, and the copy out, or None if
    the output needs none.
    """

    reads: list[T]
    write: T | None


@primitive(Reordered, Copied)
def pad_einsum(
    program: Program, block: Block, factors: Sequence[int]
) -> Proposing[PadStages[Block]]:
    """Rounds each extent of a block up to a multiple of its factor, one for each axis, in the order
    of the original loops.

    A buffer that the extra iterations would overrun gets a copy, `<buffer>_pad`, with a block of
    that name; an output is cropped back. The fills are chosen so that every extra term is the
    reducer's identity for all data, inf and NaN included. Where no fills do that, the term is
    replaced by the identity on the padded range.

        sch.pad_einsum("C", [8, 16, 1])    # 127 x 127 x 127 becomes 128 x 128 x 127
    """
    stops = _new_stops(program, block, factors)
    if not stops:
        return PadStages([], None)
    program = yield Reordered(
        isolated(program, block, next(one for one in path_to(program, block) if one.id in stops))
    )
    block = block_named(program, block.name)
    path = path_to(program, block)
    grown = [loop for loop in path if isinstance(loop, For) and loop.id in stops]

    def grow(body: Body) -> Body:
        return rewrite(
            body, lambda loop: replace(loop, stop=stops[loop.id]) if loop.id in stops else None, For
        )

    padded = swap(program, path[0], grow(path[:1]))
    padded_path = path_to(padded, block)
    spans = {
        load: span
        for load in (*reads(block), block.target)
        if (span := _span(load, block, padded_path))
    }
    tracked = spans.keys() - unproved_accesses(program, block.name)[block.name]
    # A buffer is copied for all its accesses or for none, lest a store and a load of one element go
    # to different buffers.
    loose = {load.buffer for load in (*reads(block), block.target) if load not in tracked}
    tracked = {load for load in tracked if load.buffer not in loose}
    growth = Growth(program, padded, block.name, [], tracked)
    result = block.target.buffer
    copied = [
        name
        for name in dict.fromkeys(load.buffer for load in (*reads(block), block.target))
        if growth.grows(name)
    ]
    staging = Staging(
        program, block, copied, stores=result in copied, own=False, limit=path.index(grown[0])
    )
    growth = replace(growth, outer=staging.outer)

    axis_of = {
        axis.value.name: Var(axis.name) for axis in block.axes if isinstance(axis.value, Var)
    }
    in_range = [op("<", Var(loop.var), loop.stop) for loop in grown]
    if variables(in_range) - set(axis_of):
        raise ScheduleError(
            f"an extent of block {block.name} varies with a loop that is not one of its axes; pad"
            " it before moving it"
        )
    if block.over and (
        result in loose
        or any(
            growth.spoils_init(negate(test))
            for test in in_range
            if not variables(test) & _reducing(block)
        )
    ):
        raise ScheduleError(
            f"the extra iterations of block {block.name} would clear real elements of {result};"
            " decompose_reduction first"
        )
    changed, reducer, needs_old = (
        starts_fresh(program, block, staging.depth) if result in copied else (block, None, False)
    )
    changed, fills = _neutralized(
        changed,
        growth,
        {test: substitute(test, axis_of) for test in in_range},
        set(copied) - {result},
        result in loose,
    )

    made: list[str] = []
    copies: dict[str, tuple[Buffer, Indices]] = {}
    for name in copied:
        buffer = program.buffers[name]
        shift, shape = _room(
            buffer, [span for load, span in spans.items() if load.buffer == name], growth
        )
        copies[name] = staging.buffer(f"{name}_pad", buffer, shape=shape), shift
        if name != result or needs_old:
            made.append(
                copies[name][0].name
                if name != result
                else claim(f"{copies[name][0].name}_in", staging.taken)
            )
            fill = functools.partial(
                _filled,
                buffer,
                copies[name],
                growth.is_real(name),
                fills.get(name, const(0, buffer.dtype)),
            )
            staging.before += staging.copy(
                made[-1], buffer, growth.elements(name, padded=True), fill
            )
    if result in copied:
        buffer, region = (
            program.buffers[result],
            growth.elements(result, padded=False, kinds=("write", "update")),
        )
        staging.after = staging.copy(
            copies[result][0].name,
            buffer,
            region,
            lambda at: (buffer[at], _shifted(copies[result], at)),
            reducer,
        )

    is_real = substitute(all_of(in_range), axis_of)

    def reroute(load: Load) -> Expr | None:
        if load.buffer in loose:
            return select(is_real, load, const(0, load.dtype))
        return _shifted(copies[load.buffer], load.indices) if load.buffer in copies else None

    changed = redirected(
        changed,
        reroute,
        _shifted(copies[result], block.target.indices) if result in copies else None,
    )
    meanings = {
        copy.name: _unshifted(program.buffers[name], shift)
        for name, (copy, shift) in copies.items()
    }
    program = yield Copied(staging.finish(changed, grow), meanings)
    return PadStages(
        [block_named(program, name) for name in made],
        block_named(program, copies[result][0].name) if result in copies else None,
    )


@primitive(Reordered)
def decompose_padding(program: Program, block: Block, loop: For) -> Proposing[Block]:
    """Takes the constant out of `B[i] = x if <indices in range> else constant`, so that the block
    has no selection left.

    A new block, `<block>_pad_const`, stores the constant on the border alone, in its own loops just
    before `loop`.
    """
    if not any(one is loop for one in path_to(program, block)):
        raise ScheduleError(f"loop {loop.var} is not around block {block.name}")
    match block.value:
        case Op("select", (test, inside, fill), dtype) if (
            is_affine(test) and not block.reducer and (is_const(fill) or is_const(inside))
        ):
            test, inside, fill = (
                (test, inside, fill) if is_const(fill) else (negate(test), fill, inside)
            )
        case _:
            raise ScheduleError(
                f"block {block.name} does not store a value or a constant according to its indices"
            )
    name, test = (
        fresh(f"{block.name}_pad_const", all_names(program)),
        simplify(substitute(test, block.bindings)),
    )
    border = replace(block, name=name, value=cast(fill, dtype), where=(*block.where, negate(test)))
    interior = replace(block, value=cast(inside, dtype), where=(*block.where, test))
    program = yield Reordered(swap(program, block, (border, interior)), {name: Origin(block.name)})
    loop = loop_with_id(program, loop)
    others = [one.name for one in find(loop, Block) if one.name != name]
    program = yield Reordered(distribute(program, loop, [[name], others], keeper=1))
    return block_named(program, name)


def _reducing(block: Block) -> set[str]:
    return variables([block.bindings[name] for name in block.over])


def _new_stops(program: Program, block: Block, factors: Sequence[int]) -> dict[int, Expr]:
    """By id, where each loop that grows is to stop."""
    checked, path, stops = factor_list(factors, inferred=False), path_to(program, block), {}
    if len(checked) != len(block.axes):
        raise ScheduleError(
            f"block {block.name} takes a factor for each of its axes ({', '.join(block.bindings)}),"
            f" not {len(checked)} factors"
        )
    for axis, factor in zip(block.axes, checked, strict=True):
        if factor == 1:
            continue
        loop = next(
            (one for one in path if isinstance(one, For) and Var(one.var) == axis.value), None
        )
        if loop is None or sum(loop.var in variables(other) for other in block.axes) > 1:
            raise ScheduleError(
                f"axis {axis.name} is no longer one loop, but `{axis.value}`; pad before splitting,"
                " fusing or moving the block"
            )
        if not site_of(program, block.name).model.exact or not of_sizes(
            loop.extent, *variables(loop.extent)
        ):
            raise ScheduleError(
                f"the loops of block {block.name} depend on data or are not affine, so a padded"
                " buffer would have no shape"
            )
        if not Facts.of(program, path).proves(op("==", loop.extent % factor, 0)):
            stops[loop.id] = simplify(loop.start + ceil_div(loop.extent, factor) * factor)
    return stops


def _span(load: Load, block: Block, path: Path) -> list[tuple[Expr, Expr]] | None:
    """Bounds on each index of an access over all the loops, if they are plain."""
    spans = []
    for index in substitute(load.indices, block.bindings):
        least, greatest = hull(index, path, greatest=False), hull(index, path, greatest=True)
        if (
            not is_affine(index)
            or least is None
            or greatest is None
            or not of_sizes((least, greatest))
        ):
            return None
        spans.append((least, greatest))
    return spans or [(0, 0)]


def _room(
    buffer: Buffer, spans: list[list[tuple[Expr, Expr]]], growth: Growth
) -> tuple[Indices, Indices]:
    """By how much a padded copy's indices are shifted so that none is negative, and its shape."""
    facts, shifts, shape = Facts.of(growth.real), [], []
    for axis in range(len(buffer.shape)):
        least = functools.reduce(
            functools.partial(op, "minimum"), [span[axis][0] for span in spans]
        )
        greatest = functools.reduce(
            functools.partial(op, "maximum"), [span[axis][1] for span in spans]
        )
        shifts.append(
            facts.decide(op("maximum", -least, 0)) if growth.goes_negative(buffer.name, axis) else 0
        )
        extent = facts.decide(greatest + shifts[-1] + 1)
        shape.append(max(extent, 0) if isinstance(extent, int) else extent)
    return tuple(shifts), tuple(shape)


def _shifted(copy: tuple[Buffer, Indices], at: Indices) -> Load:
    return copy[0][
        tuple(
            index if shift == 0 else simplify(index + shift)
            for index, shift in zip(at, copy[1], strict=True)
        )
    ]


def _unshifted(buffer: Buffer, shifts: Indices) -> Load:
    """What the element at `element_vars` of a padded copy stands for."""
    return buffer[
        tuple(
            simplify(Var(name) - shift)
            for name, shift in zip(element_vars(len(shifts)), shifts, strict=True)
        )
    ]


def _filled(
    buffer: Buffer, copy: tuple[Buffer, Indices], is_real: Indices, fill: Expr, at: Indices
) -> tuple[Load, Expr]:
    return _shifted(copy, at), select(
        substitute(all_of(is_real), dict(zip(element_vars(len(at)), at, strict=True))),
        buffer[at],
        fill,
    )


def _neutralized(
    block: Block, growth: Growth, in_range: dict[Expr, Expr], fillable: set[str], is_loose: bool
) -> tuple[Block, dict[str, Expr]]:
    """The block, changed so that no extra iteration alters a real element, and the fills that it
    relies on.

    `in_range` has a test for each loop that grew, in the loops' variables and in the block's.
    """
    if is_loose:
        return replace(block, when=(*in_range.values(), *block.when)), {}
    filled = {
        own: {load for load in loads if load.buffer in fillable}
        for test, own in in_range.items()
        if (loads := growth.filled_loads(negate(test))) is not None
    }
    if not block.reducer:
        return replace(block, when=(*filled, *block.when)), {}
    if not filled and block.reducer in (
        "max",
        "min",
    ):  # extra rows are then like masked ones, which fuse_reductions sees
        return (
            block,
            choose_fills(block, [{load for load in reads(block) if load.buffer in fillable}])[0],
        )
    fills, is_neutral = choose_fills(block, list(filled.values()))
    if tests := [test for test, neutral in zip(filled, is_neutral, strict=True) if not neutral]:
        dtype = block.target.dtype
        block = replace(
            block,
            value=select(
                all_of(tests),
                cast(block.value, dtype),
                const(identity(block.reducer, dtype), dtype),
            ),
        )
    return block, fills
