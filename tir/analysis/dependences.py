"""The dependences of one nest, and the orders that they allow. Rules plan with these.

Nothing here is trusted: the gate proves whatever is then proposed.
"""

from __future__ import annotations

import functools
import graphlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from tir.analysis.dataflow import is_private
from tir.analysis.formula import (
    IN,
    OUT,
    Relation,
    all_hold,
    coalesced,
    equal,
    isl,
    named,
    only,
    piecewise,
    relation,
)
from tir.analysis.order import access_pairs
from tir.analysis.sites import Site, conflicts, runs_before, sites
from tir.ir.dtypes import index
from tir.ir.expr import Expr, dtype_of, select
from tir.ir.program import Program
from tir.ir.stmt import For
from tir.ir.traversal import variables

# For each block, some indices that are written in its loops.
Rows: TypeAlias = Mapping[str, Sequence[Expr]]


class Dependences:
    """Neighbouring blocks in one loop form a *unit*, which stays together.

    So a scalar that passes from one to the next is no dependence. Nor is there one between updates
    with the same reducer. The nest must be outermost, and its inits blocks of their own.
    """

    def __init__(self, program: Program, nest: For) -> None:
        self.sites = sites(program, nest.id)
        self.unit_of: dict[str, Site] = {}  # a unit goes by its first block
        for at, site in enumerate(self.sites):
            before = self.sites[at - 1]
            is_next = at > 0 and before.position[:-1] == site.position[:-1]
            self.unit_of[site.name] = self.unit_of[before.name] if is_next else site
        self.units = list(dict.fromkeys(self.unit_of.values()))

        self.pairs: dict[tuple[Site, Site], Relation] = {}
        local = {name for name in self._written() if self._is_local(program, name)}
        for first, a, second, b in access_pairs(self.sites, updates_commute=True):
            key = self.unit_of[first.name], self.unit_of[second.name]
            if a.buffer in local or (pairs := conflicts(a, b) & runs_before(*key)).is_empty():
                continue
            self.pairs[key] = coalesced(self.pairs[key] | pairs if key in self.pairs else pairs)

    def _written(self) -> set[str]:
        return {site.model.block.target.buffer for site in self.sites}

    def _is_local(self, program: Program, buffer: str) -> bool:
        unit, *others = {self.unit_of[site.name] for site in self.sites if site.accesses(buffer)}
        return not others and is_private(program, buffer, unit.loops[-1].id)

    def band(self) -> dict[str, tuple[Expr, ...]]:
        """The outermost permutable band that isl's scheduler finds. It may have no rows.

        No row's value falls along any dependence. So the rows can be tiled and put in any order.
        """
        node = self._schedule().get_root().child(0)
        rows: dict[Site, list[Expr]] = {unit: [] for unit in self.units}
        if node.get_type() == isl.schedule_node_type.band:
            found: list[Relation] = []
            node.band_get_partial_schedule_union_map().foreach_map(found.append)
            by_name = {times.get_tuple_name(IN): times for times in found}
            for unit in self.units:
                names = [f"%{at}" for at in range(node.band_n_member())]
                rows[unit] = [0] * len(names)
                if unit.name in by_name:  # or else it never runs
                    times = named(by_name[unit.name].reset_tuple_id(IN), unit.model.vars, names)
                    rows[unit] = [_value(times, unit.model.vars, name) for name in names]
        return {site.name: tuple(rows[self.unit_of[site.name]]) for site in self.sites}

    def _schedule(self) -> Any:
        domain, validity = isl.UnionSet("{}"), isl.UnionMap("{}")
        for site in self.sites:
            domain = domain.union(_points(site).set_tuple_name(self.unit_of[site.name].name))
        is_box = not variables([site.model.bounds for site in self.sites])
        for (first, second), pairs in self.pairs.items():
            if is_box:  # its bounds make no order legal, and can make the search take minutes
                pairs = coalesced(pairs.gist_domain(_points(first)).gist_range(_points(second)))
            pairs = pairs.set_tuple_name(IN, first.name).set_tuple_name(OUT, second.name)
            validity = validity.union(pairs)
        context = isl.DEFAULT_CONTEXT
        context.set_schedule_whole_component(1)
        return isl.ScheduleConstraints.on_domain(domain).set_validity(validity).compute_schedule()

    def are_independent(self, rows: Rows) -> bool:
        """Whether no dependence joins executions for which these rows differ."""
        return all(pairs.is_subset(self._ties(rows, *key)) for key, pairs in self.pairs.items())

    def ranks(self, rows: Rows) -> dict[str, int] | None:
        """An order of the blocks' units, for executions that these rows do not tell apart.

        It is None if two units would each have to come first.
        """
        sorter = graphlib.TopologicalSorter(dict.fromkeys(self.units, ()))
        for (first, second), pairs in self.pairs.items():
            if first is not second and not pairs.is_disjoint(self._ties(rows, first, second)):
                sorter.add(second, first)
        try:
            order = list(sorter.static_order())
        except graphlib.CycleError:
            return None
        return {name: order.index(unit) for name, unit in self.unit_of.items()}

    def rising_rows(
        self, options: Mapping[str, Sequence[Expr]], outer: Rows
    ) -> Iterator[dict[str, Expr]]:
        """Each way to pick one of its options for each unit, so that no dependence falls.

        Those that the `outer` rows carry do not count. Earlier options come first.
        """
        units = [self.unit_of[name] for name in options]

        @functools.cache
        def rises(first: Site, a: Expr, second: Site, b: Expr) -> bool:
            if (first, second) not in self.pairs:
                return True
            pairs = self.pairs[first, second] & self._ties(outer, first, second)
            return bool(pairs.is_disjoint(_values(first, [a]).lex_gt_map(_values(second, [b]))))

        def extend(picked: dict[Site, Expr]) -> Iterator[dict[str, Expr]]:
            if len(picked) == len(units):
                yield {name: picked[unit] for name, unit in self.unit_of.items()}
                return
            unit = units[len(picked)]
            for value in dict.fromkeys(options[unit.name]):
                more = {**picked, unit: value}
                if all(rises(unit, value, *x) and rises(*x, unit, value) for x in more.items()):
                    yield from extend(more)

        return extend({})

    def _ties(self, rows: Rows, first: Site, second: Site) -> Relation:
        ours, theirs = (_values(unit, rows[unit.name]) for unit in (first, second))
        return ours.apply_range(theirs.reverse())


def _values(unit: Site, row: Sequence[Expr]) -> Relation:
    """From a unit's executions to the values of some indices. A test counts as 0 or 1."""
    names = [f"%{at}" for at in range(len(row))]
    values = [value if dtype_of(value) is index else select(value, 1, 0) for value in row]
    return relation(all_hold(equal(names, values)), unit.model.vars, names)


def _points(site: Site) -> Any:
    return relation(site.model.domain, [], site.model.vars).range()


def _value(times: Any, loops: Sequence[str], name: str) -> Expr:
    return piecewise(relation(only(times, [*loops, name]), [], [name]).range().dim_min(0))
