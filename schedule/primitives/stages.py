"""Copies around a block: the machinery of `cache_read`, `cache_write` and `pad_einsum`."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

from tir.analysis.bounds import out_of_bounds
from tir.analysis.order import staging_depth
from tir.analysis.promises import malformation
from tir.analysis.regions import Region, writes_once
from tir.analysis.sites import element_vars, site_of
from tir.analysis.unravel import visible_vars
from tir.ir.expr import Expr, Load, Var
from tir.ir.inits import init_name, init_of
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Axis, Block, Body, plain_axes
from tir.ir.traversal import find, rewrite, variables
from tir.ir.tree import all_names, claim, global_names, nest, path_to, reads, swap, written
from tir.schedule.gate import Counterexample
from tir.schedule.primitives.nests import Cover

Indices = tuple[Expr, ...]


def as_whole_reduction(program: Program, block: Block, depth: int) -> Block | None:
    """An update with an init, over the axes that its target does not use, if one can stand inside
    its first `depth` loops.
    """
    whole = replace(
        block,
        over=block.over
        or tuple(axis.name for axis in block.axes if axis.name not in variables(block.target)),
    )
    if (
        not block.reducer
        or not whole.over
        or any(load.buffer == block.target.buffer for load in reads(block))
    ):
        return None
    trial, path = swap(program, block, whole), path_to(program, block)
    fits = (
        not malformation(trial)
        and init_of(whole, path)[0] >= depth
        and not out_of_bounds(trial, block.name)
    )
    return (
        whole
        if fits and writes_once(trial, init_name(block.name), len(visible_vars(path[:depth])))
        else None
    )


def starts_fresh(program: Program, block: Block, depth: int) -> tuple[Block, str | None, bool]:
    """How a block can write a new buffer: in what form, the reducer of the copy back, and whether
    it needs the old values.
    """
    first = site_of(program, init_name(block.name) if block.over else block.name).model.accesses[-1]
    if (
        first.kind == "write"
        and first.exact
        and all(load.buffer != block.target.buffer for load in reads(block))
    ):
        return block, None, False
    whole = None if block.over else as_whole_reduction(program, block, depth)
    return (whole, block.reducer, False) if whole else (block, None, True)


def any_element(buffer: Buffer) -> Load:
    """What the element at `element_vars` of a plain copy stands for."""
    return buffer[tuple(map(Var, element_vars(len(buffer.shape))))]


def redirected(
    block: Block, change: Callable[[Load], Expr | None], target: Load | None = None
) -> Block:
    """A block with its reads changed and, if one is given, with another target."""
    target = target if target is not None else block.target
    indices, value, when = (
        rewrite(part, change, Load) for part in (target.indices, block.value, block.when)
    )
    return replace(block, target=replace(target, indices=indices), value=value, when=when)  # type: ignore[arg-type]


class Staging:
    """Copies that run before and after one block, as far outside its loops as the blocks around it
    allow.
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

        At most `limit` loops stay around them.
        """
        self.program, self.block, self.path = program, block, path_to(program, block)
        self.depth, reason = staging_depth(program, block, self.path, loads, stores, own)
        if block.over and stores:
            limit = min(init_of(block, self.path)[0], len(self.path) if limit is None else limit)
        if limit is not None and self.depth > limit:
            raise Counterexample(
                f"the copies must stand outside loop {visible_vars(self.path[limit:])[0]}, but"
                f" inside it, {reason}"
            )
        self.outer = visible_vars(self.path[: self.depth])
        self.taken = all_names(program)
        self.buffers: list[Buffer] = []
        self.before: Body = ()
        self.after: Body = ()

    def buffer(
        self, name: str, like: Buffer, scope: str = "global", shape: Indices | None = None
    ) -> Buffer:
        self.buffers.append(
            Buffer(
                claim(name, self.taken), like.dtype, like.shape if shape is None else shape, scope
            )
        )
        return self.buffers[-1]

    def copy(
        self,
        name: str,
        of: Buffer,
        region: Region,
        make: Callable[[Indices], tuple[Load, Expr]],
        reducer: str | None = None,
    ) -> Body:
        """A block over a region of `of`.

        `make` gives its target and value for an element's indices.
        """
        like = next(
            load
            for load in find((self.block.target, reads(self.block)), Load)
            if load.buffer == of.name
        )
        taken = global_names(self.program) | {
            *self.outer,
            *(buffer.name for buffer in self.buffers),
        }
        names = [
            claim(one.name if isinstance(one, Var) else f"ax{at}", taken)
            for at, one in enumerate(like.indices)
        ]
        cover = Cover(self.program, self.path[: self.depth], keep_unit_loops=True)
        for var, axis in zip(region.names, names, strict=True):
            cover.add(var, axis, region.window(var))
        cover.restrict(region)
        target, value = make(tuple(map(Var, names)))
        # An outer loop tells the copy's instances apart only if the buffer changes in it, or the
        # value depends on it.
        outer = [
            var
            for var in self.outer
            if of.name in written(self.path[:1]) or var in variables((target, value))
        ]
        axes = (
            *plain_axes(outer),
            *(Axis(axis, cover.values[var]) for var, axis in zip(region.names, names, strict=True)),
        )
        return nest(
            cover.loops, (Block(name, axes, target, value, reducer, where=tuple(cover.guards)),)
        )

    def finish(self, changed: Block, loops: Callable[[Body], Body] = lambda body: body) -> Program:
        """The program with the copies in place, the block changed, and the nest between the copies
        changed by `loops`.
        """
        anchor = (*self.path, self.block)[self.depth]
        middle = loops(swap((anchor,), self.block, changed))
        program = swap(self.program, anchor, (*self.before, *middle, *self.after))
        return replace(program, temporaries=(*program.temporaries, *self.buffers))
