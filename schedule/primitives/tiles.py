"""Primitives that give one iteration of a loop a small buffer, which is indexed by inner loops."""

from collections.abc import Sequence
from dataclasses import replace

from tir.analysis.contraction import operands_following
from tir.analysis.facts import Facts
from tir.analysis.folding import identity_term
from tir.analysis.regions import projection
from tir.analysis.sites import element_vars, site_of
from tir.errors import ScheduleError
from tir.ir.arith import simplify
from tir.ir.expr import Expr, Load, Op, Var, dtype_of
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
def precompute(program: Program, block: Block, at: For, *loops: For) -> Proposing[list[Block]]:
    """Computes an operand of a block once in each iteration of `at`, and returns the new blocks.

    Each largest part of the block's value that, inside `at`, follows just some of these `loops`
    gets a temporary `<buffer>_tile`, with a dimension for each loop in the order given. So this
    packs an operand with its arithmetic. The loops must count from 0 to a constant or a size, and
    their copies keep their kinds. Refused if an input changes in between.

        for i, j in tir.grid(4, 8):              for j in range(8): B_tile[j] = 2 * B[j]
            C[i, j] = A[i] + 2 * B[j]      =>    for i, j in tir.grid(4, 8):
                                                     C[i, j] = A[i] + B_tile[j]
    """
    tile = _Tile(program, block, at, loops)
    others = set(bound_by(tile.inner)) - set(tile.vars)
    parts = operands_following(block, set(tile.vars), others)
    if not parts:
        raise ScheduleError(f"no operand of block {block.name} follows just these loops")

    elements: dict[Expr, Load] = {}
    before: Body = ()
    for part in parts:
        buffer = tile.buffer(f"{next(find(part, Load)).buffer}_tile", part)
        elements[part] = tile.element_in_block(buffer)
        before += tile.copy(buffer.name, tile.element(buffer), tile.in_loops(part))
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
def accumulate_at(program: Program, block: Block, loop: For) -> Proposing[Block]:
    """Has each iteration of a loop gather an update's terms in a temporary, and add that on.

    The temporary `<buffer>_sums` has a dimension for each inner loop that the target follows. Those
    must count from 0 to a constant or a size, and their copies keep their kinds. The block that
    adds it on is returned. Refused if anything in the iteration needs the target's value before.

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
    tile = _Tile(program, block, loop, [one for one in inner if one.var in kept])
    sums = tile.buffer(f"{block.target.buffer}_sums", block.target)
    element, nothing = tile.element(sums), identity_term(block.reducer, sums.dtype)
    before = tile.copy(claim(f"{sums.name}_init", tile.taken), element, nothing, is_whole=True)
    after = tile.copy(sums.name, tile.in_loops(block.target), element, block.reducer)
    changed = replace(block, axes=tile.axes, target=tile.element_in_block(sums))
    program = yield tile.proposal(before, changed, after)
    return block_named(program, sums.name)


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

        model = site_of(program, block.name).model
        region = projection(model, bound_by(self.outer), self.vars)
        self.guards = simplify(region.guards(Facts.of(program, (*self.outer, *loops))))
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
        reducer: str | None = None,
        is_whole: bool = False,
    ) -> Body:
        """A nest over the elements that the block uses or, if it `is_whole`, over all."""
        assert isinstance(target, Load)
        axes = plain_axes([*bound_by(self.outer), *self.vars])
        block = Block(name, axes, target, value, reducer, where=() if is_whole else self.guards)
        loops = rewrite(nest(copies(self.loops), (block,)), _without_schedule, For)
        return tuple(loops)

    def proposal(self, before: Body, changed: Block, after: Body) -> Copied:
        anchor = (*self.inner, self.block)[0]
        middle = swap((anchor,), self.block, changed)
        program = swap(self.program, anchor, (*before, *middle, *after))
        return Copied(with_temporaries(program, *self.buffers), self.meanings)


def _without_schedule(loop: For) -> For:
    """What a loop does for the block beyond its kind is no concern of a copy."""
    return replace(loop, prefetches=(), stages=1, intrinsic=None)
