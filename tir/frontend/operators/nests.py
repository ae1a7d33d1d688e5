"""Writes one loop nest around a store or a reduction.

The expressions speak of loops by the names in their `Extents`. The draft renames a loop whose name
is taken, and the expressions follow.
"""

from collections.abc import Mapping

from tir.ir.expr import Expr, Load, Var
from tir.ir.tree import substitute
from tir.text import reductions
from tir.text.draft import Draft

Extents = Mapping[str, Expr]  # of loops from 0, by their variables, outermost first


def element_at(loops: Extents) -> tuple[Var, ...]:
    """The indices of a buffer that has an element for each iteration of these loops."""
    return tuple(map(Var, loops))


def write_store(
    draft: Draft, target: Load, value: Expr, outer: Extents, name: str | None = None
) -> None:
    """`target = value`, inside the outer loops."""
    with draft.grid(outer) as outer_vars:
        draft.add(name, substitute(target, outer_vars), substitute(value, outer_vars))


def write_reduction(
    draft: Draft,
    target: Load,
    reducer: str,
    term: Expr,
    outer: Extents,
    reduced: Extents,
    name: str | None = None,
) -> None:
    """`target = tir.<reducer>(term for the reduced loops)`, inside the outer loops."""
    with draft.grid(outer) as outer_vars:

        def renamed_term(reduced_vars: dict[str, Var]) -> Expr:
            return substitute(term, outer_vars | reduced_vars)

        terms = reductions.grid_terms(draft, reduced, renamed_term)
        reductions.assign(draft, substitute(target, outer_vars), reducer, terms, name)
