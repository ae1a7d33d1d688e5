"""The primitive that gives a block fewer, longer axes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tir.analysis.origins import origins_in
from tir.analysis.regions import writes_once
from tir.analysis.sites import element_vars
from tir.errors import ScheduleError, unknown
from tir.ir.arith import is_affine, is_invariant, product, simplify, unravelled
from tir.ir.dtypes import DType
from tir.ir.expr import Expr, Load, Op, Var, dtype_of, is_const
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Block, Body, For, plain_axes
from tir.ir.traversal import find, rebuild, variables
from tir.ir.tree import (
    all_names,
    block_named,
    claim,
    global_names,
    path_to,
    reads,
    substitute,
    swap,
    touched,
)
from tir.schedule.gate import Proposing, primitive
from tir.schedule.primitives.nests import clamped, grid, isolated, plain_loops, with_temporaries
from tir.schedule.primitives.stages import PadStages, first_writer, fresh_start
from tir.schedule.proposals import Copied, Reordered


@dataclass
class _NewAxes:
    """The axes that stand for groups of a block's old ones."""

    extents: dict[str, Expr] = field(default_factory=dict)
    over: list[str] = field(default_factory=list)  # those that are reduced over
    old_values: dict[str, Expr] = field(default_factory=dict)  # each old axis, in the new ones

    def nest(
        self,
        name: str,
        axes: Sequence[str],
        target: Load,
        value: Expr,
        reducer: str | None = None,
        over: Sequence[str] = (),
        when: tuple[Expr, ...] = (),
    ) -> Body:
        """A block in one loop for each of these axes."""
        block = Block(name, plain_axes(list(axes)), target, value, reducer, tuple(over), when=when)
        return grid(axes, [self.extents[axis] for axis in axes], block)


@dataclass(frozen=True)
class _Copy:
    """A buffer that holds an operand or the result, with one index for each new axis of that."""

    buffer: Buffer
    axes: list[str]
    original: Expr  # in terms of the new axes

    @property
    def element(self) -> Load:
        return self.buffer[tuple(map(Var, self.axes))]

    def meaning(self) -> Expr:
        """What the element at `element_vars` stands for."""
        indices = map(Var, element_vars(len(self.axes)))
        return substitute(self.original, dict(zip(self.axes, indices, strict=True)))


@primitive(Reordered, Copied)
def reindex(
    program: Program, block: Block, groups: Sequence[Sequence[str]]
) -> Proposing[PadStages[Block]]:
    """Replaces each group of a block's axes by one, and returns the copies that this takes.

    Each operand and the result get a copy, `<buffer>_reindex`, with one index for each group that
    they use. Division and remainder appear only in those, which can be inlined into a padding or
    packing copy. An axis in no group stays one of its own, outside the groups.

    Each axis must be one unguarded loop. A group is all reduced over or not at all, and only its
    first extent may be symbolic. No index may come from data, nor may the block read its results.

        for i, j in tir.grid(4, 10): B[i, j] = A[i, j] * 2
            =>  for i_j in range(40): A_reindex[i_j] = A[i_j // 10, i_j % 10]
                for i_j in range(40): B_reindex[i_j] = A_reindex[i_j] * 2
                for i_j in range(40): B[i_j // 10, i_j % 10] = B_reindex[i_j]
    """
    loops = _checked_loops(program, block)
    program = yield Reordered(isolated(program, block, path_to(program, block)[0]))
    block = block_named(program, block.name)
    whole, reducer, needs_old_values = fresh_start(program, block, 0)
    if needs_old_values or not (reducer or writes_once(program, first_writer(block))):
        raise ScheduleError(
            f"block {block.name} reads its own results, or does not write each element just once"
        )
    new = _new_axes(program, whole, loops, _checked_groups(groups, block))
    taken = all_names(program) | set(new.extents)

    def copy_of(original: Expr, axes: list[str]) -> _Copy:
        load = next(find(original, Load))
        shape = tuple(new.extents[axis] for axis in axes)
        buffer = Buffer(claim(f"{load.buffer}_reindex", taken), dtype_of(original), shape)
        return _Copy(buffer, axes, simplify(substitute(original, new.old_values)))

    operands: dict[Expr, _Copy] = {}

    def in_copies(node: Any) -> Any:
        if isinstance(node, Var):
            return new.old_values.get(node.name, node)
        if not _is_operand(node):
            return rebuild(node, in_copies)
        if node not in operands:
            used = variables(substitute(node, new.old_values))
            operands[node] = copy_of(node, [axis for axis in new.extents if axis in used])
        return operands[node].element

    value, when = simplify(in_copies(whole.value)), simplify(rebuild(whole.when, in_copies))
    result = copy_of(block.target, [axis for axis in new.extents if axis not in new.over])
    assert isinstance(result.original, Load)
    body: Body = ()
    for copy in operands.values():
        body += new.nest(copy.buffer.name, copy.axes, copy.element, copy.original)
    all_axes = list(new.extents)
    body += new.nest(block.name, all_axes, result.element, value, whole.reducer, new.over, when)
    body += new.nest(result.buffer.name, result.axes, result.original, result.element, reducer)

    copies = [*operands.values(), result]
    program = swap(program, path_to(program, block)[0], body)
    program = with_temporaries(program, *(copy.buffer for copy in copies))
    meanings = {copy.buffer.name: copy.meaning() for copy in copies}
    old_loops = {loops[axis].var: value for axis, value in new.old_values.items()}
    yield Copied(program, meanings, origins_in(block, old_loops))
    *copies_in, copy_out = (block_named(program, copy.buffer.name) for copy in copies)
    return PadStages(copies_in, copy_out)


def _new_axes(
    program: Program, block: Block, loops: Mapping[str, For], groups: list[tuple[str, ...]]
) -> _NewAxes:
    new, taken = _NewAxes(), global_names(program)
    for group in groups:
        extents = [loops[axis].extent for axis in group]
        is_mixed = len({axis in block.over for axis in group}) > 1
        if is_mixed or not all(isinstance(extent, int) for extent in extents[1:]):
            raise ScheduleError(
                f"the axes {list(group)} must all be reduced over or none, and have constant"
                " extents but for the first"
            )
        name = claim("_".join(group), taken)
        new.extents[name] = product(map(clamped, extents))
        if group[0] in block.over:
            new.over.append(name)
        for axis, offset in zip(group, unravelled(Var(name), extents), strict=True):
            new.old_values[axis] = simplify(loops[axis].start + offset)
    return new


def _is_operand(node: Any) -> bool:
    """A load, perhaps cast to a narrower type, or one that gives way to a constant at a border."""
    match node:
        case Op("cast", (Load() as load,), dtype):
            return dtype.bytes < load.dtype.bytes
        case Op("select", (test, *arms), dtype):
            has_load = any(_is_load_of(arm, dtype) for arm in arms)
            return is_affine(test) and has_load and any(map(is_const, arms))
    return isinstance(node, Load)


def _is_load_of(expr: Expr, dtype: DType) -> bool:
    """Whether it is a load that has this type, or that is cast to it."""
    load = expr.args[0] if isinstance(expr, Op) and expr.name == "cast" else expr
    return isinstance(load, Load) and dtype_of(expr) is dtype


def _checked_loops(program: Program, block: Block) -> dict[str, For]:
    """The loop of each axis."""
    loops = plain_loops(block, path_to(program, block)) or {}
    bounds = [bound for loop in loops.values() for bound in (loop.start, loop.stop)]
    if not loops or not all(map(is_invariant, bounds)) or block.where:
        raise ScheduleError(
            f"each axis of block {block.name} must be one loop with fixed bounds and no guard;"
            " reindex it first"
        )
    if touched([load.indices for load in (block.target, *reads(block))]):
        raise ScheduleError(
            f"an index in block {block.name} depends on data, so this assumes the worst"
        )
    return loops


def _checked_groups(groups: Any, block: Block) -> list[tuple[str, ...]]:
    """The groups, after one for each axis that is in none."""
    if not isinstance(groups, tuple) or not all(isinstance(group, tuple) for group in groups):
        raise ScheduleError(
            'the groups are lists of the names of axes, such as [["a", "b"], ["k"]], not'
            f" {groups!r}"
        )
    named = [axis for group in groups for axis in group]
    for at, axis in enumerate(named):
        if axis in named[:at]:
            raise ScheduleError(f"axis {axis} is named twice")
        if not isinstance(axis, str) or axis not in block.bindings:
            raise ScheduleError(unknown("axis", axis, block.bindings))
    ungrouped = [(axis,) for axis in block.bindings if axis not in named]
    return [*ungrouped, *(group for group in groups if group)]
