"""Whether accesses stay inside their buffers."""

import functools

from tir.analysis.formula import Formula, holds, in_range, is_opaque
from tir.analysis.sites import Access, sites
from tir.analysis.witness import VERBS, Witness, element
from tir.ir.arith import is_affine
from tir.ir.expr import Expr, Load, Op, Size, Var, all_of
from tir.ir.program import Program
from tir.ir.stack import recursive
from tir.ir.traversal import find


@functools.lru_cache(maxsize=4096)
def outside(access: Access) -> Formula:
    """The executions in which an access may leave its buffer."""
    shape = access.model.shapes[access.buffer]
    tests = [
        test
        for one, extent in zip(access.indices, shape, strict=True)
        for test in in_range(one, 0, extent)
    ]
    return access.executions.intersect(holds(all_of(tests), False))


def _is_static(access: Access, astray: Formula) -> bool:
    """Whether a point of `astray` is a fault of the program.

    A guard on data alone does not excuse one.
    """
    beyond_isl = any(not is_affine(guard) and _compares_indices(guard) for guard in access.guards)
    return (
        access.model.exact
        and all(map(is_affine, access.indices))
        and not beyond_isl
        and not is_opaque(astray)
    )


def _compares_indices(test: Expr) -> bool:
    return any(
        node.dtype.kind == "b" and not is_affine(node) and any(map(_bare_index, node.args))
        for node in find(test, Op)
    )


@recursive
def _bare_index(expr: Expr) -> bool:
    """Whether a loop variable or a size counts in an expression other than as an index of a
    load.
    """
    return (
        any(map(_bare_index, expr.args)) if isinstance(expr, Op) else isinstance(expr, Var | Size)
    )


def out_of_bounds(program: Program, *keys: str) -> str | None:
    """An access that falls outside its buffer whatever the data, in words.

    `keys` are as for `sites`.
    """
    for site in sites(program, *keys):
        for access in site.model.accesses:
            if not (astray := outside(access)).is_empty() and _is_static(access, astray):
                witness = Witness(astray)
                shape = ", ".join(
                    str(witness.value(extent)) for extent in site.model.shapes[access.buffer]
                )
                what = element(access.buffer, [witness.value(one) for one in access.indices])
                return (
                    f"{witness.sizes()}{witness.execution(site.model)} {VERBS[access.kind]} {what},"
                    f" outside its shape [{shape}]."
                )
    return None


def unproved_accesses(program: Program, *keys: str) -> dict[str, set[Load]]:
    """By block, the accesses that only a check at run time can keep in bounds."""
    return {
        site.name: {access.load for access in site.model.accesses if not outside(access).is_empty()}
        for site in sites(program, *keys)
    }
