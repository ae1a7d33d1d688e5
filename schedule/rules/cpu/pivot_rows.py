"""For a matrix that each step updates from its own pivot row and column, as in all shortest paths.

The steps cannot be tiled as they stand, as a later one overwrites the pivots of an earlier one.
With copies of a few pivot rows and columns, all other elements take those steps in registers.
"""

from typing import NamedTuple

from tir.ir.arith import simplify
from tir.ir.expr import Expr, Var
from tir.ir.program import IndexMap
from tir.ir.stmt import Block, For
from tir.ir.traversal import find
from tir.schedule.estimates import likely, vector_lanes
from tir.schedule.rules.cpu.loops import vectorize_blocks
from tir.schedule.rules.cpu.threads import share_among_threads
from tir.schedule.rules.nests import as_function, blocks_in, handle, is_fixed, one_proof_budget
from tir.schedule.schedule import Schedule
from tir.schedule.strides import accesses
from tir.targets.target import Target

STEPS = 8  # that an element takes at once, or a vector's lanes if those are more


def schedule(sch: Schedule, cpu: Target, nest: For) -> None:
    (block, *others), loops = find(nest, Block), list(find(nest, For))
    if others or block.when or len(loops) != 3 or any(loop.start != 0 for loop in loops):
        return
    step, row, column = (Var(loop.var) for loop in loops)
    result, *sources = accesses(block)
    matrix = sch.program.buffers[result.buffer]
    if result.indices != (row, column) or {matrix[step, column], matrix[row, step]} - {*sources}:
        return
    row_bytes = likely(loops[2].extent) * matrix.dtype.bytes
    if row_bytes * likely(loops[1].extent) <= 2 * cpu.cache_bytes[0]:
        return

    default = max(STEPS, vector_lanes(cpu, matrix.dtype))
    count = sch.sample_categorical([4, STEPS, 16], default=default, name=f"{block.name}.steps")
    with one_proof_budget(nest):
        _Spans(sch, nest, count).apply(cpu, block.name)


class _Sides(NamedTuple):
    """A block, cut along one loop. `in_turn` has the pivots' own part between the two copies."""

    in_turn: tuple[str, str, str]
    outside: tuple[str, str]


class _Spans:
    def __init__(self, sch: Schedule, nest: For, count: int) -> None:
        self.sch, self.count = sch, count
        self.spans, self.steps = sch.split(handle(nest), [None, count])
        self.times: dict[str, IndexMap] = {}

    def apply(self, cpu: Target, name: str) -> None:
        sch = self.sch
        rows = self._cut(name, depth=2)
        for at, one in enumerate(rows.in_turn):
            span, step, *inner = self._loops(one)
            self._time(one, span, 0, step, at, *inner)
        halves = [self._cut(one, depth=3) for one in rows.outside]
        for half, columns in enumerate(halves, 1):
            for at, one in enumerate(columns.in_turn):
                span, step, row, *inner = self._loops(one)
                self._time(one, span, half, row, 0, step, at, *inner)
            for at, one in enumerate(columns.outside, 1):
                span, step, row, column = self._loops(one)
                self._time(one, span, half, row, at, column, step)
        sch.reschedule(self.times)

        vectorize_blocks(sch, cpu, rows.in_turn)
        for columns in halves:
            for one in columns.outside:
                *_, along, steps = sch.get_loops(one)
                if not is_fixed(sch, steps):  # the last span may be short
                    once, steps = sch.split(steps, [None, self.count])
                    sch.reorder(once, along)
                sch.unroll(steps)
                sch.vectorize(along)
            if cpu.threads > 1:
                share_among_threads(sch, cpu, sch.get(sch.get_loops(one)[1]), depth=1)

    def _cut(self, name: str, depth: int) -> _Sides:
        """Along a block's loop at this depth. The parts beside the pivots read copies of them."""
        sch, loops = self.sch, self.sch.get_loops(name)
        sizes = [as_function(Var(self.spans.name) * self.count), self.count, None]
        parts = sch.loop_partition(loops[depth], sizes)
        early, pivots, late = (blocks_in(sch.get(part))[0] for part in parts)
        copies = []
        for one in (early, late):
            own = sch.get_loops(one)
            (copy,) = sch.precompute(one, own[depth - 1], *own[depth + 1 :])
            for loop in own[1:depth]:
                sch.privatize(copy.name, loop)
            copies.append(copy.name)
        return _Sides((copies[0], pivots, copies[1]), (early, late))

    def _time(self, name: str, *entries: Expr) -> None:
        padded = (*entries, *[0] * (7 - len(entries)))
        self.times[name] = IndexMap(tuple(self.sch.get(name).bindings), padded)

    def _loops(self, name: str) -> list[Expr]:
        """The values of a block's loops, in its axes."""
        axes = {value: Var(axis) for axis, value in self.sch.get(name).bindings.items()}
        span, step, *inner = (Var(loop.name) for loop in self.sch.get_loops(name))
        if (whole := axes.get(simplify(span * self.count + step))) is None:
            return [axes[one] for one in (span, step, *inner)]
        return [whole // self.count, whole % self.count, *(axes[one] for one in inner)]
