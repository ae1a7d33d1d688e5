"""Follows one dimension through a program.

It leads from an axis of a buffer to the loops that run along it, and on to other buffers.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tir.analysis.bounds import unproved_accesses
from tir.errors import ProgramError, unknown
from tir.ir.expr import Expr, Load, Size, Var
from tir.ir.program import Program
from tir.ir.stmt import Block, For
from tir.ir.traversal import find, size_names, variables
from tir.ir.tree import paths, substitute

BufferAxis = tuple[str, int]


@dataclass(frozen=True)
class Dimension:
    extent: Expr
    axes: frozenset[BufferAxis]
    loops: frozenset[int]  # by id

    def axes_of(self, buffer: str) -> list[int]:
        return sorted(axis for name, axis in self.axes if name == buffer)


class _Use(NamedTuple):
    """An index of an access, and one loop that it depends on."""

    block: Block
    load: Load
    axis: int
    loop: For


def dimension_of(program: Program, key: object) -> Dimension:
    """`key` is a size, its name, or a buffer's name and an axis.

    Raises a ProgramError unless the dimension can change length.
    """
    extent, axes = _axes_named(program, key)

    def runs_along(use: _Use) -> bool:
        is_whole = (use.loop.start, use.loop.stop) == (0, extent)
        is_as_long = program.buffers[use.load.buffer].shape[use.axis] == extent
        return is_whole and is_as_long and use.load.indices[use.axis] == Var(use.loop.var)

    uses = list(_uses(program))
    links = [((use.load.buffer, use.axis), use.loop.id) for use in uses if runs_along(use)]
    loops: set[int] = set()
    while new := [(axis, loop) for axis, loop in links if (axis in axes) != (loop in loops)]:
        axes |= {axis for axis, _ in new}
        loops |= {loop for _, loop in new}

    for use in uses:
        if use.loop.id in loops and not runs_along(use):
            raise ProgramError(
                f"loop {use.loop.var} runs along this dimension, but block {use.block.name} uses"
                f" {use.load}, which does not"
            )
    dimension = Dimension(extent, frozenset(axes), frozenset(loops))
    _check_nothing_relies_on_length(program, dimension)
    return dimension


def _uses(program: Program) -> Iterator[_Use]:
    for block, path in paths(program.body):
        if not isinstance(block, Block):
            continue
        loops = {loop.var: loop for loop in path if isinstance(loop, For)}
        statement = substitute((block.target, block.value, block.when), block.bindings)
        for load in find((statement, block.where), Load):
            for axis, index in enumerate(load.indices):
                for var in variables(index) & loops.keys():
                    yield _Use(block, load, axis, loops[var])


def _check_nothing_relies_on_length(program: Program, dimension: Dimension) -> None:
    for loop in find(program.body, For):
        if loop.id not in dimension.loops:
            continue
        for inner in find(loop.body, For):
            if loop.var in variables((inner.start, inner.stop)):
                raise ProgramError(
                    f"loop {loop.var} runs along this dimension, but the range of loop {inner.var}"
                    " depends on it"
                )
    for name, loads in unproved_accesses(program).items():
        for load in loads:
            if dimension.axes_of(load.buffer):
                raise ProgramError(
                    f"block {name} checks the indices of {load} at run time, so {load.buffer} must"
                    " keep its shape"
                )


def _axes_named(program: Program, key: object) -> tuple[Expr, set[BufferAxis]]:
    """The extent that a key stands for, and the axes that it names directly."""
    match key:
        case Size(name) | (str() as name):
            axes = {
                (buffer.name, axis)
                for buffer in program.buffers.values()
                for axis, extent in enumerate(buffer.shape)
                if extent == Size(name)
            }
            if not axes:
                advice = 'for a fixed one, give a buffer and an axis: ("A", 1)'
                missing = unknown("size", name, size_names(program.params))
                raise ProgramError(f"{missing} ({advice})")
            return Size(name), axes
        case (str(name), int(axis)):
            if name not in program.buffers:
                raise ProgramError(unknown("buffer", name, program.buffers))
            shape = program.buffers[name].shape
            if not -len(shape) <= axis < len(shape):
                raise ProgramError(f"{name} has {len(shape)} dimensions, and so no axis {axis}")
            return shape[axis], {(name, axis % len(shape))}
    raise ProgramError(
        'a dimension is a size, such as "N", or a buffer and an axis, such as ("A", 1), not'
        f" {key!r}"
    )
