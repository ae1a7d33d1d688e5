"""Which temporaries are held in fragments: those that intrinsics want so, and the local ones that
are used in step with them.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from tir.codegen.nodes import Call, Store, allocated
from tir.errors import TargetLimit
from tir.ir.arith import interval, linear, simplify, stride
from tir.ir.expr import Expr, Load
from tir.ir.nodes import Stmt
from tir.ir.program import Program
from tir.ir.stmt import For
from tir.ir.traversal import find
from tir.targets.intrinsic import Fragment
from tir.targets.registry import intrinsic_named


class Misfit(TargetLimit):
    """A use that these buffers cannot have if they are held in fragments."""

    def __init__(self, message: str, buffers: Collection[str] = ()) -> None:
        super().__init__(message)
        self.buffers = set(buffers)


@dataclass(frozen=True)
class Spread:
    """The dimensions of a buffer along a fragment's rows and columns.

    Cut into fragments, they go last, before the register.

    A buffer with just the first has a value for each row, of which every thread that holds a part
    of the row has a copy.
    """

    fragment: Fragment
    axes: tuple[int, ...]

    @property
    def registers(self) -> int:
        return self.fragment.registers if len(self.axes) == 2 else 2

    def others(self, items: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return tuple(item for axis, item in enumerate(items) if axis not in self.axes)

    def element(self, load: Load, corner: tuple[Expr, ...], register: Expr) -> Load:
        """A register of the fragment that starts at `corner`."""
        tiles = []
        for axis, extent in zip(self.axes, self.fragment.shape, strict=False):
            form = linear(corner[axis])
            if any(factor % extent for factor in (form.constant, *form.terms.values())):
                fault = (
                    f"{load.buffer} is held in fragments of {self.fragment.shape}, but an access"
                    " starts inside one"
                )
                raise Misfit(fault, [load.buffer])
            tiles.append(simplify(corner[axis] // extent))
        return replace(load, indices=(*self.others(corner), *tiles, register))


def perfect_nest(stmt: Stmt) -> tuple[list[For], Store] | None:
    """The loops and the store, if a statement is nothing else."""
    loops = []
    while isinstance(stmt, For) and len(stmt.body) == 1 and not stmt.axis:
        loops.append(stmt)
        stmt = stmt.body[0]
    return (loops, stmt) if loops and type(stmt) is Store else None


def loops_along(
    store: Store, loops: list[For], spreads: Mapping[str, Spread]
) -> tuple[Fragment, list[For]] | None:
    """The fragments that a store uses, the loop along their rows, and unless it uses only whole
    rows, that along the columns.
    """
    held = [load for load in find(store, Load) if load.buffer in spreads]
    if (load := max(held, key=lambda load: len(spreads[load.buffer].axes), default=None)) is None:
        return None
    spread = spreads[load.buffer]
    fitting = [loop for loop in loops if loop.start == 0 and math.isfinite(interval(loop.stop)[1])]
    own = [
        loop
        for axis in spread.axes
        for loop in [one for one in fitting if stride(load.indices[axis], one.var) == 1][:1]
    ]
    return (spread.fragment, own) if len({loop.var for loop in own}) == len(spread.axes) else None


def spread_of(load: Load, fragment: Fragment, own: Sequence[For]) -> Spread | None:
    """How a buffer must be spread for each thread to hold what it accesses in these loops, if there
    is a way.
    """
    steps = [
        {
            axis: step
            for axis, one in enumerate(load.indices)
            if (step := stride(one, loop.var)) != 0
        }
        for loop in own
    ]
    if not steps[-1] or len(steps) == 1:
        steps = steps[:1] * bool(fragment.row_threads)
    axes = tuple(axis for step in steps for axis in step)
    is_plain = all(list(step.values()) == [1] for step in steps) and len(set(axes)) == len(axes)
    return Spread(fragment, axes) if axes and is_plain else None


def find_spreads(program: Program, excluded: Collection[str]) -> dict[str, Spread]:
    """Those of the intrinsics' operands, and of as many local temporaries as follow from them, but
    for the `excluded`.
    """
    spreads = _of_operands(program)
    local = {
        name for name, buffer in allocated(program.body).items() if buffer.scope == "local"
    } - set(excluded)
    local -= {
        load.buffer for call in find(program.body, Call) for load in (call.target, *call.sources)
    }
    nests = list(filter(None, map(perfect_nest, find(program.body, For))))

    def more(rank: int) -> dict[str, Spread]:
        return {
            load.buffer: spread
            for loops, store in nests
            if (along := loops_along(store, loops, spreads)) and len(along[1]) == rank
            for load in find(store, Load)
            if load.buffer in local - spreads.keys() and (spread := spread_of(load, *along))
        }

    while new := more(2) or more(
        1
    ):  # beside a value for each row, a whole tile would pass for many of those
        spreads |= new
    return spreads


def _of_operands(program: Program) -> dict[str, Spread]:
    spreads: dict[str, Spread] = {}
    uses = [
        (call, role, load, intrinsic_named(call.intrinsic).operand(role))
        for call in find(program.body, Call)
        for role, load in zip(call.roles, (call.target, *call.sources), strict=True)
    ]
    for call, role, load, needs in uses:
        if needs.fragment:
            own = next(
                one
                for one in find(intrinsic_named(call.intrinsic).block, Load)
                if one.buffer == role
            )
            axes = tuple(
                axis
                for index in own.indices
                for axis, mine in enumerate(load.indices)
                if stride(mine, f"{index} (tile)") == 1
            )
            if load.buffer in program.buffers or len(axes) != 2:
                raise TargetLimit(
                    f"{call.intrinsic} needs {load.buffer} in registers: a temporary with no"
                    " layout; see cache_read"
                )
            spread = Spread(needs.fragment, axes[::-1] if needs.transposed else axes)
            if spreads.setdefault(load.buffer, spread) != spread:
                raise TargetLimit(
                    f"two intrinsics want {load.buffer} spread over their threads in different ways"
                )
    for call, _, load, needs in uses:
        if load.buffer in spreads and not needs.fragment:
            raise TargetLimit(
                f"{call.intrinsic} needs {load.buffer} in memory, and another intrinsic needs it in"
                " registers"
            )
    return spreads
