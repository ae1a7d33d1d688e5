"""Copies around a block, as `cache_read`, `cache_write`, `rfactor` and `pad_einsum` make them."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from tir.analysis.bounds import out_of_bounds
from tir.analysis.order import staging_depth
from tir.analysis.regions import Region, writes_once
from tir.analysis.sites import element_vars, site_of
from tir.analysis.structure import malformation
from tir.analysis.unravel import visible_vars
from tir.ir.expr import Expr, Load, Var
from tir.ir.inits import init_name, init_of
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Axis, Block, Body, plain_axes
from tir.ir.traversal import rewrite, variables
from tir.ir.tree import all_names, claim, global_names, nest, path_to, reads, swap, touched, written
from tir.schedule.gate import Counterexample
from tir.schedule.primitives.nests import Cover, with_temporaries

T = TypeVar("T")
Indices: TypeAlias = tuple[Expr, ...]


class PadStages(NamedTuple, Generic[T]):
    """The blocks that `pad_einsum` or `reindex` made."""

    reads: list[T]  # the copies in
    write: T | None  # the copy out, or None if the output needs none


def reads_own_target(block: Block) -> bool:
    """Whether a block reads the buffer that it writes, other than through its reducer."""
    return block.target.buffer in touched(reads(block))


def first_writer(block: Block) -> str:
    """The name of the site that first writes a block's elements: its init, if it has one."""
    return init_name(block.name) if block.over else block.name


def reduced_axes(block: Block) -> tuple[str, ...]:
    """The axes that a reduction runs over. Those of an update are the ones its target lacks."""
    target_axes = variables(block.target)
    return block.over or tuple(axis for axis in block.bindings if axis not in target_axes)


def as_whole_reduction(program: Program, block: Block, depth: int) -> Block | None:
    """An update as a reduction with an init, if that can stand inside its first `depth` loops."""
    whole = replace(block, over=reduced_axes(block))
    if not block.reducer or not whole.over or reads_own_target(block):
        return None
    trial, path = swap(program, block, whole), path_to(program, block)
    if malformation(trial):
        return None
    init_depth, _, _ = init_of(whole, path)
    if init_depth < depth or out_of_bounds(trial, block.name):
        return None
    outer = visible_vars(path[:depth])
    return whole if writes_once(trial, init_name(block.name), len(outer)) else None


class FreshStart(NamedTuple):
    """How a block can write a new buffer in place of its own."""

    block: Block  # the form that it takes
    reducer: str | None  # by which the new buffer is combined into the old, or None for a store
    needs_old_values: bool  # whether the new buffer must start as a copy of the old


def fresh_start(program: Program, block: Block, depth: int) -> FreshStart:
    """For copies that stand inside the block's first `depth` loops."""
    first = site_of(program, first_writer(block)).model.accesses[-1]
    if first.kind == "write" and first.exact and not reads_own_target(block):
        return FreshStart(block, None, needs_old_values=False)
    whole = None if block.over else as_whole_reduction(program, block, depth)
    if whole is not None:
        return FreshStart(whole, block.reducer, needs_old_values=False)
    return FreshStart(block, None, needs_old_values=True)


def any_element(buffer: Buffer) -> Load:
    """What the element at `element_vars` of a plain copy stands for."""
    return buffer[tuple(map(Var, element_vars(len(buffer.shape))))]


def redirected(
    block: Block, change: Callable[[Load], Expr | None], target: Load | None = None
) -> Block:
    """A block with its reads changed and, if one is given, with another target."""
    if target is None:
        target = block.target
    return replace(
        block,
        target=replace(target, indices=rewrite(target.indices, change, Load)),
        value=rewrite(block.value, change, Load),
        when=rewrite(block.when, change, Load),
    )


class Staging:
    """Copies that run before and after one block, as far outside its loops as dependences allow.

    Make buffers with `buffer` and blocks with `copy`, put those in `before` and `after`, and
    `finish`.
    """

    def __init__(
        self,
        program: Program,
        block: Block,
        loads: Collection[str],
        stores: bool,
        own: bool,
        limit: int | None = None,
    ) -> None:
        """The copies read `loads` early and, if `stores`, write the result late.

        With `own`, the block's dependences on itself count too. At most `limit` loops stay around
        the copies.
        """
        self.program, self.block, self.path = program, block, path_to(program, block)
        self.depth, reason = staging_depth(program, block, self.path, loads, stores, own)
        if block.over and stores:  # the init writes the new buffer too
            init_depth, _, _ = init_of(block, self.path)
            limit = init_depth if limit is None else min(init_depth, limit)
        if limit is not None and self.depth > limit:
            loop = visible_vars(self.path[limit:])[0]
            raise Counterexample(
                f"the copies must stand outside loop {loop}, but inside it, {reason}"
            )
        self.outer = visible_vars(self.path[: self.depth])
        self.taken = all_names(program)
        self.buffers: list[Buffer] = []
        self.before: Body = ()
        self.after: Body = ()

    def buffer(
        self, name: str, like: Buffer, scope: str = "global", shape: Indices | None = None
    ) -> Buffer:
        """A new temporary with the type of another buffer and, unless one is given, its shape."""
        if shape is None:
            shape = like.shape
        buffer = Buffer(claim(name, self.taken), like.dtype, shape, scope)
        self.buffers.append(buffer)
        return buffer

    def copy(
        self,
        name: str,
        of: Buffer,
        region: Region,
        make: Callable[[Indices], tuple[Load, Expr]],
        reducer: str | None = None,
    ) -> Body:
        """A nest over a region of `of`. `make` gives its target and value for each element."""
        axis_names = dict(zip(region.names, self._axis_names(of), strict=True))
        cover = Cover(self.program, self.path[: self.depth], keep_unit_loops=True)
        for var, axis in axis_names.items():
            cover.add(var, axis, region.window(var))
        cover.restrict(region)
        target, value = make(tuple(map(Var, axis_names.values())))

        # An outer loop tells the copy's instances apart only if the buffer changes in the nest, or
        # the value depends on that loop.
        changes = of.name in written(self.path[:1])
        outer = [var for var in self.outer if changes or var in variables((target, value))]
        own_axes = [Axis(axis, cover.values[var]) for var, axis in axis_names.items()]
        axes = (*plain_axes(outer), *own_axes)
        block = Block(name, axes, target, value, reducer, where=tuple(cover.guards))
        return nest(cover.loops, (block,))

    def _axis_names(self, buffer: Buffer) -> list[str]:
        """Names for the dimensions of a buffer, taken from the block's first access to it."""
        accesses = (self.block.target, *reads(self.block))
        first = next(load for load in accesses if load.buffer == buffer.name)
        taken = global_names(self.program) | {*self.outer, *(new.name for new in self.buffers)}
        return [
            claim(index.name if isinstance(index, Var) else f"ax{at}", taken)
            for at, index in enumerate(first.indices)
        ]

    def finish(self, changed: Block, loops: Callable[[Body], Body] = lambda body: body) -> Program:
        """The program with the copies in place and the block changed.

        `loops` may change the nest between the copies.
        """
        anchor = (*self.path, self.block)[self.depth]
        middle = loops(swap((anchor,), self.block, changed))
        program = swap(self.program, anchor, (*self.before, *middle, *self.after))
        return with_temporaries(program, *self.buffers)
