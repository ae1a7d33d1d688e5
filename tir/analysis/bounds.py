"""Whether accesses stay inside their buffers."""

import functools

from tir.analysis.formula import Formula, holds, is_opaque
from tir.analysis.sites import Access, sites
from tir.analysis.witness import VERBS, Witness, element
from tir.ir.arith import in_range, is_affine
from tir.ir.expr import Expr, Load, Op, Size, Var, all_of
from tir.ir.program import Program
from tir.ir.stack import recursive
from tir.ir.traversal import find


@functools.lru_cache(maxsize=4096)
def outside(access: Access) -> Formula:
    """The executions in which an access may leave its buffer."""
    axes = zip(access.indices, access.model.shapes[access.buffer], strict=True)
    tests = [test for index, extent in axes for test in in_range(index, 0, extent)]
    return access.executions.intersect(holds(all_of(tests), False))


def _is_static(access: Access, astray: Formula) -> bool:
    """Whether a point of `astray` is a fault of the program.

    A guard on indices that isl cannot read may exclude it. A guard on data alone excuses nothing.
    """
    if not access.model.exact or not all(map(is_affine, access.indices)):
        return False
    if any(not is_affine(guard) and _compares_indices(guard) for guard in access.guards):
        return False
    return not is_opaque(astray)


def _compares_indices(test: Expr) -> bool:
    hard = [node for node in find(test, Op) if node.dtype.kind == "b" and not is_affine(node)]
    return any(map(_has_bare_index, hard))


@recursive
def _has_bare_index(expr: Expr) -> bool:
    """Whether a loop's variable or a size stands in an expression, other than inside a load."""
    if isinstance(expr, Op):
        return any(map(_has_bare_index, expr.args))
    return isinstance(expr, Var | Size)


def out_of_bounds(program: Program, *keys: str) -> str | None:
    """An access that falls outside its buffer whatever the data, in words.

    `keys` are as for `sites`.
    """
    for site in sites(program, *keys):
        for access in site.model.accesses:
            astray = outside(access)
            if not astray.is_empty() and _is_static(access, astray):
                return _described(access, Witness(astray))
    return None


def _described(access: Access, witness: Witness) -> str:
    shape = ", ".join(str(witness.value(extent)) for extent in access.model.shapes[access.buffer])
    who = witness.execution(access.model)
    what = element(access.buffer, [witness.value(index) for index in access.indices])
    return f"{witness.sizes()}{who} {VERBS[access.kind]} {what}, outside its shape [{shape}]."


def unproved_accesses(program: Program, *keys: str) -> dict[str, set[Load]]:
    """By block, the accesses that only a check at run time can keep in bounds."""
    return {
        site.name: {access.load for access in site.model.accesses if not outside(access).is_empty()}
        for site in sites(program, *keys)
    }
