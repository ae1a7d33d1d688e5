"""How proofs see a loop that isl cannot express: as the loops that it came from."""

from dataclasses import replace

from tir.analysis.facts import Facts
from tir.ir.arith import is_invariant, product
from tir.ir.expr import all_of, op
from tir.ir.nodes import Stmt
from tir.ir.program import Program
from tir.ir.stmt import BOUND, Body, For, LoopKind, Unravel
from tir.ir.traversal import find, rebuild, variables
from tir.ir.tree import Path, bound_by, paths


def pieces(root: object) -> set[str]:
    return {name for unravel in find(root, Unravel) for name in unravel.pieces}


def is_piece(loop: For | Unravel) -> bool:
    return isinstance(loop, For) and loop.var in pieces(loop)


def visible_vars(path: Path) -> list[str]:
    """The variables that name an iteration of these loops in a proof."""
    return bound_by(tuple(loop for loop in path if not is_piece(loop)))


def original_loops(body: Body) -> Body:
    """The body with each chain of pieces replaced by its original loops.

    The innermost keeps the id of the Unravel.
    """

    def visit(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, For):
            return stmt
        if not is_piece(stmt):
            return replace(stmt, body=rebuild(stmt.body, visit))
        chain = [stmt]
        while isinstance(last := chain[-1].body[0], For):
            chain.append(last)
        assert isinstance(last, Unravel)
        # Pieces out of order, like pieces on threads, are right only if no iteration depends on
        # another.
        kinds: set[LoopKind] = {loop.kind for loop in chain}
        unordered = (
            bool(kinds & {"parallel", *BOUND}) or tuple(loop.var for loop in chain) != last.pieces
        )
        kind: LoopKind = (
            "parallel" if unordered else "vectorized" if "vectorized" in kinds else "serial"
        )
        result = rebuild(last.body, visit)
        for depth, (var, extent) in enumerate(
            zip(last.vars[::-1], last.extents[::-1], strict=True)
        ):
            result = (
                For(var, 0, extent, result, kind, id=-last.id * 64 - depth if depth else last.id),
            )
        return result[0]

    return rebuild(body, visit) if pieces(body) else body


def unravel_fault(program: Program, nest: Stmt) -> str | None:
    """Why the pieces of some fused loop do not stand for its original loops, if they do not."""
    for unravel, path in paths((nest,)):
        if not isinstance(unravel, Unravel):
            continue
        chain = [
            loop
            for loop in path[-len(unravel.pieces) :]
            if isinstance(loop, For) and len(loop.body) == 1
        ]
        names = (
            f"the pieces ({', '.join(unravel.pieces)}) of the loop over ({', '.join(unravel.vars)})"
        )
        if sorted(loop.var for loop in chain) != sorted(unravel.pieces) or variables(unravel) & set(
            unravel.pieces
        ):
            return (
                f"{names} must stay directly inside one another, because their extents are"
                " symbolic; split by a constant instead"
            )
        facts = Facts.of(program)
        room, needed = product(loop.stop for loop in chain), product(unravel.extents)
        fixed = all(loop.start == 0 and is_invariant(loop.stop) for loop in chain) and all(
            map(is_invariant, unravel.extents)
        )
        nonempty = [op(">", one, 0) for one in (needed, *unravel.extents)]
        covered = all_of([op(">=", room, needed), *(op(">", loop.stop, 0) for loop in chain)])
        if not fixed or not facts.given(nonempty).proves(covered):
            return f"{names} do not cover it"
        if len(unravel.extents) > 1 and not all(
            facts.proves(op(">=", extent, 0)) for extent in unravel.extents
        ):
            return f"an extent of the loop over ({', '.join(unravel.vars)}) can be negative"
    return None
