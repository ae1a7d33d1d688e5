"""The primitive that orders the instances of a nest by times that the user gives."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from tir.analysis.facts import Facts
from tir.analysis.origins import Origin
from tir.analysis.scanning import Timed, scanned, shared_time
from tir.analysis.sites import Model, site_of
from tir.analysis.unravel import is_piece, visible_vars
from tir.errors import ScheduleError
from tir.ir.arith import is_affine, linear, simplify
from tir.ir.dtypes import index
from tir.ir.expr import Expr, Op, Var, dtype_of, negate
from tir.ir.inits import init_name
from tir.ir.program import IndexMap, Program
from tir.ir.stmt import Block, Body, For, Unravel
from tir.ir.traversal import find, size_names, variables
from tir.ir.tree import (
    Path,
    all_names,
    block_named,
    bound_by,
    claim,
    global_names,
    holding,
    substitute,
    swap,
)
from tir.schedule.arguments import Times
from tir.schedule.gate import Proposing, primitive
from tir.schedule.proposals import Reordered

MOST_COMPARISONS = 4  # in one time; each doubles the copies of its block


class _Time(NamedTuple):
    """Written in a block's axes."""

    entries: tuple[Expr, ...]
    loop_names: tuple[str, ...]

    def inserted(self, at: int, entry: int) -> "_Time":
        entries = (*self.entries[:at], entry, *self.entries[at:])
        return _Time(entries, (*self.loop_names[:at], "step", *self.loop_names[at:]))


@primitive(Reordered)
def reschedule(program: Program, times: Times) -> Proposing[None]:
    """Gives each instance of some blocks a time, and makes loops that run them in that order.

    `times` has a function of each block's axes that gives a tuple: sums of the axes and sizes times
    constants, with `//` and `%` by constants. Times compare as tuples do, and a short one ends in
    zeros. So a constant entry orders statements. A comparison counts as 0 or 1, and gives the block
    a copy for each, `<block>_1` and so on. Refused if two instances share a time, or if two that
    depend on each other change order.

    The blocks must fill neighbouring statements, whose loops and annotations are replaced. A loop
    that also holds other blocks stays, and the times order each of its iterations. A reduction's
    init becomes a block of its own, which runs before the first entry that the reduction uses.

        sch.reschedule({"A": lambda i, j: (i + j, j)})

        for i, j in tir.grid(4, 4):          for i_j in range(7):
            A[i, j] = ...              =>        for j in range(max(0, i_j - 3), min(4, i_j + 1)):
                                                     A[i_j - j, j] = ...
    """
    if not times:
        raise ScheduleError("it takes a time for each block of a nest, and there is none")
    by_name = {name: _checked(program, block_named(program, name), time) for name, time in times}
    path, run = _replaced(program, by_name)
    depth = len(visible_vars(path))
    by_name = _with_inits(program, by_name)
    length = max(len(time.entries) for time in by_name.values())
    parts = [
        part
        for name, time in by_name.items()
        for part in _parts(site_of(program, name).model, depth, time, length)
    ]
    if fault := shared_time(parts):
        raise ScheduleError(fault)

    taken = all_names(program)
    around = global_names(program) | set(bound_by(path))
    facts = Facts.of(program, tuple(loop for loop in path if not is_piece(loop)))
    body, placed = scanned(parts, facts, around, taken)
    origins = {}
    for one in placed:
        name = one.name
        if one.origin not in dict(times):
            name = claim(f"{one.origin.removesuffix(init_name(''))}_init", taken)
            init = block_named(body, one.name)
            body = swap(body, init, replace(init, name=name))
        origins[name] = Origin(one.origin, one.old_loops)
    yield Reordered(_with_run_replaced(program, path, run, body), origins)


def _checked(program: Program, block: Block, time: IndexMap) -> _Time:
    entries = simplify(substitute(time.indices, dict(zip(time.vars, _axes(block), strict=True))))
    for entry in entries:
        is_index_or_test = dtype_of(entry) is index or dtype_of(entry).kind == "b"
        if not is_index_or_test or not is_affine(entry):
            raise ScheduleError(
                f"the time of block {block.name} has the entry `{entry}`, which is not affine:"
                " axes can only be added, compared, and multiplied or divided by constants"
            )
    if stray := set(size_names(entries)) - global_names(program):
        raise ScheduleError(f"a time uses {min(stray)}, which is not a size of this program")
    if stray := variables(entries) - block.bindings.keys():
        raise ScheduleError(f"a time uses {min(stray)}, which is no axis of block {block.name}")
    return _Time(entries, tuple(map(_loop_name, entries)))


def _axes(block: Block) -> list[Expr]:
    return list(map(Var, block.bindings))


def _loop_name(entry: Expr) -> str:
    """As `split` and `fuse` would call a loop over these values."""
    names: list[str] = []
    for term in linear(entry).terms:
        match term:
            case Var(name):
                names.append(name)
            case Op("//" | "%" as operator, (dividend, _)):
                names.append(_loop_name(dividend) + ("o" if operator == "//" else "i"))
            case _:
                names += sorted(variables(term))
    return "_".join(dict.fromkeys(names)) or "step"


def _replaced(program: Program, names: Collection[str]) -> tuple[Path, slice]:
    """The loops that stay, and the statements in the last of those that hold the blocks."""
    path: Path = ()
    body = program.body
    while True:
        contents = [{block.name for block in find(stmt, Block)} for stmt in body]
        places = [at for at, inside in enumerate(contents) if not inside.isdisjoint(names)]
        run = slice(places[0], places[-1] + 1)
        others = set().union(*contents[run]).difference(names)
        if not others:
            break
        if len(places) > 1:
            raise ScheduleError(f"block {min(others)} stands among these, so it needs a time too")
        (loop,) = body[run]
        assert isinstance(loop, For | Unravel)
        path, body = (*path, loop), loop.body
    if path and is_piece(path[-1]):
        raise ScheduleError("a loop around the blocks is part of a fusion of symbolic extents")
    return path, run


def _with_run_replaced(program: Program, path: Path, run: slice, new: Body) -> Program:
    old = path[-1].body if path else program.body
    body = (*old[: run.start], *new, *old[run.stop :])
    if not path:
        return replace(program, body=body)
    return swap(program, path[-1], replace(path[-1], body=body))


def _with_inits(program: Program, times: Mapping[str, _Time]) -> dict[str, _Time]:
    """The times, and one for each implicit init among the statements that are replaced."""
    result = dict(times)
    for block in find(holding(program, *times), Block):
        if block.name not in times or not block.over:
            continue
        entries, names = result[block.name]
        is_summed = [bool(variables(entry) & set(block.over)) for entry in entries]
        first = is_summed.index(True) if any(is_summed) else len(entries)
        kept = [at for at in range(len(entries)) if not is_summed[at]]
        # The axes at its end tell apart instances that only the dropped entries did.
        axes = [axis for axis in block.bindings if axis not in block.over]
        init = _Time(
            (*(entries[at] for at in kept), *map(Var, axes)), (*(names[at] for at in kept), *axes)
        )
        result = {name: _padded(time, first).inserted(first, 1) for name, time in result.items()}
        result[init_name(block.name)] = init.inserted(first, 0)
    return result


def _padded(time: _Time, length: int) -> _Time:
    while len(time.entries) < length:
        time = time.inserted(len(time.entries), 0)
    return time


def _parts(model: Model, depth: int, time: _Time, length: int) -> Iterator[Timed]:
    """One for each outcome of the comparisons in a block's time."""
    own = [bound for loop in model.ranges[depth:] for bound in (loop.start, loop.stop)]
    if not all(map(is_affine, (*own, *model.block.where))):
        raise ScheduleError(
            f"the loops of block {model.block.name} depend on data or are not affine, so they"
            " cannot be derived anew"
        )
    time = _padded(time, length)
    entries = substitute(time.entries, model.block.bindings)
    compared = [at for at, entry in enumerate(entries) if dtype_of(entry) is not index]
    if len(compared) > MOST_COMPARISONS:
        raise ScheduleError(f"a time can have {MOST_COMPARISONS} comparisons at most")
    for outcomes in itertools.product((0, 1), repeat=len(compared)):
        settled, tests = list(entries), []
        for at, outcome in zip(compared, outcomes, strict=True):
            tests.append(entries[at] if outcome else negate(entries[at]))
            settled[at] = outcome
        facts = Facts(model.domain).given(tests)
        if facts.allow(()) or not any(outcomes):
            decided = tuple(_decided(entry, facts) for entry in settled)
            yield Timed(model, depth, tuple(tests), decided, time.loop_names)


def _decided(entry: Expr, facts: Facts) -> Expr:
    """isl is much faster without the arm of a condition that a part never takes."""
    match entry:
        case Op("select", (test, then, _)) if facts.proves(test):
            return _decided(then, facts)
        case Op("select", (test, _, otherwise)) if not facts.allow([test]):
            return _decided(otherwise, facts)
    return entry
