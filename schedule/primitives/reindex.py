"""Gives a block fewer, longer axes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tir.analysis.origins import origins_in
from tir.analysis.regions import writes_once
from tir.analysis.sites import element_vars
from tir.errors import ScheduleError, unknown
from tir.ir.arith import is_affine, is_invariant, product, simplify, unravelled
from tir.ir.expr import Expr, Load, Op, Var, is_const
from tir.ir.inits import init_name
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Block, Body, For, plain_axes
from tir.ir.traversal import find, rebuild, variables
from tir.ir.tree import (
    all_names,
    block_named,
    claim,
    global_names,
    nest,
    path_to,
    reads,
    substitute,
    swap,
    touched,
)
from tir.schedule.gate import Proposing, primitive
from tir.schedule.primitives.nests import isolated
from tir.schedule.primitives.padding import PadStages
from tir.schedule.primitives.stages import starts_fresh
from tir.schedule.proposals import Copied, Reordered


@primitive(Reordered, Copied)
def reindex(
    program: Program, block: Block, groups: Sequence[Sequence[str]]
) -> Proposing[PadStages[Block]]:
    """Replaces each group of a block's axes by one, and gives each operand a copy with one index
    for each group it uses.

    The copies and their blocks are `<buffer>_reindex`. Division and remainder appear only in them,
    and they can be inlined into a padding or packing copy. An axis in no group stays one of its
    own, outside the groups.
    """
    loops = _plain_loops(program, block)
    program = yield Reordered(isolated(program, block, path_to(program, block)[0]))
    block = block_named(program, block.name)
    whole, reducer, needs_old = starts_fresh(program, block, 0)
    if needs_old or not (
        reducer or writes_once(program, init_name(block.name) if block.over else block.name)
    ):
        raise ScheduleError(
            f"block {block.name} reads its own results, or does not write each element just once"
        )

    taken = global_names(program)
    axes: dict[str, Expr] = {}
    extents: dict[str, Expr] = {}
    over = []
    for group in _checked(groups, block):
        if len({axis in whole.over for axis in group}) > 1 or not all(
            isinstance(loops[axis].extent, int) for axis in group[1:]
        ):
            raise ScheduleError(
                f"the axes {list(group)} must all be reduced over or none, and have constant"
                " extents but for the first"
            )
        extents[name := claim("_".join(group), taken)] = product(
            max(one, 0) if isinstance(one, int) else one
            for one in (loops[axis].extent for axis in group)
        )
        over += [name] * (group[0] in whole.over)
        parts = unravelled(Var(name), [loops[axis].extent for axis in group])
        axes |= {
            axis: simplify(loops[axis].start + part)
            for axis, part in zip(group, parts, strict=True)
        }

    taken |= all_names(program)
    copies: dict[Expr, Load] = {}

    def copy_of(root: Expr, own: list[str]) -> Load:
        like = next(find(root, Load))
        return Load(claim(f"{like.buffer}_reindex", taken), tuple(map(Var, own)), like.dtype)

    def staged(node: Any) -> Any:
        if not _is_operand(node):
            return axes.get(node.name, node) if isinstance(node, Var) else rebuild(node, staged)
        if node not in copies:
            copies[node] = copy_of(
                node, [name for name in extents if name in variables(substitute(node, axes))]
            )
        return copies[node]

    def looped(name: str, own: Sequence[Expr], *parts: Any) -> Body:
        used = [str(one) for one in own]
        return nest(
            [For(one, 0, extents[one], ()) for one in used],
            (Block(name, plain_axes(used), *parts),),
        )

    value, when = simplify(staged(whole.value)), simplify(rebuild(whole.when, staged))
    result = copy_of(block.target, [name for name in extents if name not in over])
    body = tuple(
        stmt
        for root, copy in copies.items()
        for stmt in looped(copy.buffer, copy.indices, copy, simplify(substitute(root, axes)))
    )
    body += looped(
        block.name, list(map(Var, extents)), result, value, whole.reducer, tuple(over), (), when
    )
    body += looped(
        result.buffer, result.indices, simplify(substitute(block.target, axes)), result, reducer
    )
    buffers = [
        Buffer(copy.buffer, copy.dtype, tuple(extents[str(one)] for one in copy.indices))
        for copy in (*copies.values(), result)
    ]
    after = replace(
        swap(program, path_to(program, block)[0], body),
        temporaries=(*program.temporaries, *buffers),
    )
    meanings = {}
    for root, copy in (*copies.items(), (block.target, result)):
        element = {
            str(axis): Var(name)
            for axis, name in zip(copy.indices, element_vars(len(copy.indices)), strict=True)
        }
        meanings[copy.buffer] = substitute(simplify(substitute(root, axes)), element)
    yield Copied(
        after, meanings, origins_in(block, {loops[axis].var: value for axis, value in axes.items()})
    )
    return PadStages(
        [block_named(after, copy.buffer) for copy in copies.values()],
        block_named(after, result.buffer),
    )


def _is_operand(node: Any) -> bool:
    """A load, or one that gives way to a constant at a border."""
    match node:
        case Op("select", (test, Load() as load, fill) | (test, fill, Load() as load), dtype):
            return is_affine(test) and is_const(fill) and dtype is load.dtype
    return isinstance(node, Load)


def _plain_loops(program: Program, block: Block) -> dict[str, For]:
    path = path_to(program, block)
    loops = {
        Var(loop.var): loop
        for loop in path
        if isinstance(loop, For) and is_invariant(loop.start) and is_invariant(loop.stop)
    }
    found = {
        axis: loops[value]
        for axis, value in block.bindings.items()
        if isinstance(value, Var) and value in loops
    }
    if (
        not path
        or not len(path) == len({loop.id for loop in found.values()}) == len(block.axes)
        or block.where
    ):
        raise ScheduleError(
            f"each axis of block {block.name} must be one loop with fixed bounds and no guard;"
            " reindex it first"
        )
    if touched([load.indices for load in (block.target, *reads(block))]):
        raise ScheduleError(
            f"an index in block {block.name} depends on data, so this assumes the worst"
        )
    return dict(
        sorted(found.items(), key=lambda item: [loop.id for loop in path].index(item[1].id))
    )


def _checked(groups: Any, block: Block) -> list[tuple[str, ...]]:
    if not isinstance(groups, tuple) or not all(isinstance(group, tuple) for group in groups):
        raise ScheduleError(
            'the groups are lists of the names of axes, such as [["a", "b"], ["k"]], not'
            f" {groups!r}"
        )
    named = [axis for group in groups for axis in group]
    for at, axis in enumerate(named):
        if not isinstance(axis, str) or axis not in block.bindings or axis in named[:at]:
            raise ScheduleError(
                f"axis {axis} is named twice"
                if axis in named[:at]
                else unknown("axis", axis, block.bindings)
            )
    given = [group for group in groups if group]
    return [*((axis,) for axis in block.bindings if axis not in named), *given]
