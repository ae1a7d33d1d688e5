"""Keeps temporaries in fragments, and spreads the stores that use them over the threads that hold
them.
"""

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
from tir.codegen.nodes import Alloc, Call, Let, Store, lowered_names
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
    """A local temporary that turns out to have a use that fragments do not allow stays in
    memory.
    """
    excluded: set[str] = set()
    while True:
        spreads = find_spreads(program, excluded)
        try:
            return replace(
                program,
                body=rebuild(program.body, _Spreader(program, spreads, is_independent).visit),
            )
        except Misfit as misfit:
            if find_spreads(program, excluded := excluded | misfit.buffers) == spreads:
                raise


class _Spreader:
    def __init__(
        self, program: Program, spreads: Mapping[str, Spread], is_independent: Callable[[For], bool]
    ) -> None:
        self.spreads, self.is_independent, self.taken = (
            spreads,
            is_independent,
            lowered_names(program),
        )
        self.lane, self.pair, self.half = (
            claim(name, self.taken) for name in ("lane", "pair", "half")
        )

    def held(self, root: object) -> set[str]:
        return touched(root) & self.spreads.keys()

    def visit(self, stmt: Stmt) -> Stmt:
        if not self.held(stmt):
            return stmt
        if isinstance(stmt, Call):
            return self.call(stmt)
        if (found := perfect_nest(stmt)) and (
            along := loops_along(found[1], found[0], self.spreads)
        ):
            (loops, store), names = found, {loop.var for loop in along[1]}
            if (
                loops[0].var in names
                and not variables([(loop.start, loop.stop) for loop in loops]) & names
            ):
                return self.spread(store, loops, *along)
        if held := self.held(
            stmt
            if isinstance(stmt, Store)
            else stmt.value
            if isinstance(stmt, Let)
            else getattr(stmt, "test", ())
        ):
            raise Misfit(
                f"{min(held)} is held in fragments, so a block that uses it needs loops of its own"
                " over their rows and columns",
                held,
            )
        new = rebuild(stmt, lambda child: self.visit(child) if isinstance(child, Stmt) else child)
        if isinstance(new, Alloc):
            buffers = list(new.buffers)
            for at, buffer in enumerate(buffers):
                if spread := self.spreads.get(buffer.name):
                    shape = _shape(buffer, new.body, spread)
                    buffers[at] = replace(buffer, shape=shape, scope="fragment")
            return replace(new, buffers=tuple(buffers))
        if isinstance(new, For) and new.kind == "serial":
            if any(
                load.buffer in self.spreads and new.var in variables(load)
                for load in find(new, Load)
            ):
                return replace(new, kind="unrolled")
        return new

    def call(self, stmt: Call) -> Stmt:
        def first_register(load: Load) -> Load | None:
            corner = simplify(substitute(load.indices, dict.fromkeys(dict(stmt.tile), 0)))
            return (
                self.spreads[load.buffer].element(load, corner, 0)
                if load.buffer in self.spreads
                else None
            )

        return For(
            self.lane,
            0,
            intrinsic_named(stmt.intrinsic).threads,
            (rewrite(stmt, first_register, Load),),
            LANE,
        )

    def spread(self, store: Store, loops: list[For], fragment: Fragment, own: list[For]) -> Stmt:
        """`own` are the loops along the rows and perhaps the columns.

        They become loops over whole fragments.
        """
        held, lane, pair = self.held(store), Var(self.lane), Var(self.pair)
        if not all(map(self.is_independent, own)):
            raise Misfit(
                f"{min(held)} is spread over threads, but the iterations of a loop over it depend"
                " on each other",
                held,
            )
        inner = [
            For(self.pair, 0, fragment.registers // 2, (), "unrolled"),
            For(self.half, 0, 2, (), "vectorized"),
        ]
        register = pair * 2 + Var(self.half)
        if len(own) == 1:
            inner, register = [replace(inner[0], stop=2)], pair * 2
        corner, place, tiles = {}, {}, {}
        for loop, extent, offset in zip(
            own, fragment.shape, fragment.element(lane, register), strict=False
        ):
            corner[loop.var], place[loop.var] = (
                Var(loop.var) * extent,
                Var(loop.var) * extent + offset,
            )
            tiles[loop.var] = replace(
                loop, stop=ceil_div(int(interval(loop.stop)[1]), extent), kind="unrolled"
            )
            if loop.stop != tiles[loop.var].stop * extent:  # it ends inside a fragment
                store = replace(store, guards=(op("<", Var(loop.var), loop.stop), *store.guards))

        def moved(node: Any) -> Any:
            if isinstance(node, Load) and (mine := self.spreads.get(node.buffer)):
                if mine != spread_of(node, fragment, own):
                    raise Misfit(
                        f"one block uses elements of {' and '.join(sorted(held))} that different"
                        " threads hold",
                        held,
                    )
                return mine.element(
                    node,
                    simplify(substitute(node.indices, corner)),
                    register if mine.axes[1:] else pair % 2,
                )
            return place.get(node.name, node) if isinstance(node, Var) else rebuild(node, moved)

        target, outer = (
            self.spreads.get(store.target.buffer),
            [tiles.get(loop.var, loop) for loop in loops],
        )
        if len(own) == 1 and not target:  # one of a row's threads is enough
            store = replace(store, guards=(op("==", lane % fragment.row_threads, 0), *store.guards))
        new = simplify(moved(store), {loop.var: (0, int(loop.stop) - 1) for loop in inner})
        if target and len(target.axes) < len(own):
            if not store.reducer or store.target.buffer in touched((store.value, store.guards)):
                raise Misfit(
                    f"the threads of a row would store different values to {store.target.buffer}",
                    held,
                )
            columns = tiles[own[1].var]
            body = nest(
                [loop for loop in outer if loop is not columns],
                self.along_rows(new, [columns, *inner], fragment),
            )
        else:
            body = nest([*outer, *inner], (new,))
        return For(self.lane, 0, fragment.threads, body, LANE)

    def along_rows(self, update: Store, loops: list[For], fragment: Fragment) -> Body:
        """Each thread reduces its part of its two rows.

        Shuffles then give all threads of a row the total.
        """
        assert update.reducer is not None
        dtype, pair = update.target.dtype, Var(self.pair)
        part = Buffer(claim(f"{update.target.buffer}_part", self.taken), dtype, (2,), "fragment")
        # All threads must shuffle, so only the guards that they share hold for the whole of this.
        guards = tuple(
            test
            for test in update.guards
            if not variables(test) & {self.lane, *(loop.var for loop in loops)}
        )
        start = Store(part[pair], const(identity(update.reducer, dtype), dtype), None, guards)
        distances = [1 << bit for bit in range(fragment.row_threads.bit_length() - 1)]
        shuffles = (
            Shuffle(part[pair], part[pair], update.reducer, guards, distance=distance)
            for distance in distances
        )
        has_terms = (op("!=", part[pair], start.value),) * (
            guards != update.guards
        )  # with none, the target may not exist
        end = replace(update, value=part[pair], guards=(*guards, *has_terms))
        rows = For(self.pair, 0, 2, (), "unrolled")
        terms = nest(loops, (replace(update, target=part[pair % 2]),))
        return (
            Alloc(
                (part,),
                (replace(rows, body=(start,)), *terms, replace(rows, body=(*shuffles, end))),
            ),
        )


def _shape(buffer: Buffer, body: Body, spread: Spread) -> tuple[Expr, ...]:
    name, shape, count = buffer.name, buffer.shape, spread.registers
    tiles = (
        ceil_div(shape[axis], extent)
        for axis, extent in zip(spread.axes, spread.fragment.shape, strict=False)
    )
    shape = (*spread.others(shape), *tiles)
    for extent in shape:
        count *= extent if isinstance(extent, int) else MOST_REGISTERS
    if count > MOST_REGISTERS or any(
        loop.axis and name in touched(loop) for loop in find(body, For)
    ):
        raise Misfit(
            f"{name} must fit in the registers of one warp or warpgroup; move its blocks inside"
            " that loop",
            [name],
        )
    return (*shape, spread.registers)
