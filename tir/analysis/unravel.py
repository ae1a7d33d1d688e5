"""How proofs see a loop that isl cannot express: as the loops that it came from.

The loops that really run are the *pieces* of an `Unravel`.
"""

from dataclasses import replace

from tir.analysis.facts import Facts
from tir.ir.arith import is_invariant, product
from tir.ir.expr import all_of, op
from tir.ir.nodes import Stmt
from tir.ir.program import Program
from tir.ir.stmt import BOUND, Body, For, LoopKind, Unravel
from tir.ir.traversal import find, rebuild, variables
from tir.ir.tree import Path, bound_by, paths

IDS_PER_UNRAVEL = 64  # more than the deepest nest has loops


def pieces(root: object) -> set[str]:
    """The variables of the pieces of each Unravel in a statement or a body."""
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
        chain, unravel = _chain(stmt)
        kind = _original_kind(chain, unravel)
        result = rebuild(unravel.body, visit)
        innermost_first = reversed(list(zip(unravel.vars, unravel.extents, strict=True)))
        for height, (var, extent) in enumerate(innermost_first):
            result = (For(var, 0, extent, result, kind, id=_original_id(unravel, height)),)
        return result[0]

    return rebuild(body, visit) if pieces(body) else body


def _chain(outermost: For) -> tuple[list[For], Unravel]:
    """The pieces from this one inwards, and their Unravel."""
    chain, inner = [outermost], outermost.body[0]
    while isinstance(inner, For):
        chain.append(inner)
        inner = inner.body[0]
    assert isinstance(inner, Unravel)
    return chain, inner


def _original_kind(chain: list[For], unravel: Unravel) -> LoopKind:
    """What the original loops must promise for these pieces to be right."""
    kinds = {loop.kind for loop in chain}
    is_permuted = tuple(loop.var for loop in chain) != unravel.pieces
    # Pieces out of order, like pieces on threads, need iterations that are independent.
    if is_permuted or kinds & {"parallel", *BOUND}:
        return "parallel"
    return "vectorized" if "vectorized" in kinds else "serial"


def _original_id(unravel: Unravel, height: int) -> int:
    """The id of the original loop that has `height` others inside it.

    The innermost stands for the Unravel. The others get negative ids, which no real loop has, and
    from which `unravel_id` finds the Unravel again.
    """
    return -unravel.id * IDS_PER_UNRAVEL - height if height else unravel.id


def unravel_id(original_id: int) -> int:
    """The id of the Unravel that an original loop with a negative id was made from."""
    return -original_id // IDS_PER_UNRAVEL


def unravel_fault(program: Program, nest: Stmt) -> str | None:
    """Why the pieces of some fused loop do not stand for its original loops, if they do not."""
    for stmt, path in paths((nest,)):
        if isinstance(stmt, Unravel) and (fault := _pieces_fault(program, stmt, path)):
            return fault
    return None


def _pieces_fault(program: Program, unravel: Unravel, path: Path) -> str | None:
    nearest = path[-len(unravel.pieces) :]
    chain = [loop for loop in nearest if isinstance(loop, For) and len(loop.body) == 1]
    original = f"the loop over ({', '.join(unravel.vars)})"
    subject = f"the pieces ({', '.join(unravel.pieces)}) of {original}"
    is_chain = sorted(loop.var for loop in chain) == sorted(unravel.pieces)
    if not is_chain or variables(unravel) & set(unravel.pieces):
        return (
            f"{subject} must stay directly inside one another, because their extents are symbolic;"
            " split by a constant instead"
        )

    facts = Facts.of(program)
    stops = [loop.stop for loop in chain]
    room, needed = product(stops), product(unravel.extents)
    starts_at_zero = all(loop.start == 0 for loop in chain)
    is_fixed = starts_at_zero and all(map(is_invariant, (*stops, *unravel.extents)))
    nonempty = [op(">", extent, 0) for extent in (needed, *unravel.extents)]
    covered = all_of([op(">=", room, needed), *(op(">", stop, 0) for stop in stops)])
    if not is_fixed or not facts.given(nonempty).proves(covered):
        return f"{subject} do not cover it"
    if len(unravel.extents) > 1:  # two negative extents would have a positive product
        if not all(facts.proves(op(">=", extent, 0)) for extent in unravel.extents):
            return f"an extent of {original} can be negative"
    return None
