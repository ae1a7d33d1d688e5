"""Primitives that give one iteration of a loop a small buffer, which is indexed by inner loops."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tir.analysis.contraction import operands_following
from tir.analysis.facts import Facts
from tir.analysis.folding import identity_term
from tir.analysis.sites import element_vars, guarded_loads, site_of
from tir.errors import ScheduleError
from tir.ir.arith import at_least_zero, in_range, is_affine, linear, simplify, slack
from tir.ir.expr import Expr, Load, Op, Var, all_of, const, dtype_of, select
from tir.ir.program import Buffer, Program
from tir.ir.stack import recursive
from tir.ir.stmt import Axis, Block, Body, For, plain_axes
from tir.ir.traversal import find, rewrite, variables
from tir.ir.tree import (
    all_names,
    block_named,
    bound_by,
    claim,
    copies,
    global_names,
    hull,
    nest,
    path_to,
    substitute,
    swap,
)
from tir.schedule.gate import Proposing, primitive
from tir.schedule.primitives.nests import (
    clamped,
    is_among,
    position_of,
    require_around,
    with_temporaries,
)
from tir.schedule.proposals import Copied
from tir.text.draft import of_sizes


@primitive(Copied)
def precompute(
    program: Program, block: Block, at: For, *loops: For, whole_tiles: bool = False
) -> Proposing[list[Block]]:
    """Computes an operand of a block once in each iteration of `at`, and returns the new blocks.

    Each largest part of the block's value that, inside `at`, follows just some of these `loops`
    gets a temporary `<buffer>_tile`, with a dimension for each loop in the order given. So this
    packs an operand with its arithmetic. The loops must count from 0 to a constant or a size, and
    their copies keep their kinds. With `whole_tiles`, those that are unrolled or vectorized run
    whole, and store 0 where the block does not run. Refused if an input changes in between.

        for i, j in tir.grid(4, 8):              for j in range(8): B_tile[j] = 2 * B[j]
            C[i, j] = A[i] + 2 * B[j]      =>    for i, j in tir.grid(4, 8):
                                                     C[i, j] = A[i] + B_tile[j]
    """
    tile = _Tile(program, block, at, loops)
    others = set(bound_by(tile.inner)) - set(tile.vars)
    parts = operands_following(block, set(tile.vars), others)
    if not parts:
        raise ScheduleError(f"no operand of block {block.name} follows just these loops")

    where = tile.guards([one.var for one in loops if one.kind == "serial" or not whole_tiles])
    elements: dict[Expr, Load] = {}
    before: Body = ()
    for part in parts:
        buffer = tile.buffer(f"{next(find(part, Load)).buffer}_tile", part)
        elements[part] = tile.element_in_block(buffer)
        is_real = tile.needed(tile.in_bounds(part, tile.guards(tile.vars)), given=where)
        value = select(all_of(is_real), tile.in_loops(part), const(0, buffer.dtype))
        before += tile.copy(buffer.name, tile.element(buffer), value, where)
    changed = replace(block, axes=tile.axes, value=_replaced(block.value, elements))
    program = yield tile.proposal(before, changed, ())
    return [block_named(program, element.buffer) for element in elements.values()]


@recursive
def _replaced(expr: Expr, elements: dict[Expr, Load]) -> Expr:
    """Unlike `rewrite`, it meets a whole before its parts."""
    if expr in elements:
        return elements[expr]
    if not isinstance(expr, Op) or expr.name in ("select", "and", "or"):
        return expr
    return replace(expr, args=tuple(_replaced(arg, elements) for arg in expr.args))


@primitive(Copied)
def accumulate_at(
    program: Program, block: Block, loop: For, *parts: For, whole_tiles: bool = False
) -> Proposing[Block]:
    """Has each iteration of a loop gather an update's terms in a temporary, and add that on.

    The temporary `<buffer>_sums` has a dimension for each inner loop that the target follows, and
    for each of `parts`, whose iterations get partial sums. Those loops must count from 0 to a
    constant or a size, and their copies keep their kinds. The block that adds it on is returned.
    With `whole_tiles`, sums that nothing adds on are computed too, as far as their operands are in
    bounds, which spares guards. Refused if anything in the iteration needs the target's value
    before.

        for k, j in tir.grid(K, 8):          for j in range(8): C_sums[j] = 0
            C[j] += A[k, j]            =>    for k, j in tir.grid(K, 8): C_sums[j] += A[k, j]
                                             for j in range(8): C[j] += C_sums[j]
    """
    if not block.reducer or block.over:
        raise ScheduleError(
            f"block {block.name} must be an update such as `+=`; decompose a reduction first"
        )
    require_around(program, loop, block)
    path, kept = path_to(program, block), variables(substitute(block.target, block.bindings))
    inner = [one for one in path[position_of(loop, path) + 1 :] if isinstance(one, For)]
    tile = _Tile(program, block, loop, [*(one for one in inner if one.var in kept), *parts])
    sums = tile.buffer(f"{block.target.buffer}_sums", block.target)
    element, nothing = tile.element(sums), identity_term(block.reducer, sums.dtype)
    before = tile.copy(claim(f"{sums.name}_init", tile.taken), element, nothing, tile.guards([]))
    target = tile.in_loops(block.target)
    is_real = tile.in_bounds(block.target, tile.guards(tile.vars))
    after = tile.copy(sums.name, target, element, is_real, block.reducer)
    changed = replace(block, axes=tile.axes, target=tile.element_in_block(sums))
    if whole_tiles:
        changed = replace(changed, where=_guards_of_whole_tile(tile))
    program = yield tile.proposal(before, changed, after)
    return block_named(program, sums.name)


def _guards_of_whole_tile(tile: "_Tile") -> tuple[Expr, ...]:
    """The guards that choose terms stay. Of the others, only what keeps loads in bounds does."""
    summed = set(bound_by(tile.inner)) - set(tile.vars)
    on_terms = tile.needed(test for test in tile.tests if variables(test) & summed)
    return tile.in_bounds(tile.block.value, (*tile.guards([]), *on_terms))


class _Tile:
    """Temporaries that live in one iteration of `at`, and whose indices are some inner loops."""

    def __init__(self, program: Program, block: Block, at: For, loops: Sequence[For]) -> None:
        require_around(program, at, block)
        path = path_to(program, block)
        depth = position_of(at, path) + 1
        self.program, self.block, self.at, self.loops = program, block, at, tuple(loops)
        self.outer, self.inner = path[:depth], path[depth:]
        self.vars = [loop.var for loop in loops]
        self._check()
        ranged = [loop for loop in self.inner if isinstance(loop, For) and loop.start == 0]
        self.facts = Facts.of(
            program, (*self.outer, *(one for one in ranged if of_sizes(one.stop)))
        )
        self.tests = [part for test in block.where for part in _inequalities(test)]

        # The block's store speaks of axes alone, so it gets one for each of the loops.
        names = global_names(program) | set(block.bindings)
        self.new_axes = [Axis(claim(var, names), Var(var)) for var in self.vars]
        self.axes = (*block.axes, *self.new_axes)
        self.taken = all_names(program) | names
        self.buffers: list[Buffer] = []
        self.meanings: dict[str, Expr] = {}

    def _check(self) -> None:
        block, path = self.block, (*self.outer, *self.inner)
        is_plain = all(isinstance(loop, For) for loop in path)
        if not is_plain or not site_of(self.program, block.name).model.exact:
            raise ScheduleError(f"the loops of block {block.name} must be affine")
        if block.over:
            raise ScheduleError(f"the init of block {block.name} must be a block of its own")
        if len(set(self.vars)) < len(self.vars):
            raise ScheduleError("a loop is named twice")
        for loop in self.loops:
            if not is_among(loop, self.inner):
                raise ScheduleError(
                    f"loop {loop.var} is not between loop {self.at.var} and block {block.name}"
                )
            if loop.start != 0 or not of_sizes(loop.stop):
                raise ScheduleError(f"loop {loop.var} must count from 0 to a constant or a size")

    def guards(self, names: Sequence[str]) -> tuple[Expr, ...]:
        """What the block's guards imply of the outer loops and of these."""
        others = [loop for loop in self.inner if set(bound_by((loop,))).isdisjoint(names)]
        known = {*bound_by(self.outer), *names}
        implied = []
        for test in self.tests:
            if variables(test) <= known:
                implied.append(test)
            elif (room := slack(test)) is not None:
                most = hull(room, others, greatest=True)
                if most is not None and variables(most) <= known:
                    implied += _inequalities(at_least_zero(most))
        return self.needed(implied)

    def needed(self, tests: Iterable[Expr], given: Iterable[Expr] = ()) -> tuple[Expr, ...]:
        """Those that do not follow from the loops' ranges, from what is given or from the rest."""
        facts, kept = self.facts.given(given), list(dict.fromkeys(tests))
        for test in kept[::-1]:
            if facts.given(other for other in kept if other != test).proves(test):
                kept.remove(test)
        return tuple(kept)

    def in_bounds(self, value: Expr, guards: tuple[Expr, ...]) -> tuple[Expr, ...]:
        """The guards, and what else it takes for a value's unconditional loads to be in bounds."""
        tests: list[Expr] = []
        for load, conditions in guarded_loads(self.in_loops(value)):
            shape = self.program.buffers[load.buffer].shape
            for index, extent in zip(load.indices, shape, strict=True) if not conditions else ():
                tests += filter(is_affine, simplify(in_range(index, 0, extent)))
        return (*guards, *self.needed(tests, given=guards))

    def in_loops(self, expr: Expr) -> Expr:
        return simplify(substitute(expr, self.block.bindings))

    def buffer(self, name: str, meaning: Expr) -> Buffer:
        """Each element stands for a value of `meaning`, which is written in the block's axes."""
        shape = tuple(clamped(loop.stop) for loop in self.loops)
        buffer = Buffer(claim(name, self.taken), dtype_of(meaning), shape, "local")
        indices = dict(zip(self.vars, map(Var, element_vars(len(shape))), strict=True))
        self.buffers.append(buffer)
        self.meanings[buffer.name] = substitute(self.in_loops(meaning), indices)
        return buffer

    def element(self, buffer: Buffer) -> Load:
        return buffer[tuple(map(Var, self.vars))]

    def element_in_block(self, buffer: Buffer) -> Load:
        return buffer[tuple(Var(axis.name) for axis in self.new_axes)]

    def copy(
        self,
        name: str,
        target: Expr,
        value: Expr,
        where: tuple[Expr, ...],
        reducer: str | None = None,
    ) -> Body:
        assert isinstance(target, Load)
        axes = plain_axes([*bound_by(self.outer), *self.vars])
        block = Block(name, axes, target, value, reducer, where=where)
        loops = rewrite(nest(copies(self.loops), (block,)), _without_schedule, For)
        return tuple(loops)

    def proposal(self, before: Body, changed: Block, after: Body) -> Copied:
        anchor = (*self.inner, self.block)[0]
        middle = swap((anchor,), self.block, changed)
        program = swap(self.program, anchor, (*before, *middle, *after))
        return Copied(with_temporaries(program, *self.buffers), self.meanings)


def _inequalities(test: Expr) -> list[Expr]:
    """Tests that hold together just when this does: `i < minimum(a, b)` gives one for each arm."""
    room = slack(test)
    for atom, factor in linear(room).terms.items() if room is not None else ():
        if isinstance(atom, Op) and atom.name == ("minimum" if factor > 0 else "maximum"):
            rest = linear(room).plus(linear(atom), -factor)
            rooms = [rest.plus(linear(arm), factor).expr() for arm in atom.args]
            return [part for one in rooms for part in _inequalities(at_least_zero(one))]
    return [test]


def _without_schedule(loop: For) -> For:
    """What a loop does for the block beyond its kind is no concern of a copy."""
    return replace(loop, prefetches=(), stages=1, intrinsic=None)
