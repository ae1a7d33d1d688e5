"""Checks that each intrinsic's operands are stored as it needs, and fills in its code."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tir.analysis.facts import Facts
from tir.codegen.nodes import Call, Raw, TensorMap, allocated, descend, transform, under
from tir.errors import BuildError, TargetLimit
from tir.ir.arith import is_affine, linear, product, simplify
from tir.ir.expr import Expr, Load, Var, all_of, op, select
from tir.ir.nodes import Stmt
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Body, For
from tir.ir.traversal import find, variables
from tir.ir.tree import substitute
from tir.targets.intrinsic import PLACEHOLDER, Operand
from tir.targets.registry import intrinsic_named

INDEXED = re.compile(r"\$\w+(?=\s*\[)")  # `&A[i]` needs parentheses there


def check_intrinsics(program: Program, target: str) -> None:
    """`target` is "c", or "cuda:" and an architecture."""
    for loop in find(program.body, For):
        if loop.intrinsic and (needed := intrinsic_named(loop.intrinsic).target) not in (
            target,
            target.partition(":")[0],
        ):
            raise TargetLimit(
                f"loop {loop.var} is tensorized as {loop.intrinsic}, which is for the target"
                f" {needed}, not {target}"
            )


def stored_buffers(program: Program) -> dict[str, Buffer]:
    return {
        **program.buffers,
        **allocated(program.body),
    }


def spell_calls(program: Program) -> Program:
    buffers = stored_buffers(program)

    def visit(stmt: Stmt, facts: Facts) -> Body:
        return (
            under(stmt.guards, (_spelled(stmt, buffers, facts.given(stmt.guards)),))
            if isinstance(stmt, Call)
            else descend(stmt, facts, visit)
        )

    return transform(program, visit) if any(find(program.body, Call)) else program


def is_multiple(indices: Sequence[Expr], shape: Sequence[Expr], of: int, facts: Facts) -> bool:
    """Whether an element's position in its buffer is surely a multiple of a number."""
    position: Expr = 0
    for index, extent in zip(indices, shape, strict=True):
        if facts.proves(op("==", position % of, 0)) or facts.proves(op("==", extent % of, 0)):
            position = index
        elif not is_affine(position := simplify(position * extent + index)):
            position = Var("(position)")  # any number will do if a later extent is a multiple
    return facts.proves(op("==", position % of, 0))


@dataclass(frozen=True)
class _Tile:
    """Where an operand lies: its first element, and for each of its dimensions, the step in the
    buffer's indices.
    """

    origin: Load
    steps: list[list[int]]
    buffer: Buffer

    def stride(self, axis: int) -> Expr:
        total: Expr = 0
        for at, step in enumerate(self.steps[axis]):
            total = total + product([step, *self.buffer.shape[at + 1 :]])
        return simplify(total)


def _tile(call: Call, role: str, load: Load, buffer: Buffer, needs: Operand) -> _Tile:
    """Raises TargetLimit unless the operand has constant strides."""
    described = intrinsic_named(call.intrinsic).block
    own = next(one for one in find(described, Load) if one.buffer == role)
    extents, names = (
        dict(call.tile),
        [
            [name for name, _ in call.tile if name.split()[0] in variables(index)]
            for index in own.indices
        ],
    )
    ranges, indices = {name: (0, extent - 1) for name, extent in call.tile}, load.indices
    if needs.panel and names[-1]:
        (last,), panel = names[-1], "panel (tile)"
        ranges |= {last: (0, needs.panel - 1), panel: (0, extents[last] // needs.panel - 1)}
        start = Var(panel) * needs.panel if extents[last] > needs.panel else 0
        indices, names = substitute(indices, {last: start + Var(last)}), [[panel], *names]
    forms = [linear(index) for index in simplify(indices, ranges)]
    if any(
        variables(atom) & set(ranges) and not isinstance(atom, Var)
        for form in forms
        for atom in form.terms
    ):
        raise _unfit(
            call,
            load,
            "its layout must give the tile constant strides"
            + f", in runs of {needs.panel}" * bool(needs.panel),
        )
    steps = []
    for axis, group in enumerate(names):
        scale = (
            1
            if needs.panel or not group
            else linear(own.indices[axis]).terms.get(Var(group[0].split()[0]), 1)
        )
        steps.append([form.terms.get(Var(group[0]), 0) // scale if group else 0 for form in forms])
    origin = simplify(substitute(tuple(form.expr() for form in forms), dict.fromkeys(ranges, 0)))
    return _Tile(Load(load.buffer, origin, load.dtype), steps, buffer)


def _unfit(call: Call, load: Load, reason: str) -> TargetLimit:
    return TargetLimit(f"{call.intrinsic} cannot use {load.buffer}: {reason}")


def _check(call: Call, tile: _Tile, needs: Operand, facts: Facts) -> None:
    buffer, origin, size = tile.buffer, tile.origin, tile.origin.dtype.bytes
    if needs.scope and buffer.scope != needs.scope:
        raise _unfit(
            call,
            origin,
            f"it must be in {needs.scope} memory, not {buffer.scope}; see cache_read and set_scope",
        )
    if tile.steps and any(tile.steps[-1]) and tile.stride(-1) != 1:
        raise _unfit(
            call,
            origin,
            "the last dimension of its tile must be contiguous, but has the stride"
            f" {tile.stride(-1)}",
        )
    if needs.swizzle is not None and buffer.swizzle * (buffer.scope == "shared") != needs.swizzle:
        raise _unfit(call, origin, f"it needs swizzle({buffer.name!r}, {needs.swizzle})")
    places: list[tuple[Sequence[Expr], int]] = [
        (one, needs.align) for one in (origin.indices, *tile.steps[:-1])
    ]
    if needs.swizzle:
        if tile.stride(-2) != needs.swizzle // size or buffer.shape[-1] != needs.swizzle // size:
            raise _unfit(
                call,
                origin,
                f"its rows must be {needs.swizzle} bytes long; use transform_layout to cut them"
                " into panels",
            )
        places += [
            (one, 8 * needs.swizzle) for one in ((*origin.indices[:-1], 0), *tile.steps[:-2])
        ]
    for indices, align in places:
        if align > size and not is_multiple(indices, buffer.shape, align // size, facts):
            advice = (
                "assert that the row length is a multiple, or make a copy with cache_read and"
                " storage_align"
            )
            raise _unfit(
                call,
                origin,
                f"its tiles and their rows must start at multiples of {align} bytes; {advice}",
            )


def _spelled(call: Call, buffers: Mapping[str, Buffer], facts: Facts) -> Raw:
    intrinsic, tiles = intrinsic_named(call.intrinsic), {}
    for role, load in zip(call.roles, (call.target, *call.sources), strict=True):
        needs, buffer = intrinsic.operand(role), buffers[load.buffer]
        tiles[role] = (
            _Tile(load, [], buffer) if needs.fragment else _tile(call, role, load, buffer, needs)
        )
        if not needs.fragment:
            _check(call, tiles[role], needs, facts)

    def filled(role: str, what: str | None) -> list[str | Expr | TensorMap]:
        if role == "ring":
            return [call.ring]
        tile = tiles[role]
        origin = tile.origin.indices
        if what == "valid":  # how many elements of the run are inside the buffer
            if not facts.proves(op(">=", origin[-1], 0)):
                raise _unfit(call, tile.origin, "a run may start before its row does")
            inside = all_of(
                test
                for one, limit in zip(origin[:-1], call.limits, strict=False)
                for test in (op(">=", one, 0), op("<", one, limit))
            )
            return [
                facts.decide(
                    select(
                        inside,
                        op(
                            "minimum",
                            op("maximum", call.limits[-1] - origin[-1], 0),
                            call.tile[-1][1],
                        ),
                        0,
                    )
                )
            ]
        if what == "map":
            box = [
                next(
                    (
                        extent
                        for (_, extent), step in zip(call.tile, tile.steps, strict=True)
                        if step[at]
                    ),
                    1,
                )
                for at in range(len(origin))
            ]
            if not 2 <= len(origin) <= 5 or not is_multiple(
                (1, 0), (1, tile.buffer.shape[-1]), 16 // tile.origin.dtype.bytes, facts
            ):
                raise _unfit(
                    call,
                    tile.origin,
                    "it must have 2 to 5 dimensions, and rows of a multiple of 16 bytes",
                )
            return [TensorMap(tile.buffer, call.limits, tuple(box))]
        if what == "origin":
            return [part for one in reversed(origin) for part in (", ", one)][1:]  # type: ignore[return-value]
        if what == "swizzle":
            return [tile.buffer.swizzle]
        if what and int(what[-1]) >= len(tile.steps):
            raise BuildError(
                f"the code of {call.intrinsic} uses ${role}.{what}, but {role} has"
                f" {len(tile.steps)} dimensions"
            )
        return [tile.stride(int(what[-1])) if what else tile.origin]

    text, *rest = PLACEHOLDER.split(INDEXED.sub(r"(\g<0>)", intrinsic.code))
    parts = [
        text,
        *(
            part
            for at in range(0, len(rest), 3)
            for part in (*filled(*rest[at : at + 2]), rest[at + 2])
        ),
    ]
    return Raw(tuple(parts), (call.target.buffer,), intrinsic.support)
