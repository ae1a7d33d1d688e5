"""Any contraction, seen as a batch of matmuls: `result[i, j] = reduce(left[i, k], right[k, j])`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from tir.analysis.contraction import Contraction, contraction_dimensions, contraction_of
from tir.errors import ScheduleError
from tir.ir.expr import Load
from tir.ir.traversal import variables
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.steps import isolate, likely_extent, loops_by_axis, rounded_up, runs_along
from tir.schedule.schedule import Schedule

FEW_ROWS = 16  # up to here, a copy of the other operand costs more than it saves
LEAST_DEPTH = 8  # with fewer terms and no rows to share them, it is a stencil

Value = TypeVar("Value")


@dataclass(frozen=True)
class Matmul:
    sch: Schedule
    block: str
    roles: Contraction
    batch: list[LoopHandle]
    others: tuple[
        list[LoopHandle], list[LoopHandle], list[LoopHandle]
    ]  # that play the parts of i, j and k as well
    loops: tuple[LoopHandle, LoopHandle, LoopHandle]  # i, j and k
    axes: tuple[str | None, str, str]

    @property
    def outer(self) -> list[LoopHandle]:
        """The result's loops besides i and j."""
        return [*self.batch, *self.others[0], *self.others[1]]

    @property
    def extents(self) -> tuple[int, int, int]:
        rows, columns, depth = (likely_extent(self.sch, loop) for loop in self.loops)
        return rows, columns, depth

    @property
    def totals(self) -> tuple[int, int, int]:
        """The extents, with the other loops counted."""
        rows, columns, depth = (
            likely_extent(self.sch, loop, *more)
            for loop, more in zip(self.loops, self.others, strict=True)
        )
        return rows, columns, depth

    def choose(self, what: str, candidates: Iterable[Value], default: Value) -> Value:
        chosen: Value = self.sch.sample_categorical(
            candidates, default=default, name=f"{self.block}.{what}"
        )
        return chosen

    def pad(self, *tile: int) -> tuple[set[str], str | None]:
        """Rounds i, j and k up. Gives the names of the copies in, and of the crop."""
        stages = self.sch.pad_einsum(
            self.block,
            [
                dict(zip(self.axes, tile, strict=True)).get(axis, 1)
                for axis in self.sch.get(self.block).bindings
            ],
        )
        return {stage.name for stage in stages.reads}, stages.write and stages.write.name

    def current_roles(self) -> Contraction:
        """The roles, with the operands as steps have left them."""
        roles = contraction_of(self.sch.get(self.block))
        if roles is None:
            raise ScheduleError(f"block {self.block} is no longer a contraction")
        return roles if self.axes[1] in roles.right else roles.mirrored()


def collapse_short_rows(sch: Schedule, name: str, lanes: int) -> None:
    """Joins the last axes of a result if the very last would leave much of each vector empty.

    Packing absorbs the copies.
    """
    block = sch.get(name)
    if (
        (roles := contraction_of(block)) is None
        or len(roles.right) < 2
        or len(loops := loops_by_axis(sch, name)) < len(block.axes)
    ):
        return
    last, rows = (
        likely_extent(sch, loops[roles.right[-1]]),
        likely_extent(sch, *(loops[axis] for axis in roles.left)),
    )
    runs = [
        run
        for run in contraction_dimensions(sch.program, name).collapsible
        if run[-1] == roles.right[-1]
    ]
    if runs and rows > FEW_ROWS and last < 0.7 * rounded_up(last, lanes):
        with sch.attempt():
            sch.reindex(name, [runs[0]])


def as_matmul(sch: Schedule, name: str) -> Matmul | None:
    """Gives a contraction a nest of its own."""
    block, loops = sch.get(name), loops_by_axis(sch, name)
    if (roles := contraction_of(block)) is None or not len(loops) == len(block.axes) == len(
        sch.get_loops(name)
    ):
        return None

    def best(axes: tuple[str, ...], operands: tuple[Load, ...], least: int) -> str | None:
        """One that runs along memory and is not too short, or else the longest."""
        extents = {axis: likely_extent(sch, loops[axis]) for axis in reversed(axes)}
        along = [
            axis
            for load in operands
            for axis in axes
            if runs_along(load, axis) and extents[axis] >= least
        ]
        return next(iter(along), None) or max(extents, key=extents.__getitem__, default=None)

    m, n = best(roles.left, roles.left_operands, 6), best(roles.right, (block.target,), 4)
    k = best(roles.contracting, (*roles.left_operands, *roles.right_operands), LEAST_DEPTH)
    if (
        not n
        or not k
        or not roles.left_operands
        or (not m and likely_extent(sch, loops[k]) < LEAST_DEPTH)
    ):
        return None
    columns = likely_extent(sch, *(loops[axis] for axis in roles.right))
    if m and columns <= (FEW_ROWS if runs_along(roles.left_operands[0], m) else 3) < likely_extent(
        sch, loops[m]
    ):
        m, n, roles = (
            n,
            m,
            roles.mirrored(),
        )  # too few columns to fill a vector: they are the few rows of the transpose
    isolate(sch, name)
    loops = loops_by_axis(sch, name)
    summed = [axis for axis in loops if axis not in variables(block.target)]
    batch = [
        loop for axis, loop in loops.items() if axis not in (*roles.left, *roles.right, *summed)
    ]
    rows, across, terms = (
        [loops[axis] for axis in axes if axis not in (m, n, k)]
        for axes in (roles.left, roles.right, summed)
    )
    return Matmul(
        sch,
        name,
        roles,
        batch,
        (rows, across, terms),
        (loops[m] if m else sch.add_unit_loop(name), loops[n], loops[k]),
        (m, n, k),
    )
