"""Keeps temporaries in fragments, and runs each store that uses one on the threads that hold it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from tir.codegen.cuda.nodes import LANE, Shuffle
from tir.codegen.cuda.passes.spreads import (
    Misfit,
    Spread,
    find_spreads,
    loops_along,
    perfect_nest,
    spread_of,
)
from tir.codegen.nodes import Alloc, Call, If, Let, Store, lowered_names, with_children
from tir.ir.arith import ceil_div, interval, simplify
from tir.ir.expr import Expr, Load, Var, const, op
from tir.ir.nodes import Stmt
from tir.ir.operators import identity
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Body, For
from tir.ir.traversal import find, rebuild, rewrite, variables
from tir.ir.tree import claim, nest, substitute, touched
from tir.targets.intrinsic import Fragment
from tir.targets.registry import intrinsic_named

MOST_REGISTERS = 1024


def spread_fragments(program: Program, is_independent: Callable[[For], bool]) -> Program:
    """A local temporary stays in memory if it has a use that fragments do not allow."""
    excluded: set[str] = set()
    while True:
        spreads = find_spreads(program, excluded)
        spreader = _Spreader(program, spreads, is_independent)
        try:
            return replace(program, body=rebuild(program.body, spreader.visit))
        except Misfit as misfit:
            excluded |= misfit.buffers
            if find_spreads(program, excluded) == spreads:
                raise


class _Spreader:
    """A thread is a `lane` of its fragment, and its registers come in `pair`s of two `half`s.

    The pairs alternate between the two rows of which the thread holds a part.
    """

    def __init__(
        self, program: Program, spreads: Mapping[str, Spread], is_independent: Callable[[For], bool]
    ) -> None:
        self.spreads, self.is_independent = spreads, is_independent
        self.taken = lowered_names(program)
        self.lane = claim("lane", self.taken)
        self.pair = claim("pair", self.taken)
        self.half = claim("half", self.taken)

    def held(self, root: object) -> set[str]:
        """The buffers in use here that are held in fragments."""
        return touched(root) & self.spreads.keys()

    def visit(self, stmt: Stmt) -> Stmt:
        if not self.held(stmt):
            return stmt
        if isinstance(stmt, Call):
            return self.call(stmt)
        if spread := self.spread_nest(stmt):
            return spread
        if held := self.held(_outside_body(stmt)):
            raise Misfit(
                f"{min(held)} is held in fragments, so a block that uses it needs loops of its own"
                " over their rows and columns",
                held,
            )
        new = with_children(stmt, self.visit)
        if isinstance(new, Alloc):
            return replace(new, buffers=tuple(self.stored(one, new.body) for one in new.buffers))
        if isinstance(new, For) and new.kind == "serial":
            registers = [load for load in find(new, Load) if load.buffer in self.spreads]
            if new.var in variables(registers):  # a register's index must be constant
                return replace(new, kind="unrolled")
        return new

    def stored(self, buffer: Buffer, body: Body) -> Buffer:
        if spread := self.spreads.get(buffer.name):
            return replace(buffer, shape=_shape(buffer, body, spread), scope="fragment")
        return buffer

    def call(self, stmt: Call) -> Stmt:
        def first_register(load: Load) -> Load | None:
            if load.buffer not in self.spreads:
                return None
            corner = simplify(substitute(load.indices, {name: 0 for name, _ in stmt.tile}))
            return self.spreads[load.buffer].element(load, corner, 0)

        threads = intrinsic_named(stmt.intrinsic).threads
        return For(self.lane, 0, threads, (rewrite(stmt, first_register, Load),), LANE)

    def spread_nest(self, stmt: Stmt) -> Stmt | None:
        """It is None unless this is a nest of one store, whose first loop runs along a fragment."""
        if not (found := perfect_nest(stmt)):
            return None
        loops, store = found
        if not (along := loops_along(store, loops, self.spreads)):
            return None
        fragment, own = along
        names = {loop.var for loop in own}
        in_bounds = variables([(loop.start, loop.stop) for loop in loops])
        if loops[0].var not in names or names & in_bounds:
            return None
        return self.spread(store, loops, fragment, own)

    def spread(self, store: Store, loops: list[For], fragment: Fragment, own: list[For]) -> Stmt:
        """`own` are the loops along the rows and perhaps the columns.

        They become loops over whole fragments, around loops over a thread's registers.
        """
        held, lane, pair = self.held(store), Var(self.lane), Var(self.pair)
        if not all(map(self.is_independent, own)):
            raise Misfit(
                f"{min(held)} is spread over threads, but the iterations of a loop over it depend"
                " on each other",
                held,
            )
        inner, register = self.register_loops(fragment, has_columns=len(own) == 2)

        # By each loop's variable: its value at a fragment's corner, and at the thread's element.
        corner, place, tiles = {}, {}, {}
        offsets = fragment.element(lane, register)
        for loop, extent, offset in zip(own, fragment.shape, offsets, strict=False):
            corner[loop.var] = Var(loop.var) * extent
            place[loop.var] = corner[loop.var] + offset
            count = ceil_div(int(interval(loop.stop)[1]), extent)
            tiles[loop.var] = replace(loop, stop=count, kind="unrolled")
            if loop.stop != count * extent:  # it ends inside a fragment
                store = replace(store, guards=(op("<", Var(loop.var), loop.stop), *store.guards))

        def in_registers(node: Any) -> Any:
            if isinstance(node, Var):
                return place.get(node.name, node)
            if not isinstance(node, Load) or node.buffer not in self.spreads:
                return rebuild(node, in_registers)
            spread = self.spreads[node.buffer]
            if spread != spread_of(node, fragment, own):
                names = " and ".join(sorted(held))
                raise Misfit(
                    f"one block uses elements of {names} that different threads hold", held
                )
            start = simplify(substitute(node.indices, corner))
            return spread.element(node, start, register if len(spread.axes) == 2 else pair % 2)

        target = self.spreads.get(store.target.buffer)
        if len(own) == 1 and not target:  # one of a row's threads is enough
            store = replace(store, guards=(op("==", lane % fragment.row_threads, 0), *store.guards))
        new = simplify(in_registers(store), {loop.var: (0, int(loop.stop) - 1) for loop in inner})

        outer = [tiles.get(loop.var, loop) for loop in loops]
        if target and len(target.axes) < len(own):  # all columns of a row store to one element
            name = store.target.buffer
            if not store.reducer or name in touched((store.value, store.guards)):
                raise Misfit(f"the threads of a row would store different values to {name}", held)
            columns = tiles[own[1].var]
            outer = [loop for loop in outer if loop is not columns]
            body = nest(outer, self.along_rows(new, [columns, *inner], fragment))
        else:
            body = nest([*outer, *inner], (new,))
        return For(self.lane, 0, fragment.threads, body, LANE)

    def register_loops(self, fragment: Fragment, has_columns: bool) -> tuple[list[For], Expr]:
        """Loops over a thread's registers, or over the first in each row, and their index."""
        first = Var(self.pair) * 2
        if not has_columns:
            return [For(self.pair, 0, 2, (), "unrolled")], first
        pairs = For(self.pair, 0, fragment.registers // 2, (), "unrolled")
        return [pairs, For(self.half, 0, 2, (), "vectorized")], first + Var(self.half)

    def along_rows(self, update: Store, loops: list[For], fragment: Fragment) -> Body:
        """Each thread reduces its part of its two rows.

        Shuffles then give all threads of a row the total.
        """
        assert update.reducer is not None
        dtype, pair = update.target.dtype, Var(self.pair)
        part = Buffer(claim(f"{update.target.buffer}_part", self.taken), dtype, (2,), "fragment")
        # All threads must shuffle, so only the guards that they share hold for the whole of this.
        varying = {self.lane, *(loop.var for loop in loops)}
        guards = tuple(test for test in update.guards if not variables(test) & varying)

        start = Store(part[pair], const(identity(update.reducer, dtype), dtype), None, guards)
        terms = nest(loops, (replace(update, target=part[pair % 2]),))
        shuffles = [
            Shuffle(part[pair], part[pair], update.reducer, guards, distance=1 << bit)
            for bit in range(fragment.row_threads.bit_length() - 1)
        ]
        if guards != update.guards:  # a row may have no terms, and then its target may not exist
            guards += (op("!=", part[pair], start.value),)
        end = replace(update, value=part[pair], guards=guards)

        rows = For(self.pair, 0, 2, (), "unrolled")
        body = replace(rows, body=(start,)), *terms, replace(rows, body=(*shuffles, end))
        return (Alloc((part,), body),)


def _outside_body(stmt: Stmt) -> object:
    """The part of a statement that may use buffers, other than its body."""
    match stmt:
        case Store():
            return stmt
        case Let(value=head) | If(test=head):
            return head
    return ()


def _shape(buffer: Buffer, body: Body, spread: Spread) -> tuple[Expr, ...]:
    """That of one thread's part of a buffer."""
    sides = zip(spread.axes, spread.fragment.shape, strict=False)
    tiles = [ceil_div(buffer.shape[axis], extent) for axis, extent in sides]
    shape = (*spread.others(buffer.shape), *tiles, spread.registers)
    registers = math.prod(one if isinstance(one, int) else MOST_REGISTERS for one in shape)
    crosses_threads = any(loop.axis and buffer.name in touched(loop) for loop in find(body, For))
    if registers > MOST_REGISTERS or crosses_threads:
        raise Misfit(
            f"{buffer.name} must fit in the registers of one warp or warpgroup; move its blocks"
            " inside that loop",
            [buffer.name],
        )
    return shape
