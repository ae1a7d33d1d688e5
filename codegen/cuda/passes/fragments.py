"""Keeps operands in registers where intrinsics want that, and spreads the stores around them over the same threads."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from tir.arith import ceil_div, interval, linear, simplify, stride
from tir.codegen.cuda.nodes import LANE
from tir.codegen.nodes import Alloc, Call, Let, Store, lowered_names
from tir.errors import BuildError
from tir.expr import Expr, Load, Var, op
from tir.intrinsic import Fragment, intrinsic_named
from tir.stmt import For, Program, Stmt
from tir.tree import claim, find, nest, rebuild, rewrite, substitute, touched, variables

MOST_REGISTERS = 1024


@dataclass(frozen=True)
class _Spread:
    """Two dimensions of a buffer, cut into fragments. They go last, followed by the register."""

    fragment: Fragment
    axes: tuple[int, ...]

    def others(self, items: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return tuple(item for axis, item in enumerate(items) if axis not in self.axes)

    def element(self, load: Load, corner: tuple[Expr, ...], register: Expr) -> Load:
        """A register of the fragment that starts at `corner`."""
        tiles = []
        for axis, extent in zip(self.axes, self.fragment.shape, strict=True):
            form = linear(corner[axis])
            if any(factor % extent for factor in (form.constant, *form.terms.values())):
                raise BuildError(f"{load.buffer} is held in fragments of {self.fragment.shape}, but an access starts inside one")
            tiles.append(simplify(corner[axis] // extent))
        return replace(load, indices=(*self.others(corner), *tiles, register))


def spread_fragments(program: Program, is_independent: Callable[[For], bool]) -> Program:
    spreads, taken = _spreads(program), lowered_names(program)
    lane, pair, half = (claim(name, taken) for name in ("lane", "pair", "half"))

    def call(stmt: Call) -> Stmt:
        def held(load: Load) -> Load | None:
            corner = simplify(substitute(load.indices, dict.fromkeys(dict(stmt.tile), 0)))
            return spreads[load.buffer].element(load, corner, 0) if load.buffer in spreads else None

        threads, stmt = intrinsic_named(stmt.intrinsic).threads, rewrite(stmt, held, Load)
        return For(lane, 0, threads, (stmt,), LANE) if threads > 1 else stmt

    def spread(store: Store, loops: list[For]) -> Stmt | None:
        """The nest, if its outermost loop runs along a row or a column of the fragment, and another along the other."""
        loads = [load for load in find(store, Load) if load.buffer in spreads]
        fragment = spreads[loads[0].buffer].fragment
        along = [_running_along(loads[0].indices[axis], loops) for axis in spreads[loads[0].buffer].axes]
        own = [loop for loop in along if loop]
        names = {loop.var for loop in own}
        if len(names) < 2 or loops[0].var not in names or variables([(loop.start, loop.stop) for loop in loops]) & names:
            return None
        if not all(map(is_independent, own)):
            raise BuildError(
                f"{loads[0].buffer} is spread over threads, but the iterations of a loop over it depend on each other"
            )
        register, corner = (
            Var(pair) * 2 + Var(half),
            {loop.var: Var(loop.var) * extent for loop, extent in zip(own, fragment.shape, strict=True)},
        )
        place = {
            loop.var: corner[loop.var] + offset for loop, offset in zip(own, fragment.element(Var(lane), register), strict=True)
        }

        def moved(node: Any) -> Any:
            if isinstance(node, Load) and (mine := spreads.get(node.buffer)):
                steps = [[stride(index, loop.var) for index in node.indices] for loop in own]
                if mine.fragment != fragment or steps != [
                    [int(at == axis) for at in range(len(node.indices))] for axis in mine.axes
                ]:
                    raise BuildError(
                        f"one block uses elements of {loads[0].buffer} and {node.buffer} that different threads hold"
                    )
                return mine.element(node, simplify(substitute(node.indices, corner)), register)
            return place.get(node.name, node) if isinstance(node, Var) else rebuild(node, moved)

        inner = [
            For(lane, 0, fragment.threads, (), LANE),
            For(pair, 0, fragment.registers // 2, (), "unrolled"),
            For(half, 0, 2, (), "vectorized"),
        ]
        extents = {}
        for loop, extent in zip(own, fragment.shape, strict=True):
            extents[loop.var] = ceil_div(int(interval(loop.stop)[1]), extent)
            if loop.stop != extents[loop.var] * extent:  # it ends inside a fragment
                store = replace(store, guards=(op("<", Var(loop.var), loop.stop), *store.guards))
        outer = [replace(loop, stop=extents[loop.var], kind="unrolled") if loop.var in names else loop for loop in loops]
        return nest([*outer, *inner], (simplify(moved(store), {loop.var: (0, int(loop.stop) - 1) for loop in inner}),))[0]

    def visit(stmt: Stmt) -> Stmt:
        if not touched(stmt) & spreads.keys():
            return stmt
        if isinstance(stmt, Call):
            return call(stmt)
        loops: list[For] = []
        inner = stmt
        while isinstance(inner, For) and len(inner.body) == 1 and not inner.axis:
            loops, inner = [*loops, inner], inner.body[0]
        if loops and type(inner) is Store and (new := spread(inner, loops)):
            return new
        if (
            isinstance(stmt, Store)
            or touched((getattr(stmt, "test", ()), stmt.value if isinstance(stmt, Let) else ())) & spreads.keys()
        ):
            name = min(touched(stmt) & spreads.keys())
            raise BuildError(
                f"{name} is held in fragments, so a block that uses it needs loops of its own over their rows and columns"
            )
        new = rebuild(stmt, lambda child: visit(child) if isinstance(child, Stmt) else child)
        if isinstance(new, Alloc) and (mine := spreads.get(new.buffer.name)):
            return replace(new, buffer=replace(new.buffer, shape=_shape(new, mine), scope="fragment"))
        indexes = isinstance(new, For) and any(load.buffer in spreads and new.var in variables(load) for load in find(new, Load))
        return replace(new, kind="unrolled") if isinstance(new, For) and indexes and new.kind == "serial" else new

    return replace(program, body=rebuild(program.body, visit))


def _running_along(index: Expr, loops: list[For]) -> For | None:
    fitting = (loop for loop in loops if loop.start == 0 and math.isfinite(interval(loop.stop)[1]))
    return next((loop for loop in fitting if stride(index, loop.var) == 1), None)


def _shape(alloc: Alloc, spread: _Spread) -> tuple[Expr, ...]:
    shape, count = alloc.buffer.shape, spread.fragment.registers
    tiles = (ceil_div(shape[axis], extent) for axis, extent in zip(spread.axes, spread.fragment.shape, strict=True))
    shape = (*spread.others(shape), *tiles)
    for extent in shape:
        count *= extent if isinstance(extent, int) else MOST_REGISTERS
    if count > MOST_REGISTERS or any(loop.axis and alloc.buffer.name in touched(loop) for loop in find(alloc, For)):
        raise BuildError(
            f"{alloc.buffer.name} must fit in the registers of one warp or warpgroup; move its blocks inside that loop"
        )
    return (*shape, spread.fragment.registers)


def _spreads(program: Program) -> dict[str, _Spread]:
    spreads: dict[str, _Spread] = {}
    uses = [
        (call, role, load)
        for call in find(program.body, Call)
        for role, load in zip(call.roles, (call.target, *call.sources), strict=True)
    ]
    for call, role, load in uses:
        if fragment := intrinsic_named(call.intrinsic).operand(role).fragment:
            own = next(one for one in find(intrinsic_named(call.intrinsic).block, Load) if one.buffer == role)
            axes = tuple(
                axis for index in own.indices for axis, mine in enumerate(load.indices) if stride(mine, f"{index} (tile)") == 1
            )
            if load.buffer in program.buffers or len(axes) != 2:
                raise BuildError(f"{call.intrinsic} needs {load.buffer} in registers: a temporary with no layout; see cache_read")
            spreads.setdefault(load.buffer, _Spread(fragment, axes))
            if spreads[load.buffer] != _Spread(fragment, axes):
                raise BuildError(f"two intrinsics want {load.buffer} spread over their threads in different ways")
    for call, role, load in uses:
        if load.buffer in spreads and not intrinsic_named(call.intrinsic).operand(role).fragment:
            raise BuildError(f"{call.intrinsic} needs {load.buffer} in memory, and another intrinsic needs it in registers")
    return spreads
