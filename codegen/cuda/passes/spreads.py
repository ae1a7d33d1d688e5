"""Decides which temporaries are held in fragments.

They are the operands that intrinsics want so, and the local ones that are used in step with those.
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
    """The dimensions of a buffer that run along a fragment's rows and columns.

    Cut into fragments, they go last, before the register. A buffer with just the first has a value
    for each row, of which every thread that holds a part of the row has a copy.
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
    """The fragment that a store uses, and the loops along its rows and its columns.

    There is no loop along the columns if the store uses only values of whole rows.
    """
    held = [load for load in find(store, Load) if load.buffer in spreads]
    if not held:
        return None
    load = max(held, key=lambda load: len(spreads[load.buffer].axes))
    spread = spreads[load.buffer]
    bounded = [loop for loop in loops if loop.start == 0 and math.isfinite(interval(loop.stop)[1])]
    own = []
    for axis in spread.axes:
        along = [loop for loop in bounded if stride(load.indices[axis], loop.var) == 1]
        if not along:
            return None
        own.append(along[0])
    return (spread.fragment, own) if len({loop.var for loop in own}) == len(own) else None


def spread_of(load: Load, fragment: Fragment, own: Sequence[For]) -> Spread | None:
    """The spread under which each thread holds what it accesses in these loops, if there is one."""
    strides = [_strides(load, loop.var) for loop in own]
    if len(strides) == 1 or not strides[-1]:  # it has one value for each row
        if not fragment.row_threads:
            return None
        strides = strides[:1]
    axes = tuple(axis for by_axis in strides for axis in by_axis)
    are_units = all(list(by_axis.values()) == [1] for by_axis in strides)
    return Spread(fragment, axes) if are_units and len(set(axes)) == len(axes) else None


def _strides(load: Load, var: str) -> dict[int, int | None]:
    """For each dimension whose index depends on a variable, its step. None is an uneven one."""
    steps = enumerate(stride(index, var) for index in load.indices)
    return {axis: step for axis, step in steps if step != 0}


def find_spreads(program: Program, excluded: Collection[str]) -> dict[str, Spread]:
    """The spreads of the intrinsics' operands, and of the local temporaries that follow from those.

    The `excluded` temporaries get none, unless they are operands.
    """
    spreads = _of_operands(program)
    operands = {load.buffer for call in find(program.body, Call) for load in call.operands.values()}
    local = {name for name, buffer in allocated(program.body).items() if buffer.scope == "local"}
    candidates = local - operands - set(excluded)
    nests = list(filter(None, map(perfect_nest, find(program.body, For))))

    def implied(rank: int) -> dict[str, Spread]:
        """New spreads, from the nests that have `rank` loops along a fragment."""
        found = {}
        for loops, store in nests:
            along = loops_along(store, loops, spreads)
            if not along or len(along[1]) != rank:
                continue
            for load in find(store, Load):
                is_open = load.buffer in candidates and load.buffer not in spreads
                if is_open and (spread := spread_of(load, *along)):
                    found[load.buffer] = spread
        return found

    # Nests over whole tiles come first: in a nest over rows, a tile looks like many row values.
    while new := implied(2) or implied(1):
        spreads |= new
    return spreads


def _of_operands(program: Program) -> dict[str, Spread]:
    spreads: dict[str, Spread] = {}
    uses = [
        (call, role, load, intrinsic_named(call.intrinsic).operand(role))
        for call in find(program.body, Call)
        for role, load in call.operands.items()
    ]
    for call, role, load, needs in uses:
        if not needs.fragment:
            continue
        axes = _tile_axes(call, role)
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


def _tile_axes(call: Call, role: str) -> tuple[int, ...]:
    """The dimensions of an operand that stand for those in the description, in their order."""
    loads = find(intrinsic_named(call.intrinsic).block, Load)
    described = next(load for load in loads if load.buffer == role)
    return tuple(
        axis
        for var in described.indices
        for axis, index in enumerate(call.operands[role].indices)
        if stride(index, f"{var} (tile)") == 1
    )
