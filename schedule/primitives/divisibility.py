"""Padding through a whole program."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tir.analysis.dataflow import is_private, needs_initial_value
from tir.analysis.dimensions import Dimension, dimension_of
from tir.analysis.facts import Facts
from tir.analysis.fills import (
    block_facts,
    held,
    in_padding,
    is_identity,
    leaks,
    padded_axes,
    value_given,
    writers,
)
from tir.analysis.padding import choose_fills
from tir.analysis.sites import Site, sites
from tir.errors import ScheduleError
from tir.ir.arith import ceil_div, is_affine, simplify
from tir.ir.expr import (
    Expr,
    Load,
    Op,
    Var,
    all_of,
    as_expr,
    cast,
    conjuncts,
    const,
    is_const,
    negate,
    op,
    select,
)
from tir.ir.inits import reduction_vars
from tir.ir.layouts import trace_layout
from tir.ir.operators import identity
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Block, Body, For, plain_axes
from tir.ir.traversal import find, rewrite
from tir.ir.tree import (
    all_names,
    block_named,
    claim,
    fresh,
    global_names,
    nest,
    path_to,
    paths,
    reads,
    substitute,
    swap,
    touched,
    written,
)
from tir.schedule.gate import Proposing, primitive
from tir.schedule.primitives.counts import whole_number
from tir.schedule.primitives.stages import any_element
from tir.schedule.proposals import Padded


@primitive(Padded)
def pad_for_divisibility(program: Program, factors: Mapping[Any, int]) -> Proposing[None]:
    """Rounds dimensions up wherever they flow.

    Each argument is padded once, into `<name>_pad`, and each output cropped once.

    A key is a size, or a buffer's name and an axis. A reduction along a padded dimension gets
    neutral terms: from the fills, if they reach it; else from a select where an operand is
    computed; else from a select on the term.
    """
    if not isinstance(factors, tuple) or not all(
        isinstance(pair, tuple) and len(pair) == 2 for pair in factors
    ):
        raise ScheduleError(
            f'the factors are a dict, such as {{"N": 8, ("A", 1): 16}}, not {factors!r}'
        )
    if any(buffer.real for buffer in program.temporaries):
        raise ScheduleError("the program is padded already; give all dimensions in one step")
    grown: dict[Dimension, Expr] = {}
    for key, factor in factors:
        dimension, factor = dimension_of(program, key), whole_number(factor, "a factor")
        if any(dimension.axes & other.axes for other in grown):
            raise ScheduleError(f"{key!r} names a dimension that an earlier key does too")
        if not Facts.of(program).proves(op("==", dimension.extent % factor, 0)):
            grown[dimension] = simplify(ceil_div(dimension.extent, factor) * factor)
    real_stops = {loop: dimension.extent for dimension in grown for loop in dimension.loops}
    padded, meanings = _grown(program, grown)
    extras = [
        (block.name, loop)
        for block, path in paths(program.body) if isinstance(block, Block)
        for loop in path if isinstance(loop, For) and loop.id in real_stops
        if Var(loop.var) not in substitute(block.target.indices, block.bindings)
        if not is_private(program, block.target.buffer, loop.id)
    ]  # fmt: skip
    settled: set[str] = set()
    for (
        name,
        loop,
    ) in (
        extras
    ):  # a later fill may undo an earlier one's work, so the selects on terms come after them all
        padded = _with_fills(padded, block_named(padded, name), loop, settled)
    for name, loop in extras:
        padded = _confined(padded, block_named(padded, name), loop)
    yield Padded(padded, meanings)


def _grown(program: Program, grown: Mapping[Dimension, Expr]) -> tuple[Program, dict[str, Expr]]:
    """The loops and the temporaries at their new lengths, with copies of the arguments around them,
    and what each stands for.
    """
    stops = {loop: extent for dimension, extent in grown.items() for loop in dimension.loops}
    lengths = {axis: extent for dimension, extent in grown.items() for axis in dimension.axes}
    taken, padded = all_names(program), {}
    meanings: dict[str, Expr] = {}
    before: Body = ()
    after: Body = ()
    for name, buffer in program.buffers.items():
        shape = tuple(lengths.get((name, at), extent) for at, extent in enumerate(buffer.shape))
        if shape != buffer.shape and program.is_temporary(name):
            padded[name] = replace(buffer, shape=shape, real=buffer.shape)
            if buffer.layout and buffer.layout.xla:
                padded[name] = replace(
                    padded[name],
                    layout=trace_layout(buffer.layout.xla, padded[name], buffer.layout.pad_value),
                )
        elif shape != buffer.shape and name in touched(program.body):
            copy = padded[name] = Buffer(
                claim(f"{name}_pad", taken), buffer.dtype, shape, real=buffer.shape
            )
            meanings[copy.name] = any_element(buffer)
            names = [fresh(f"i{at}", global_names(program)) for at in range(len(shape))]
            at, is_written = tuple(map(Var, names)), name in written(program.body)
            inside = all_of(op("<", at[axis], buffer.shape[axis]) for axis in padded_axes(copy))
            fill = Block(
                claim(f"{copy.name}_in", taken) if is_written else copy.name,
                plain_axes(names),
                copy[at],
                select(inside, buffer[at], const(0, buffer.dtype)),
            )
            crop = Block(copy.name, plain_axes(names), buffer[at], copy[at])
            if not is_written or any(needs_initial_value(program, name)):
                before += nest(
                    [For(var, 0, extent, ()) for var, extent in zip(names, shape, strict=True)],
                    (fill,),
                )
            if is_written:
                after += nest(
                    [
                        For(var, 0, extent, ())
                        for var, extent in zip(names, buffer.shape, strict=True)
                    ],
                    (crop,),
                )

    def rule(node: object) -> Load | For | None:
        if isinstance(node, For):
            hints = tuple(
                (padded[name].name if name in padded else name, ahead)
                for name, ahead in node.prefetches
            )
            return replace(node, stop=stops.get(node.id, node.stop), prefetches=hints)
        return (
            replace(node, buffer=padded[node.buffer].name)
            if isinstance(node, Load) and node.buffer in padded
            else None
        )

    temporaries = {buffer.name: buffer for buffer in program.temporaries} | {
        buffer.name: buffer for buffer in padded.values()
    }
    body = (*before, *rewrite(program.body, rule), *after)
    return replace(program, temporaries=tuple(temporaries.values()), body=body), meanings


def _is_neutral(program: Program, block: Block, loop: For) -> bool:
    """Whether a block's terms change nothing past the end of a loop, as it was."""
    beyond = block_facts(program, block).given([op(">=", Var(loop.var), loop.stop)])
    return is_identity(block, value_given(program, block, beyond))


def _reduces_over(program: Program, block: Block, loop: For) -> bool:
    return bool(block.reducer) and (
        not block.over or loop.var in reduction_vars(block, path_to(program, block))
    )


def _with_fills(program: Program, block: Block, loop: For, settled: set[str]) -> Program:
    """Gives a reduction's operands the padding that makes its terms neutral, unless another
    reduction has settled theirs.
    """
    if not _reduces_over(program, block, loop):
        return program
    axes = {
        load: at
        for load in reads(block)
        for at, index in enumerate(substitute(load.indices, block.bindings))
        if index == Var(loop.var)
    }
    if not _is_neutral(program, block, loop):
        fills, (is_neutral,) = choose_fills(block, [axes])
        changes = [
            (load.buffer, at, fills.get(load.buffer, const(0, load.dtype)))
            for load, at in axes.items()
        ]
        changes = [
            (name, at, fill) for name, at, fill in changes if held(program, name, at) != fill
        ]
        if not is_neutral or not all(
            name not in settled and _can_fill(program, name) for name, _, _ in changes
        ):
            return program
        for name, at, fill in changes:
            program = _filled(program, name, [at], fill)
    settled.update(load.buffer for load in axes)
    return program


def _confined(program: Program, block: Block, loop: For) -> Program:
    """Keeps the extra iterations of a loop from changing the real elements that a block writes."""
    axis = next((axis.name for axis in block.axes if axis.value == Var(loop.var)), None)
    if not _reduces_over(program, block, loop) or axis is None:
        return swap(
            program, block, replace(block, where=(*block.where, op("<", Var(loop.var), loop.stop)))
        )
    return (
        program
        if _is_neutral(program, block, loop)
        else swap(program, block, _masked(block, op("<", Var(axis), loop.stop)))
    )


def _masked(block: Block, is_real: Expr) -> Block:
    dtype = block.target.dtype
    return replace(
        block,
        value=select(
            is_real, cast(block.value, dtype), const(identity(block.reducer or "", dtype), dtype)
        ),
    )


def _can_fill(program: Program, name: str) -> bool:
    found = writers(program, name)
    return len(found) == 1 and not found[0].reducer and not found[0].when


def _filled(program: Program, name: str, axes: list[int], fill: Expr) -> Program:
    """A select that is there for this buffer's padding is used again."""
    (block,), value = writers(program, name), writers(program, name)[0].value
    inside = {axis: negate(test) for axis, test in in_padding(program, block.target).items()}
    match value:
        case Op("select", (test, real, old)) if is_const(old) and set(conjuncts(test)) <= set(
            inside.values()
        ):
            axes, value = (
                sorted({*axes, *(axis for axis, one in inside.items() if one in conjuncts(test))}),
                real,
            )
    return swap(
        program,
        block,
        replace(
            block,
            value=select(
                all_of(inside[axis] for axis in axes), cast(value, block.target.dtype), fill
            ),
        ),
    )


@primitive(Padded)
def ensure_padding(program: Program, buffer: Buffer, value: float) -> Proposing[None]:
    """Makes the padding of a temporary that `pad_for_divisibility` grew hold `value`.

    It adds a select only if it holds another.

    A reduction that relied on the old contents gets a select on its term.
    """
    if not buffer.real:
        raise ScheduleError(
            f"{buffer.name} has no padding that is tracked; use pad_for_divisibility, and name the"
            " copy"
        )
    fill = cast(as_expr(value), buffer.dtype)
    if not is_const(fill):
        raise ScheduleError(f"the value must be a number, not {value!r}")
    if not (
        axes := [axis for axis in padded_axes(buffer) if held(program, buffer.name, axis) != fill]
    ):
        return
    if not _can_fill(program, buffer.name):
        raise ScheduleError(
            f"{buffer.name} is not written by one plain store, which could select the value; use"
            " cache_write"
        )
    bounds = touched(
        [
            *((loop.start, loop.stop) for loop in find(program.body, For)),
            *(one.where for one in find(program.body, Block)),
        ]
    )
    for block, load, _ in leaks(program):
        raise ScheduleError(
            f"it is no longer plain that the padding which block {block.name} reads in {load} is"
            " harmless"
        )
    if padded := [name for name in sorted(bounds) if program.buffers[name].real]:
        raise ScheduleError(f"the bounds of a loop read {padded[0]}, which is padded")
    real = {site.name: _clear_of_padding(program, site) for site in sites(program)}
    program = _filled(program, buffer.name, axes, fill)
    while leak := next(
        leaks(program), None
    ):  # there was none, so each of these terms was the identity
        block, load, axis = leak
        program = swap(program, block, _masked(block, negate(in_padding(program, load)[axis])))
    yield Padded(program, real=real)


def _clear_of_padding(program: Program, site: Site) -> list[Expr]:
    """The tests that a block's executions pass if they write no padding and, for a reduction, take
    no term from any.
    """
    *loads, store = site.model.accesses
    tests = []
    for access in (*loads, store) if site.model.block.reducer else (store,):
        guards = () if access is store else list(filter(is_affine, access.guards))
        beyond = in_padding(program, replace(access.load, indices=access.indices)).values()
        tests += [negate(all_of([*guards, test])) for test in beyond if is_affine(test)]
    return tests
