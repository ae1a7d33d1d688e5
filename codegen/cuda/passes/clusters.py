"""Checks that the two blocks of a cluster can share their multicast loads."""

from tir.analysis.facts import Facts
from tir.codegen.cuda.nodes import AXES, located
from tir.codegen.nodes import Call, Let, Raw, head_of
from tir.errors import TargetLimit
from tir.ir.dtypes import truth
from tir.ir.expr import Expr, Var, dtype_of, negate, op
from tir.ir.nodes import Stmt
from tir.ir.stmt import BLOCK_AXES, Body
from tir.ir.traversal import find
from tir.ir.tree import substitute
from tir.targets.registry import intrinsic_named

ALONG = BLOCK_AXES[0]  # neighbours along this axis form a cluster


def multicasts(body: Body) -> list[Call]:
    return [call for call in find(body, Call) if intrinsic_named(call.intrinsic).blocks > 1]


def check_pairs(issuer: Body, extents: dict[str, Expr], facts: Facts) -> None:
    """Both blocks must step through their rings alike, and ask for the same multicast boxes.

    `issuer` is the code of the thread that issues TMA loads.
    """
    count, shared = extents[ALONG], multicasts(issuer)
    if not isinstance(count, int) or count % 2:
        raise TargetLimit(
            f"{shared[0].intrinsic} pairs the blocks along {ALONG}, so their number must be an even"
            f" constant, not {count}"
        )
    for axis in AXES:
        facts = facts.over(axis, 0, extents[axis])
    facts = facts.given([op("==", Var(ALONG) % 2, 0)])
    for stmt, path, _ in located(issuer):
        if not isinstance(stmt, Raw) and stmt not in shared:
            continue
        for expr in _deciding(stmt, path):
            if not facts.proves(_agree(expr, substitute(expr, {ALONG: Var(ALONG) + 1}))):
                raise TargetLimit(
                    f"{shared[0].intrinsic} needs each two neighbours along {ALONG} to run the same"
                    f" loops and to load the same tiles, but `{expr}` may differ between them"
                )


def _deciding(stmt: Stmt, path: Body) -> list[Expr]:
    """All that decides how often a statement runs and what it loads, with no variable of a Let."""
    found: list[Expr] = []
    if isinstance(stmt, Call):
        found += [
            *stmt.guards,
            *(index for load in stmt.operands.values() for index in load.indices),
        ]
    for outer in reversed(path):
        if isinstance(outer, Let):
            found = [substitute(expr, {outer.var: outer.value}) for expr in found]
        else:
            found += head_of(outer)
    return found


def _agree(one: Expr, other: Expr) -> Expr:
    if dtype_of(one) is truth:
        return op("or", op("and", one, other), negate(op("or", one, other)))
    return op("==", one, other)
