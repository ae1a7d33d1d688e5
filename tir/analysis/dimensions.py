"""Follows one dimension through a program: from a buffer's axis to the loops that run along it, and
on to other buffers.
"""

from dataclasses import dataclass

from tir.analysis.bounds import unproved_accesses
from tir.errors import ProgramError, unknown
from tir.ir.expr import Expr, Load, Size, Var
from tir.ir.program import Program
from tir.ir.stmt import Block, For
from tir.ir.traversal import find, size_names, variables
from tir.ir.tree import paths, substitute

Axis = tuple[str, int]  # of a buffer


@dataclass(frozen=True)
class Dimension:
    extent: Expr
    axes: frozenset[Axis]
    loops: frozenset[int]  # by id

    def axes_of(self, buffer: str) -> list[int]:
        return sorted(axis for name, axis in self.axes if name == buffer)


def dimension_of(program: Program, key: object) -> Dimension:
    """`key` is a size, its name, or a buffer's name and an axis.

    Raises a ProgramError unless the dimension can change length.
    """
    extent, axes = _seeds(program, key)
    uses = []  # each index, and a loop that it depends on
    for block, path in paths(program.body):
        if isinstance(block, Block):
            own = {loop.var: loop for loop in path if isinstance(loop, For)}
            for load in find(
                (substitute((block.target, block.value, block.when), block.bindings), block.where),
                Load,
            ):
                uses += [
                    (block, load, at, own[var])
                    for at, index in enumerate(load.indices)
                    for var in variables(index) & own.keys()
                ]

    def runs_along(load: Load, at: int, loop: For) -> bool:
        return (
            load.indices[at] == Var(loop.var)
            and (loop.start, loop.stop) == (0, extent)
            and program.buffers[load.buffer].shape[at] == extent
        )

    links = [
        ((load.buffer, at), loop.id) for _, load, at, loop in uses if runs_along(load, at, loop)
    ]
    loops: set[int] = set()
    while new := [(axis, loop) for axis, loop in links if (axis in axes) != (loop in loops)]:
        axes, loops = axes | {axis for axis, _ in new}, loops | {loop for _, loop in new}

    for block, load, at, loop in uses:
        if loop.id in loops and not runs_along(load, at, loop):
            raise ProgramError(
                f"loop {loop.var} runs along this dimension, but block {block.name} uses {load},"
                " which does not"
            )
    for loop in (loop for loop in find(program.body, For) if loop.id in loops):
        if inner := next(
            (one for one in find(loop.body, For) if loop.var in variables((one.start, one.stop))),
            None,
        ):
            raise ProgramError(
                f"loop {loop.var} runs along this dimension, but the range of loop {inner.var}"
                " depends on it"
            )
    for name, loads in unproved_accesses(program).items():
        for load in (load for load in loads if any(load.buffer == buffer for buffer, _ in axes)):
            raise ProgramError(
                f"block {name} checks the indices of {load} at run time, so {load.buffer} must keep"
                " its shape"
            )
    return Dimension(extent, frozenset(axes), frozenset(loops))


def _seeds(program: Program, key: object) -> tuple[Expr, set[Axis]]:
    match key:
        case Size(name) | (str() as name):
            axes = {
                (one.name, at)
                for one in program.buffers.values()
                for at, extent in enumerate(one.shape)
                if extent == Size(name)
            }
            if not axes:
                raise ProgramError(
                    unknown("size", name, size_names(program.params))
                    + ' (for a fixed one, give a buffer and an axis: ("A", 1))'
                )
            return Size(name), axes
        case (str(name), int(axis)):
            if name not in program.buffers:
                raise ProgramError(unknown("buffer", name, program.buffers))
            if not -len(shape := program.buffers[name].shape) <= axis < len(shape):
                raise ProgramError(f"{name} has {len(shape)} dimensions, and so no axis {axis}")
            return shape[axis], {(name, axis % len(shape))}
    raise ProgramError(
        'a dimension is a size, such as "N", or a buffer and an axis, such as ("A", 1), not'
        f" {key!r}"
    )
