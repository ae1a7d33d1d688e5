"""Any contraction, seen as a batch of matmuls: `result[i, j] = reduce(left[i, k], right[k, j])`."""

from dataclasses import dataclass

from tir.analysis.contraction import Contraction, contraction_of
from tir.errors import ScheduleError
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.steps import isolate, likely_extent, loops_by_axis, runs_along
from tir.schedule.schedule import Schedule
from tir.tree import variables

FEW_ROWS = 16  # up to here, a copy of the other operand costs more than it saves
LEAST_DEPTH = 8  # with fewer terms and no rows to share them, it is a stencil


@dataclass(frozen=True)
class Matmul:
    sch: Schedule
    block: str
    roles: Contraction
    outer: list[LoopHandle]  # the batch
    inner: list[LoopHandle]  # the contracting loops besides k
    loops: tuple[LoopHandle, LoopHandle, LoopHandle]  # i, j and k
    axes: tuple[str | None, str, str]

    @property
    def extents(self) -> tuple[int, int, int]:
        rows, columns, depth = (likely_extent(self.sch, loop) for loop in self.loops)
        return rows, columns, depth

    def pad(self, *tile: int) -> tuple[set[str], str | None]:
        """Rounds i, j and k up. Gives the names of the copies in, and of the crop."""
        stages = self.sch.pad_einsum(
            self.block, [dict(zip(self.axes, tile, strict=True)).get(axis, 1) for axis in self.sch.get(self.block).bindings]
        )
        return {stage.name for stage in stages.reads}, stages.write and stages.write.name

    def current_roles(self) -> Contraction:
        """The roles, with the operands as steps have left them."""
        roles = contraction_of(self.sch.get(self.block))
        if roles is None:
            raise ScheduleError(f"block {self.block} is no longer a contraction")
        return roles if self.axes[1] in roles.right else roles.mirrored()


def as_matmul(sch: Schedule, name: str) -> Matmul | None:
    """Gives a contraction a nest of its own."""
    block, loops = sch.get(name), loops_by_axis(sch, name)
    if (roles := contraction_of(block)) is None or not len(loops) == len(block.axes) == len(sch.get_loops(name)):
        return None

    def longest(axes: tuple[str, ...]) -> str | None:
        return max(reversed(axes), key=lambda axis: likely_extent(sch, loops[axis]), default=None)

    m, n, k = longest(roles.left), longest(roles.right[-1:]), longest(roles.contracting)
    if not n or not k or not roles.left_operands or (not m and likely_extent(sch, loops[k]) < LEAST_DEPTH):
        return None
    if m and likely_extent(sch, loops[n]) <= (FEW_ROWS if runs_along(roles.left_operands[0], m) else 3) < likely_extent(
        sch, loops[m]
    ):
        m, n, roles = n, m, roles.mirrored()  # too few columns to fill a vector: they are the few rows of the transpose
    isolate(sch, name)
    loops = loops_by_axis(sch, name)
    outer = [loop for axis, loop in loops.items() if axis not in (m, n, k) and axis in variables(block.target)]
    inner = [loop for axis, loop in loops.items() if axis not in (m, n, k) and loop not in outer]
    return Matmul(sch, name, roles, outer, inner, (loops[m] if m else sch.add_unit_loop(name), loops[n], loops[k]), (m, n, k))
