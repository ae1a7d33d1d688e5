"""Pairs the blocks after a step with those before it.

A primitive says where its blocks come from. That is only a hint: a wrong one makes a proof fail,
and never makes one pass.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

from tir.analysis.formula import Relation, all_hold, equal, relation
from tir.analysis.sites import Site, nest_sites
from tir.ir.expr import Expr, Var
from tir.ir.inits import init_name
from tir.ir.program import Program
from tir.ir.stmt import Block
from tir.ir.traversal import find
from tir.ir.tree import substitute

T = TypeVar("T")


@dataclass(frozen=True)
class Origin:
    """The old block that a new one stands for, or None.

    `loops` writes the old loops' variables in the new ones.
    """

    block: str | None
    loops: Mapping[str, Expr] = field(default_factory=dict)


# By the name of the new block or init. One that is left out stands for the old one of its name, in
# loops of the same names.
Origins: TypeAlias = Mapping[str, Origin]


def origins_in(root: object, loops: Mapping[str, Expr]) -> dict[str, Origin]:
    """For the blocks in a statement and their inits, when each keeps its name and some of its loops
    get new variables.
    """
    names = [name for block in find(root, Block) for name in (block.name, init_name(block.name))]
    return {name: Origin(name, loops) for name in names}


@dataclass(frozen=True, eq=False)
class Pairing:
    """A new block and its origin.

    `loops` has just the old variables that do not keep their values.
    """

    old: Site
    new: Site
    loops: Mapping[str, Expr]

    def in_new_loops(self, root: T) -> T:
        return substitute(root, self.loops) if self.loops else root

    @property
    def is_unchanged(self) -> bool:
        old, new = self.old.model, self.new.model
        if self.loops:
            return False
        if old is new:
            return True
        return (old.block, old.ranges, old.shapes) == (new.block, new.ranges, new.shapes)

    @functools.cached_property
    def to_old(self) -> Relation:
        """From the new executions to the old ones."""
        old, new = self.old.model, self.new.model
        primed = primed_names(old.vars)
        values = self.in_new_loops(tuple(map(Var, old.vars)))
        return relation(all_hold(equal(primed, values), new.domain), new.vars, primed)


def changed_span(before: Program, after: Program) -> tuple[range, range]:
    """The outermost statements of each program, less those that they share at either end."""
    old, new = before.body, after.body
    shortest, first, last = min(len(old), len(new)), 0, 0
    while first < shortest and old[first] is new[first]:
        first += 1
    while first + last < shortest and old[-1 - last] is new[-1 - last]:
        last += 1
    return range(first, len(old) - last), range(first, len(new) - last)


def changed_sites(before: Program, after: Program) -> tuple[list[Site], list[Site]]:
    """Those in the `changed_span` of each program."""
    old_span, new_span = changed_span(before, after)
    old = [site for at in old_span for site in nest_sites(before, at)]
    new = [site for at in new_span for site in nest_sites(after, at)]
    return old, new


def paired(
    old: Sequence[Site], new: Sequence[Site], origins: Origins
) -> tuple[list[Pairing], list[Site]]:
    """The new blocks with their origins, and those that have none."""
    by_name = {site.name: site for site in old}
    pairings, strangers = [], []
    for site in new:
        origin = origins.get(site.name, Origin(site.name))
        if origin.block not in by_name:
            strangers.append(site)
            continue
        source = by_name[origin.block]
        loops = {
            var: value
            for var, value in origin.loops.items()
            if var in source.model.vars and value != Var(var)
        }
        pairings.append(Pairing(source, site, loops))
    return pairings, strangers


def primed_names(names: Iterable[str]) -> list[str]:
    return [f"{name}'" for name in names]
