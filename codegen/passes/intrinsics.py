"""Checks that each intrinsic's operands are stored as it needs, and fills in its code."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tir.analysis.facts import Facts
from tir.codegen.nodes import Call, Raw, TensorMap, allocated, descend, transform, under
from tir.codegen.passes.swizzles import split_at_period
from tir.errors import BuildError, TargetLimit, warn
from tir.ir.arith import is_affine, linear, product, row_major, simplify
from tir.ir.expr import Expr, Load, Var, all_of, op, select
from tir.ir.nodes import Stmt
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Body, For
from tir.ir.traversal import find, variables
from tir.ir.tree import substitute
from tir.targets.intrinsic import PLACEHOLDER, Intrinsic, Requirements, Strides
from tir.targets.registry import intrinsic_named

# An operand becomes an address such as `&A[i]`, which needs parentheses before a subscript.
SUBSCRIPTED = re.compile(r"\$\w+(?=\s*\[)")
PANEL = "panel (tile)"  # the variable that counts an operand's panels

CodePart = str | Expr | TensorMap


def check_intrinsics(program: Program, target: str) -> None:
    """`target` is "c", or "cuda:" and an architecture."""
    back_end = target.partition(":")[0]
    for loop in find(program.body, For):
        if not loop.intrinsic:
            continue
        needed = intrinsic_named(loop.intrinsic).target
        if needed not in (target, back_end):
            raise TargetLimit(
                f"loop {loop.var} is tensorized as {loop.intrinsic}, which is for the target"
                f" {needed}, not {target}"
            )


def stored_buffers(program: Program) -> dict[str, Buffer]:
    return {**program.buffers, **allocated(program.body)}


def spell_calls(program: Program) -> Program:
    """Replaces each `Call` by its intrinsic's code."""
    if not any(find(program.body, Call)):
        return program
    buffers = stored_buffers(program)

    def visit(stmt: Stmt, facts: Facts) -> Body:
        if not isinstance(stmt, Call):
            return descend(stmt, facts, visit)
        code = _spelled(stmt, buffers, facts.given(stmt.guards))
        return under(stmt.guards, (code,))

    return transform(program, visit)


def is_multiple(indices: Sequence[Expr], shape: Sequence[Expr], of: int, facts: Facts) -> bool:
    """Whether an element's position in its buffer is surely a multiple of a number."""
    position: Expr = 0
    for index, extent in zip(indices, shape, strict=True):
        if facts.proves(op("==", position % of, 0)) or facts.proves(op("==", extent % of, 0)):
            position = index
            continue
        position = simplify(position * extent + index)
        if not is_affine(position):
            position = Var("(position)")  # any number will do if a later extent is a multiple
    return facts.proves(op("==", position % of, 0))


@dataclass(frozen=True)
class _Tile:
    """The part of a buffer that is one operand of a call."""

    origin: Load  # its first element
    steps: list[list[int]]  # for each of its dimensions, the step in each of the buffer's indices
    buffer: Buffer

    def stride(self, axis: int) -> Expr:
        total: Expr = 0
        for at, step in enumerate(self.steps[axis]):
            total = total + product([step, *self.buffer.shape[at + 1 :]])
        return simplify(total)


def _unfit(call: Call, load: Load, reason: str) -> TargetLimit:
    return TargetLimit(f"{call.intrinsic} cannot use {load.buffer}: {reason}")


def _spelled(call: Call, buffers: Mapping[str, Buffer], facts: Facts) -> Raw:
    intrinsic = intrinsic_named(call.intrinsic)
    tiles = {}
    for role, load in zip(call.roles, (call.target, *call.sources), strict=True):
        needs, buffer = intrinsic.operand(role), buffers[load.buffer]
        if needs.fragment:
            tiles[role] = _Tile(load, [], buffer)
        else:
            tiles[role] = _tile(call, role, load, buffer, needs)
            _check_storage(call, tiles[role], needs, facts)
    for role in call.roles:
        _check_presumed_strides(call, intrinsic, role, tiles, facts)

    code = SUBSCRIPTED.sub(r"(\g<0>)", intrinsic.code)
    parts: list[CodePart] = []
    copied = 0
    for placeholder in PLACEHOLDER.finditer(code):
        role, attribute = placeholder.groups()
        parts.append(code[copied : placeholder.start()])
        if role in tiles:
            parts += _filled(call, role, tiles[role], attribute, facts)
        else:  # `$ring`, of a TMA load
            parts.append(call.ring)
        copied = placeholder.end()
    parts.append(code[copied:])
    return Raw(tuple(parts), (call.target.buffer,), intrinsic.support)


def _described_var(tile_var: str) -> str:
    """The description's loop variable that a variable of the tile, `i (tile)`, stands for."""
    return tile_var.split()[0]


def _tile(call: Call, role: str, load: Load, buffer: Buffer, needs: Requirements) -> _Tile:
    """Raises TargetLimit unless the operand has constant strides."""
    description = intrinsic_named(call.intrinsic).block
    described = next(one for one in find(description, Load) if one.buffer == role)
    extents = dict(call.tile)
    vars_by_axis = [
        [var for var in extents if _described_var(var) in variables(index)]
        for index in described.indices
    ]
    ranges = {var: (0, extent - 1) for var, extent in extents.items()}
    indices = load.indices
    if needs.panel and vars_by_axis[-1]:
        # The last dimension is split in two, and the panels become the tile's first dimension.
        (column,) = vars_by_axis[-1]
        ranges[column] = (0, needs.panel - 1)
        ranges[PANEL] = (0, extents[column] // needs.panel - 1)
        panel_start = Var(PANEL) * needs.panel if extents[column] > needs.panel else 0
        indices = substitute(indices, {column: panel_start + Var(column)})
        vars_by_axis = [[PANEL], *vars_by_axis]

    forms = [linear(index) for index in simplify(indices, ranges)]
    compound_atoms = [atom for form in forms for atom in form.terms if not isinstance(atom, Var)]
    if variables(compound_atoms) & set(ranges):
        runs = f", in runs of {needs.panel}" if needs.panel else ""
        raise _unfit(call, load, f"its layout must give the tile constant strides{runs}")

    steps = []
    for axis, axis_vars in enumerate(vars_by_axis):
        if not axis_vars:
            steps.append([0] * len(forms))
            continue
        var = axis_vars[0]
        scale = 1  # a description such as `X[2 * i]` takes several steps for each of `var`
        if not needs.panel:
            scale = linear(described.indices[axis]).terms.get(Var(_described_var(var)), 1)
        steps.append([form.terms.get(Var(var), 0) // scale for form in forms])
    origin = substitute(tuple(form.expr() for form in forms), dict.fromkeys(ranges, 0))
    return _Tile(Load(load.buffer, simplify(origin), load.dtype), steps, buffer)


def _check_storage(call: Call, tile: _Tile, needs: Requirements, facts: Facts) -> None:
    buffer, origin = tile.buffer, tile.origin
    if needs.scope and buffer.scope != needs.scope:
        reason = f"it must be in {needs.scope} memory, not {buffer.scope}"
        raise _unfit(call, origin, f"{reason}; see cache_read and set_scope")
    _check_strides(call, tile, needs, facts)
    swizzle = buffer.swizzle if buffer.scope == "shared" else 0
    if needs.swizzle is not None and swizzle != needs.swizzle:
        raise _unfit(call, origin, f"it needs swizzle({buffer.name!r}, {needs.swizzle})")
    if needs.swizzle:
        row_length = needs.swizzle // origin.dtype.bytes
        if tile.stride(-2) != row_length or buffer.shape[-1] != row_length:
            reason = f"its rows must be {needs.swizzle} bytes long"
            raise _unfit(call, origin, f"{reason}; use transform_layout to cut them into panels")

    for offset in (origin.indices, *tile.steps[:-1]):
        _check_aligned(call, tile, offset, needs.align, facts)
    if needs.swizzle:  # its pattern repeats every 8 rows
        first_row = (*origin.indices[:-1], 0)
        for offset in (first_row, *tile.steps[:-2]):
            _check_aligned(call, tile, offset, 8 * needs.swizzle, facts)


def _check_aligned(
    call: Call, tile: _Tile, offset: Sequence[Expr], align: int, facts: Facts
) -> None:
    size = tile.origin.dtype.bytes
    if align > size and not is_multiple(offset, tile.buffer.shape, align // size, facts):
        reason = (
            f"its tiles and their rows must start at multiples of {align} bytes; assert that the"
            " row length is a multiple, or make a copy with cache_read and storage_align"
        )
        raise _unfit(call, tile.origin, reason)


def _unmet_axes(tile: _Tile, strides: Strides, facts: Facts) -> list[int]:
    """The dimensions along which a tile extends with a stride that may not be the one wanted."""
    unmet = []
    for axis, wanted in enumerate(strides):
        if wanted is not None and any(tile.steps[axis]):
            if not facts.proves(op("==", tile.stride(axis), wanted)):
                unmet.append(axis)
    return unmet


def _check_strides(call: Call, tile: _Tile, needs: Requirements, facts: Facts) -> None:
    if unmet := _unmet_axes(tile, needs.strides, facts):
        axis = unmet[0]
        reason = (
            f"dimension {axis} of its tile must have the stride {needs.strides[axis]}, but has"
            f" {tile.stride(axis)}; use transform_layout, or make a copy with cache_read and"
            " compute_at"
        )
        raise _unfit(call, tile.origin, reason)
    if not needs.strides and tile.steps and any(tile.steps[-1]) and tile.stride(-1) != 1:
        reason = "the last dimension of its tile must be contiguous"
        raise _unfit(call, tile.origin, f"{reason}, but has the stride {tile.stride(-1)}")


def _check_presumed_strides(
    call: Call, intrinsic: Intrinsic, role: str, tiles: Mapping[str, _Tile], facts: Facts
) -> None:
    """Refuses a stride that the code cannot know. One that it may know only gets a warning."""
    tile, presumed = tiles[role], intrinsic.operand(role).presumed_strides
    for axis in _unmet_axes(tile, presumed, facts):
        stride = tile.stride(axis)
        reason = (
            f"its code does not read ${role}.stride{axis}, so it is taken to be written for the"
            f" stride {presumed[axis]} of its description, and the tile has {stride}"
        )
        advice = (
            f"use ${role}.stride{axis} in the code, state the strides that the code needs with"
            " define_intrinsic(..., strides=), or pack the tile with transform_layout or cache_read"
        )
        if not _code_may_know(intrinsic, stride, tile, tiles):
            raise _unfit(call, tile.origin, f"{reason}; {advice}")
        warn(f"{call.intrinsic} may misread {tile.buffer.name}: {reason}; {advice}")


def _code_may_know(
    intrinsic: Intrinsic, stride: Expr, tile: _Tile, tiles: Mapping[str, _Tile]
) -> bool:
    """Whether the code reads an equal stride, or spells this one out, in elements or in bytes."""
    for role, attribute in PLACEHOLDER.findall(intrinsic.code):
        if attribute.startswith("stride") and int(attribute[-1]) < len(tiles[role].steps):
            if tiles[role].stride(int(attribute[-1])) == stride:
                return True
    if not isinstance(stride, int):
        return False
    numerals = re.findall(r"\b(\d+)[uUlL]*\b", f"{intrinsic.code}\n{intrinsic.support}")
    return str(stride) in numerals or str(stride * tile.origin.dtype.bytes) in numerals


def _filled(
    call: Call, role: str, tile: _Tile, attribute: str | None, facts: Facts
) -> list[CodePart]:
    """What stands for a placeholder, `$role` or `$role.attribute`."""
    match attribute:
        case None:
            return [tile.origin]
        case "valid":
            return [_valid_elements(call, tile, facts)]
        case "map":
            return [_tensor_map(call, tile, facts)]
        case "swizzle":
            return [tile.buffer.swizzle]
        case "base" | "offset":  # an address where the swizzle's pattern starts, and elements more
            buffer, origin = tile.buffer, tile.origin
            position = simplify(row_major(origin.indices, buffer.shape))
            periods, rest = split_at_period(position, buffer.swizzle, origin.dtype.bytes)
            base = replace(origin, indices=(*[0] * (len(buffer.shape) - 1), periods))
            return [base if attribute == "base" else rest]
        case "origin":  # as TMA takes it: the innermost index first
            parts: list[CodePart] = []
            for index in reversed(tile.origin.indices):
                parts += [", ", index]
            return parts[1:]
        case _:
            axis, rank = int(attribute.removeprefix("stride")), len(tile.steps)
            if axis >= rank:
                raise BuildError(
                    f"the code of {call.intrinsic} uses ${role}.{attribute}, but {role} has {rank}"
                    " dimensions"
                )
            return [tile.stride(axis)]


def _valid_elements(call: Call, tile: _Tile, facts: Facts) -> Expr:
    """How many elements of a tile that is part of one row lie inside the buffer."""
    *row, column = tile.origin.indices
    _, length = call.tile[-1]
    row_tests = []
    if not facts.proves(op(">=", column, 0)):
        if not facts.proves(op("==", column % length, 0)):
            raise _unfit(call, tile.origin, "a run may start before its row does, and end in it")
        row_tests.append(op(">=", column, 0))
    for index, limit in zip(row, call.limits, strict=False):
        row_tests += [op(">=", index, 0), op("<", index, limit)]
    rest_of_row = op("maximum", call.limits[-1] - column, 0)
    return facts.decide(select(all_of(row_tests), op("minimum", rest_of_row, length), 0))


def _tensor_map(call: Call, tile: _Tile, facts: Facts) -> TensorMap:
    rank = len(tile.origin.indices)
    box = []
    for at in range(rank):
        along = zip(call.tile, tile.steps, strict=True)
        box.append(next((extent for (_, extent), step in along if step[at]), 1))
    per_16_bytes = 16 // tile.origin.dtype.bytes
    # The second row of a buffer starts at the length of one.
    if not 2 <= rank <= 5 or not is_multiple(
        (1, 0), (1, tile.buffer.shape[-1]), per_16_bytes, facts
    ):
        reason = "it must have 2 to 5 dimensions, and rows of a multiple of 16 bytes"
        raise _unfit(call, tile.origin, reason)
    return TensorMap(tile.buffer, call.limits, tuple(box))
