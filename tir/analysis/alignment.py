"""Guesses the origins of blocks that were written by hand.

A wrong guess only makes a proof fail.
"""

from tir.analysis.formula import Formula, all_hold, equal, isl, named, only, piecewise, relation
from tir.analysis.origins import Origin, Origins, changed_sites
from tir.analysis.sites import Model
from tir.analysis.statements import same_statement
from tir.ir.arith import is_affine, simplify
from tir.ir.dtypes import index
from tir.ir.expr import Expr, Load, Op, Var, cast, dtype_of, op
from tir.ir.program import Program
from tir.ir.stack import recursive
from tir.ir.stmt import Block
from tir.ir.tree import substitute


def inferred_origins(before: Program, after: Program) -> Origins:
    """A block stands for an old one that differs only in indices, of its own name if it can.

    A peeled loop has other names.
    """
    old, new = changed_sites(before, after)
    models = {site.name: site.model for site in old}
    origins = {}
    for site in new:
        alike = [one for one in models.values() if _equations(one, site.model) is not None]
        alike.sort(
            key=lambda one: (
                one.block.name != site.name,
                not same_statement(one.block, site.model.block),
            )
        )
        if origin := alike[0] if alike else models.get(site.name):
            origins[site.name] = Origin(origin.block.name, _old_loops(origin, site.model))
    return origins


def _equations(old: Model, new: Model) -> list[tuple[Expr, Expr]] | None:
    """Indices in the old loops and in the new that must be equal, or None if the blocks differ in
    more than indices.
    """
    a, b = old.block, new.block
    if same_statement(a, b):
        return _bound_alike(a, b)
    if a.reducer != b.reducer or len(a.when) != len(b.when):
        return None
    parts = [
        substitute((one.target, cast(one.value, one.target.dtype), *one.when), one.bindings)
        for one in (a, b)
    ]
    found = [pair for two in zip(*parts, strict=True) for pair in _aligned(*two)]
    return None if None in found else [pair for pair in found if pair is not None]


def _bound_alike(old: Block, new: Block) -> list[tuple[Expr, Expr]]:
    return [
        (value, new.bindings[axis]) for axis, value in old.bindings.items() if axis in new.bindings
    ]


@recursive
def _aligned(a: Expr, b: Expr) -> list[tuple[Expr, Expr] | None]:
    """The indices that stand in the same places of two expressions, and None for each place where
    they differ otherwise.
    """
    if dtype_of(a) is dtype_of(b) is index and is_affine(a) and is_affine(b):
        return [(a, b)]
    match a, b:
        case (Load(name, parts), Load(other, others)) | (Op(name, parts), Op(other, others)):
            if name == other and len(parts) == len(others):
                return [pair for two in zip(parts, others, strict=True) for pair in _aligned(*two)]
    return [] if a == b else [None]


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
    points = named(domain, [], list(primed.values()))
    points = all_hold(
        (
            op("==", substitute(a, {var: Var(primed[var]) for var in primed}), b)
            for a, b in equations
        ),
        points,
    )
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
