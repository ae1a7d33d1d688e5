"""Primitives that pad dimensions through a whole program, and set what that padding holds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tir.analysis.dataflow import is_private
from tir.analysis.dimensions import Dimension, dimension_of
from tir.analysis.facts import Facts
from tir.analysis.fills import (
    block_facts,
    constant_value,
    fill_of,
    in_padding,
    leaks,
    padded_axes,
    writers,
)
from tir.analysis.folding import is_identity
from tir.analysis.initial_values import needs_initial_value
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
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Block, Body, For, plain_axes
from tir.ir.traversal import find, rewrite
from tir.ir.tree import (
    all_names,
    block_named,
    claim,
    fresh,
    global_names,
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
from tir.schedule.primitives.nests import grid, guarded, read_by_bounds
from tir.schedule.primitives.reductions import with_masked_term
from tir.schedule.primitives.stages import any_element
from tir.schedule.proposals import Padded


@primitive(Padded)
def pad_for_divisibility(program: Program, factors: Mapping[Any, int]) -> Proposing[None]:
    """Rounds dimensions up to multiples of their factors, wherever they flow.

    A key is a size, or a buffer's name and an axis; all are given in one step. Each argument is
    padded once, into `<name>_pad`, and each output cropped once. A reduction along a padded
    dimension gets neutral terms: from the fills, if they reach it; else from a select where an
    operand is computed; else from a select on the term.

        for i in range(7): T[i] = abs(A[i])
        S[()] = tir.sum(T[k] for k in range(7))
            =>  for i in range(8): A_pad[i] = A[i] if i < 7 else 0
                for i in range(8): T[i] = abs(A_pad[i])
                S[()] = tir.sum(T[k] for k in range(8))
    """
    grown = _new_extents(program, factors)
    padded, meanings = _grown(program, grown)
    loop_ids = {loop_id for dimension in grown for loop_id in dimension.loops}
    overwriting = list(_overwriting_blocks(program, loop_ids))
    # A later fill may undo an earlier one's work, so the selects on terms come after all fills.
    settled: set[str] = set()
    for name, loop in overwriting:
        padded = _with_neutral_fills(padded, block_named(padded, name), loop, settled)
    for name, loop in overwriting:
        padded = _confined(padded, block_named(padded, name), loop)
    yield Padded(padded, meanings)


def _new_extents(program: Program, factors: Any) -> dict[Dimension, Expr]:
    """The rounded extent of each dimension that needs it. A step's dict comes as its pairs."""
    is_dict = isinstance(factors, tuple) and all(
        isinstance(pair, tuple) and len(pair) == 2 for pair in factors
    )
    if not is_dict:
        raise ScheduleError(
            f'the factors are a dict, such as {{"N": 8, ("A", 1): 16}}, not {factors!r}'
        )
    if any(buffer.real for buffer in program.temporaries):
        raise ScheduleError("the program is padded already; give all dimensions in one step")
    grown: dict[Dimension, Expr] = {}
    for key, given in factors:
        dimension, factor = dimension_of(program, key), whole_number(given, "a factor")
        if any(dimension.axes & other.axes for other in grown):
            raise ScheduleError(f"{key!r} names a dimension that an earlier key does too")
        if not Facts.of(program).proves(op("==", dimension.extent % factor, 0)):
            grown[dimension] = simplify(ceil_div(dimension.extent, factor) * factor)
    return grown


def _overwriting_blocks(program: Program, loop_ids: set[int]) -> Iterator[tuple[str, For]]:
    """Each block, with each loop that grows, whose extra iterations would write real elements."""
    for block, path in paths(program.body):
        if not isinstance(block, Block):
            continue
        indices = substitute(block.target.indices, block.bindings)
        for loop in path:
            if isinstance(loop, For) and loop.id in loop_ids and Var(loop.var) not in indices:
                if not is_private(program, block.target.buffer, loop.id):
                    yield block.name, loop


def _grown(program: Program, grown: Mapping[Dimension, Expr]) -> tuple[Program, dict[str, Expr]]:
    """The program with longer loops and temporaries, and with padded copies of its arguments.

    It also gives what each copy stands for.
    """
    stops = {loop: extent for dimension, extent in grown.items() for loop in dimension.loops}
    lengths = {axis: extent for dimension, extent in grown.items() for axis in dimension.axes}
    taken = all_names(program)
    padded: dict[str, Buffer] = {}  # by the name of the buffer that each replaces
    meanings: dict[str, Expr] = {}
    before: Body = ()
    after: Body = ()
    for name, buffer in program.buffers.items():
        shape = tuple(lengths.get((name, at), extent) for at, extent in enumerate(buffer.shape))
        if shape == buffer.shape:
            continue
        if program.is_temporary(name):
            padded[name] = _resized(buffer, shape)
        elif name in touched(program.body):
            copy = Buffer(claim(f"{name}_pad", taken), buffer.dtype, shape, real=buffer.shape)
            padded[name], meanings[copy.name] = copy, any_element(buffer)
            copy_in, copy_out = _argument_copies(program, buffer, copy, taken)
            before += copy_in
            after += copy_out

    def new_name(buffer: str) -> str:
        return padded[buffer].name if buffer in padded else buffer

    def rule(node: object) -> Load | For | None:
        if isinstance(node, For):
            prefetches = tuple((new_name(buffer), ahead) for buffer, ahead in node.prefetches)
            return replace(node, stop=stops.get(node.id, node.stop), prefetches=prefetches)
        if isinstance(node, Load) and node.buffer in padded:
            return replace(node, buffer=new_name(node.buffer))
        return None

    temporaries = {buffer.name: buffer for buffer in (*program.temporaries, *padded.values())}
    body = (*before, *rewrite(program.body, rule), *after)
    return replace(program, temporaries=tuple(temporaries.values()), body=body), meanings


def _resized(temporary: Buffer, shape: tuple[Expr, ...]) -> Buffer:
    resized = replace(temporary, shape=shape, real=temporary.shape)
    layout = temporary.layout
    if layout and layout.xla:  # its index map was made for the old shape
        return replace(resized, layout=trace_layout(layout.xla, resized, layout.pad_value))
    return resized


def _argument_copies(
    program: Program, argument: Buffer, copy: Buffer, taken: set[str]
) -> tuple[Body, Body]:
    """The nests that fill an argument's padded copy and that crop it back, each if it is needed."""
    names = [fresh(f"i{axis}", global_names(program)) for axis in range(len(copy.shape))]
    axes, at = plain_axes(names), tuple(map(Var, names))
    is_real = all_of(op("<", at[axis], argument.shape[axis]) for axis in padded_axes(copy))
    filled = select(is_real, argument[at], const(0, argument.dtype))
    if argument.name not in written(program.body):
        return grid(names, copy.shape, Block(copy.name, axes, copy[at], filled)), ()

    fill = Block(claim(f"{copy.name}_in", taken), axes, copy[at], filled)
    crop = Block(copy.name, axes, argument[at], copy[at])
    needs_old_values = any(needs_initial_value(program, argument.name))
    copy_in = grid(names, copy.shape, fill) if needs_old_values else ()
    return copy_in, grid(names, argument.shape, crop)


def _is_neutral(program: Program, block: Block, loop: For) -> bool:
    """Whether a block's terms change nothing past the old end of a loop."""
    beyond = block_facts(program, block).given([op(">=", Var(loop.var), loop.stop)])
    return is_identity(block, constant_value(program, block, beyond))


def _reduces_over(program: Program, block: Block, loop: For) -> bool:
    if not block.reducer:
        return False
    return not block.over or loop.var in reduction_vars(block, path_to(program, block))


def _with_neutral_fills(program: Program, block: Block, loop: For, settled: set[str]) -> Program:
    """Gives a reduction's operands the padding that makes its extra terms neutral, if any does.

    The fills of the `settled` buffers serve other reductions, and stay. This one's are added.
    """
    if not _reduces_over(program, block, loop):
        return program
    padded_axis = {
        load: axis
        for load in reads(block)
        for axis, index in enumerate(substitute(load.indices, block.bindings))
        if index == Var(loop.var)
    }
    if not _is_neutral(program, block, loop):
        fills, (is_neutral,) = choose_fills(block, [padded_axis])
        if not is_neutral:
            return program
        changes = []
        for load, axis in padded_axis.items():
            fill = fills.get(load.buffer, const(0, load.dtype))
            if fill_of(program, load.buffer, axis) != fill:
                if load.buffer in settled or not _can_fill(program, load.buffer):
                    return program
                changes.append((load.buffer, axis, fill))
        for name, axis, fill in changes:
            program = _filled(program, name, [axis], fill)
    settled.update(load.buffer for load in padded_axis)
    return program


def _confined(program: Program, block: Block, loop: For) -> Program:
    """Keeps the extra iterations of a loop from changing the real elements that a block writes."""
    axis = next((axis.name for axis in block.axes if axis.value == Var(loop.var)), None)
    if axis is None or not _reduces_over(program, block, loop):
        return swap(program, block, guarded(block, op("<", Var(loop.var), loop.stop)))
    if _is_neutral(program, block, loop):
        return program
    return swap(program, block, with_masked_term(block, op("<", Var(axis), loop.stop)))


def _can_fill(program: Program, buffer: str) -> bool:
    """Whether one plain store writes a buffer, so that a select there decides its padding."""
    blocks = writers(program, buffer)
    return len(blocks) == 1 and not blocks[0].reducer and not blocks[0].when


def _filled(program: Program, buffer: str, axes: Sequence[int], fill: Expr) -> Program:
    """A buffer's writer stores `fill` in the padding along these axes."""
    (block,) = writers(program, buffer)
    is_real = {axis: negate(test) for axis, test in in_padding(program, block.target).items()}
    value = block.value
    match value:
        case Op("select", (test, real_value, old_fill)) if is_const(old_fill):
            old_tests = set(conjuncts(test))
            if old_tests <= set(is_real.values()):  # it is there for the padding, and is replaced
                old_axes = [axis for axis, one in is_real.items() if one in old_tests]
                axes, value = sorted({*axes, *old_axes}), real_value
    inside = all_of(is_real[axis] for axis in axes)
    selected = select(inside, cast(value, block.target.dtype), fill)
    return swap(program, block, replace(block, value=selected))


@primitive(Padded)
def ensure_padding(program: Program, buffer: Buffer, value: float) -> Proposing[None]:
    """Makes the padding of a temporary that `pad_for_divisibility` grew hold `value`.

    If it may hold another, the buffer's one plain store gets a select. A reduction that relied on
    the old contents then gets a select on its term.

        T[i] = A_pad[i] * 2    =>    T[i] = A_pad[i] * 2 if i < 7 else value
    """
    if not buffer.real:
        raise ScheduleError(
            f"{buffer.name} has no padding that is tracked; use pad_for_divisibility, and name the"
            " copy"
        )
    fill = cast(as_expr(value), buffer.dtype)
    if not is_const(fill):
        raise ScheduleError(f"the value must be a number, not {value!r}")
    axes = [axis for axis in padded_axes(buffer) if fill_of(program, buffer.name, axis) != fill]
    if not axes:
        return
    if not _can_fill(program, buffer.name):
        raise ScheduleError(
            f"{buffer.name} is not written by one plain store, which could select the value; use"
            " cache_write"
        )
    _require_harmless_padding(program)
    real = {site.name: _clear_of_padding(program, site) for site in sites(program)}
    program = _filled(program, buffer.name, axes, fill)
    # There was no leak before, so each term that leaks now was the identity.
    while leak := next(leaks(program), None):
        is_real = negate(in_padding(program, leak.load)[leak.axis])
        program = swap(program, leak.block, with_masked_term(leak.block, is_real))
    yield Padded(program, real=real)


def _require_harmless_padding(program: Program) -> None:
    if leak := next(leaks(program), None):
        raise ScheduleError(
            f"it is no longer plain that the padding which block {leak.block.name} reads in"
            f" {leak.load} is harmless"
        )
    read_by_guards = touched([block.where for block in find(program.body, Block)])
    for name in sorted(read_by_bounds(program.body) | read_by_guards):
        if program.buffers[name].real:
            raise ScheduleError(f"the bounds of a loop read {name}, which is padded")


def _clear_of_padding(program: Program, site: Site) -> list[Expr]:
    """The tests that an execution passes if it writes no padding, and takes no term from any."""
    *loads, store = site.model.accesses
    accesses = (*loads, store) if site.model.block.reducer else (store,)
    tests = []
    for access in accesses:
        guards = [] if access is store else list(filter(is_affine, access.guards))
        element = replace(access.load, indices=access.indices)
        for beyond in filter(is_affine, in_padding(program, element).values()):
            tests.append(negate(all_of([*guards, beyond])))
    return tests
