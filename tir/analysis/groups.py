"""Cuts a program into groups of nests, each of which can be treated as a program of its own.

A group's arguments are the buffers that it shares with the rest of the program, cut down to the
part that it uses. So the layers of a network, which read `W[0]`, `W[1]` and so on, are equal
groups, and what is scheduled or compiled for one serves for all.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

from tir.analysis.facts import Facts, context
from tir.ir.arith import Ranges, interval, is_affine, within
from tir.ir.expr import Expr, Load, Scalar, op
from tir.ir.forms import Corners, Form, form_of
from tir.ir.intervals import ANYTHING, Interval
from tir.ir.nodes import Stmt, per_node
from tir.ir.program import Buffer, Program
from tir.ir.renaming import moved
from tir.ir.stmt import Block, Body, For, Unravel
from tir.ir.traversal import find
from tir.ir.tree import buffers_in, ranges_of

Windows: TypeAlias = list[range | None]  # the indices in use on each axis; None is all of them
# Gives the declaration of an argument that starts at the corner of these windows.
Cropping: TypeAlias = Callable[[Buffer, Windows], Buffer]


@dataclass(frozen=True, eq=False)
class Group:
    """Some neighbours among the outermost statements of a program."""

    whole: Program
    span: range
    arguments: tuple[Buffer | Scalar, ...]
    corners: Corners  # where in the whole program's buffers the arguments start
    form: Form

    @property
    def body(self) -> Body:
        return self.whole.body[self.span.start : self.span.stop]

    @property
    def names(self) -> tuple[str, ...]:
        """Of its arguments and temporaries, in an order that equal groups share."""
        return (*(argument.name for argument in self.arguments), *self.form.temporaries)

    @functools.cached_property
    def program(self) -> Program:
        """It knows all that the whole program does of the sizes."""
        temporaries = tuple(self.whole.buffers[name] for name in self.form.temporaries)
        body = moved(self.body, self.corners, -1)
        return Program(self.whole.name, self.arguments, temporaries, context(self.whole), body)


def cut_to_size(buffer: Buffer, windows: Windows) -> Buffer:
    """An argument that is just the windows, so no step can reach outside them."""
    shape = zip(windows, buffer.shape, strict=True)
    return replace(buffer, shape=tuple(len(used) if used else extent for used, extent in shape))


def group_at(
    program: Program, span: range, crop: Cropping | None = None, own: Collection[str] = ()
) -> Group:
    """The group of these statements, which must start and end at `possible_cuts`.

    Its temporaries are those that nothing outside it uses, and those in `own`. With no `crop`, its
    arguments are whole buffers.
    """
    body, lives = program.body[span.start : span.stop], lifetimes(program)

    def is_shared(name: str) -> bool:
        lives_inside = lives[name][0] in span and lives[name][-1] in span
        return not program.is_temporary(name) or not (lives_inside or name in own)

    shared = dict.fromkeys(name for stmt in body for name in buffers_in(stmt) if is_shared(name))
    used = _intervals(body, shared) if crop else {}
    arguments: list[Buffer | Scalar] = []
    corners = {}
    for name in shared:
        buffer = replace(program.buffers[name], data=b"")
        windows = _windows(buffer, used.get(name))
        if crop and any(windows):
            buffer = crop(buffer, windows)
            corners[name] = tuple(window.start if window else None for window in windows)
        arguments.append(buffer)
    arguments += dict.fromkeys(find(body, Scalar))
    form = form_of(body, arguments, program.buffers, corners)
    return Group(program, span, tuple(arguments), corners, form)


def equal_groups(groups: Iterable[Group]) -> list[list[Group]]:
    """The groups, sorted into lists of those with one form."""
    by_form: dict[Hashable, list[Group]] = {}
    for group in groups:
        by_form.setdefault(group.form.key, []).append(group)
    return list(by_form.values())


@per_node
def lifetimes(program: Program) -> Mapping[str, range]:
    """For each buffer in use, the outermost statements from its first use to its last."""
    first: dict[str, int] = {}
    last: dict[str, int] = {}
    for at, stmt in enumerate(program.body):
        for name in buffers_in(stmt):
            first.setdefault(name, at)
            last[name] = at
    return {name: range(first[name], last[name] + 1) for name in first}


@per_node
def possible_cuts(program: Program) -> list[int]:
    """The places between outermost statements, and at both ends, at which a group may start or end.

    Each temporary that lives across such a place could as well be an argument.
    """
    is_size = functools.cache(functools.partial(_is_never_negative, Facts.of(program)))
    changes = [0] * (len(program.body) + 1)  # in the number of temporaries that forbid a cut
    for name, life in lifetimes(program).items():
        if len(life) > 1 and program.is_temporary(name):
            buffer = program.buffers[name]
            # The shape of an argument would be a promise that none of its extents is negative.
            if not _is_plain(buffer) or not all(map(is_size, buffer.shape)):
                changes[life.start + 1] += 1
                changes[life.stop] -= 1
    return [at for at, count in enumerate(itertools.accumulate(changes)) if not count]


def _is_plain(buffer: Buffer) -> bool:
    """Whether it is stored row by row in ordinary memory, with no padding."""
    return buffer == Buffer(buffer.name, buffer.dtype, buffer.shape)


def _is_never_negative(facts: Facts, extent: Expr) -> bool:
    return facts.proves(op(">=", extent, 0))


def _windows(buffer: Buffer, used: list[Interval] | None) -> Windows:
    """An axis gets a window if all indices on it are surely within a part of it."""
    if used is None or not _is_plain(buffer):
        return [None] * len(buffer.shape)
    windows: Windows = []
    for (least, greatest), extent in zip(used, buffer.shape, strict=True):
        is_inside = isinstance(extent, int) and 0 <= least <= greatest < extent
        is_part = is_inside and greatest - least + 1 != extent
        windows.append(range(least, greatest + 1) if is_part else None)
    return windows


def _intervals(body: Body, names: Collection[str]) -> dict[str, list[Interval]]:
    """Bounds on the indices of these buffers, on each axis."""
    found: dict[str, list[Interval]] = {}
    for load, ranges in _loads(body, {}):
        if load.buffer in names:
            own = [interval(one, ranges) if is_affine(one) else ANYTHING for one in load.indices]
            both = zip(own, found.get(load.buffer, own), strict=True)
            found[load.buffer] = [(min(a[0], b[0]), max(a[1], b[1])) for a, b in both]
    return found


def _loads(body: Iterable[Stmt], ranges: Ranges) -> Iterator[tuple[Load, Ranges]]:
    """Every access, with the ranges of the variables that it may use."""
    for stmt in body:
        if isinstance(stmt, For | Unravel):
            yield from ((load, ranges) for load in find(ranges_of(stmt), Load))
            inner = ranges
            for var, start, stop in ranges_of(stmt):
                inner = within(inner, var, start, stop)
            yield from _loads(stmt.body, inner)
        elif isinstance(stmt, Block):
            axes = {axis.name: interval(axis.value, ranges) for axis in stmt.axes}
            yield from ((load, ranges) for load in find((stmt.axes, stmt.where), Load))
            yield from ((load, axes) for load in find((stmt.target, stmt.value, stmt.when), Load))
