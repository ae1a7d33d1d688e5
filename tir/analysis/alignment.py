"""Guesses the origins of blocks that were written by hand.

A wrong guess only makes a proof fail.
"""

from collections.abc import Iterable
from typing import TypeAlias

from tir.analysis.formula import Formula, all_hold, equal, isl, named, only, piecewise, relation
from tir.analysis.origins import Origin, Origins, changed_sites
from tir.analysis.sites import Model
from tir.analysis.statements import matching_parts, same_statement
from tir.ir.arith import is_affine, simplify
from tir.ir.dtypes import index
from tir.ir.expr import Expr, Var, cast, dtype_of, op
from tir.ir.program import Program
from tir.ir.stack import recursive
from tir.ir.stmt import Block
from tir.ir.tree import substitute

# An index in the old loops and one in the new, which must be equal.
Equations: TypeAlias = list[tuple[Expr, Expr]]


def inferred_origins(before: Program, after: Program) -> Origins:
    """A block stands for an old one that differs only in indices, of its own name if it can.

    A peeled loop has other names.
    """
    old, new = changed_sites(before, after)
    models = {site.name: site.model for site in old}
    origins = {}
    for site in new:
        alike = [one for one in models.values() if _equations(one, site.model) is not None]
        named_alike = [one for one in alike if one.block.name == site.name]
        spelled_alike = [one for one in alike if same_statement(one.block, site.model.block)]
        origin = next(iter(named_alike + spelled_alike + alike), models.get(site.name))
        if origin is not None:
            origins[site.name] = Origin(origin.block.name, _old_loops(origin, site.model))
    return origins


def _equations(old: Model, new: Model) -> Equations | None:
    """What makes two blocks do the same. It is None if they differ in more than indices."""
    a, b = old.block, new.block
    if same_statement(a, b):
        return _bound_alike(a, b)
    if a.reducer != b.reducer or len(a.when) != len(b.when):
        return None
    return _aligned(zip(_in_loops(a), _in_loops(b), strict=True))


def _in_loops(block: Block) -> tuple[Expr, ...]:
    parts = (block.target, cast(block.value, block.target.dtype), *block.when)
    return substitute(parts, block.bindings)


def _bound_alike(old: Block, new: Block) -> Equations:
    shared = [axis for axis in old.bindings if axis in new.bindings]
    return [(old.bindings[axis], new.bindings[axis]) for axis in shared]


@recursive
def _aligned(pairs: Iterable[tuple[Expr, Expr]]) -> Equations | None:
    """The indices that stand in the same places of two expressions, if nothing else differs."""
    equations = []
    for a, b in pairs:
        if dtype_of(a) is dtype_of(b) is index and is_affine(a) and is_affine(b):
            equations.append((a, b))
        elif (parts := matching_parts(a, b)) is not None:
            inner = _aligned(parts)
            if inner is None:
                return None
            equations += inner
        elif a != b:
            return None
    return equations


def _old_loops(old: Model, new: Model) -> dict[str, Expr]:
    """Solves the equations for the old loops' variables.

    One that they leave open is taken to have kept its name.
    """
    equations = _equations(old, new)
    if equations is None:  # the proof will say how the stores differ
        equations = _bound_alike(old.block, new.block)
    if set(old.vars) == set(new.vars) and all(a == b for a, b in equations):
        return {}
    values = {a.name: simplify(b) for a, b in reversed(equations) if isinstance(a, Var)}
    primed = {var: f"{var}'" for var in old.vars}
    domain = isl.Map.from_range(relation(old.domain, [], old.vars).range())
    priming = {var: Var(name) for var, name in primed.items()}
    tests = [op("==", substitute(a, priming), b) for a, b in equations]
    points = all_hold(tests, named(domain, [], list(primed.values())))
    for var in old.vars:
        if var not in values:
            values[var] = _solved(points, primed[var], new, Var(var) if var in new.vars else None)
        points = all_hold(equal([primed[var]], [values[var]]), points)
    return values


def _solved(points: Formula, name: str, new: Model, otherwise: Expr | None) -> Expr:
    own = relation(only(points, [*new.vars, name]), [], [name]).range()
    if own.is_empty() or (otherwise is not None and not own.is_singleton()):
        return 0 if otherwise is None else otherwise
    return piecewise(own.dim_min(0))
