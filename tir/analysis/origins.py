"""Pairs the blocks after a step with those before it, and proves that the same executions run.

A primitive says where its blocks come from. That is only a hint: a wrong one makes a proof fail,
and never makes one pass.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

from tir.analysis.formula import Formula, Relation, all_hold, equal, in_range, isl, named, relation
from tir.analysis.sites import Model, Site, nest_sites
from tir.analysis.witness import WORST, Witness
from tir.ir.arith import is_affine, simplify
from tir.ir.dtypes import index
from tir.ir.expr import Expr, Op, Var, dtype_of, op
from tir.ir.inits import init_name
from tir.ir.program import Program
from tir.ir.stack import recursive
from tir.ir.stmt import Block
from tir.ir.traversal import find, variables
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
        return not self.loops and (
            old is new or (old.block, old.ranges, old.shapes) == (new.block, new.ranges, new.shapes)
        )

    @functools.cached_property
    def to_old(self) -> Relation:
        """From the new executions to the old ones."""
        old, new = self.old.model, self.new.model
        primed = _primed(old.vars)
        values = self.in_new_loops(tuple(map(Var, old.vars)))
        return relation(all_hold(equal(primed, values), new.domain), new.vars, primed)


def changed_span(before: Program, after: Program) -> tuple[range, range]:
    """The outermost statements of each program, less those at the start and at the end that the two
    share.
    """
    old, new = before.body, after.body
    shortest, first, last = min(len(old), len(new)), 0, 0
    while first < shortest and old[first] is new[first]:
        first += 1
    while first + last < shortest and old[-1 - last] is new[-1 - last]:
        last += 1
    return range(first, len(old) - last), range(first, len(new) - last)


def changed_sites(before: Program, after: Program) -> tuple[list[Site], list[Site]]:
    old, new = changed_span(before, after)
    return [site for at in old for site in nest_sites(before, at)], [
        site for at in new for site in nest_sites(after, at)
    ]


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


def changed_executions(old: Sequence[Site], pairings: Sequence[Pairing]) -> str | None:
    """An execution that is lost, gained or repeated, in words, or None if the new ones are the old
    ones, one for one.
    """
    parts: dict[str, list[Pairing]] = {site.name: [] for site in old}
    for pairing in pairings:
        parts[pairing.old.name].append(pairing)
    for name, own in parts.items():
        if not own:
            return f"block {name} would be gone."
        if len(own) == 1 and own[0].is_unchanged:
            continue
        for part in own:
            used = variables(part.in_new_loops(tuple(map(Var, part.old.model.vars))))
            if missing := used - set(part.new.model.vars):
                return (
                    f"block {part.new.name} would no longer run in loop {min(missing)}, nor in any"
                    " that stands for it."
                )
        if len(own) == 1 and _is_plainly_one_for_one(own[0]):
            continue
        if fault := _unmatched_execution(own):
            return fault
    return None


def _primed(names: Iterable[str]) -> list[str]:
    return [f"{name}'" for name in names]


def _kept_vars(part: Pairing) -> set[str]:
    return set(part.old.model.vars) - set(part.loops)


def _is_plainly_one_for_one(part: Pairing) -> bool:
    """Leaves out the conditions that the step only carried over.

    The rest is small, and alike for all blocks in a loop.
    """
    old, new, kept = part.old.model, part.new.model, _kept_vars(part)
    carried = [
        test
        for var, start, stop in old.ranges
        if var in kept
        for test in in_range(Var(var), start, stop)
    ]
    spelled = {test: simplify(part.in_new_loops(test)) for test in (*carried, *old.block.where)}
    common = set(spelled.values()) & set(simplify(new.conditions))
    old_tests = tuple(test for test in old.conditions if spelled.get(test) not in common)
    new_tests = tuple(test for test in new.conditions if simplify(test) not in common)
    own = tuple(var for var in new.vars if var not in kept)
    if not (old_tests or new_tests or own or part.loops):
        return True
    return all(map(is_affine, (*old_tests, *new_tests))) and _is_bijection(
        old_tests, new_tests, own, tuple(part.loops.items()), old.known
    )


@functools.lru_cache(maxsize=1024)
def _is_bijection(
    old: tuple[Expr, ...],
    new: tuple[Expr, ...],
    own: tuple[str, ...],
    loops: tuple[tuple[str, Expr], ...],
    known: tuple[Expr, ...],
) -> bool:
    values = dict(loops)
    if not all(map(is_affine, values.values())):
        return False
    mapping = _mapping((*known, *new), own, values)
    return bool(
        mapping.is_injective() and mapping.range().is_equal(_points((*known, *old), list(values)))
    )


def _mapping(tests: Iterable[Expr], own: Sequence[str], values: Mapping[str, Expr]) -> Relation:
    primed = _primed(values)
    return relation(all_hold((*tests, *equal(primed, values.values()))), own, primed)


def _points(tests: Iterable[Expr], names: Sequence[str]) -> Relation:
    return relation(all_hold(tests), [], names).range()


def _unmatched_execution(parts: Sequence[Pairing]) -> str | None:
    """What isl cannot express, such as a bound `Start[i]`, is an unknown that must be spelled alike
    before and after.
    """
    old, kept = parts[0].old.model, set.intersection(*map(_kept_vars, parts))
    moved = [var for var in old.vars if var not in kept]
    unknowns: dict[Expr, Var] = {}
    old_tests = [
        _abstracted(test, lambda part: unknowns.setdefault(part, Var(f"(unknown {len(unknowns)})")))
        for test in old.conditions
    ]
    caveat = WORST if unknowns else ""
    wanted = _points((*old.known, *old_tests), moved)
    left = wanted
    for part in parts:
        new = part.new.model
        strays: list[Expr] = []
        names = {simplify(part.in_new_loops(unknown)): name for unknown, name in unknowns.items()}

        def name_of(
            unknown: Expr, names: Mapping[Expr, Var] = names, strays: list[Expr] = strays
        ) -> Expr:
            if simplify(unknown) not in names:
                strays.append(unknown)
            return names.get(simplify(unknown), 0)

        new_tests = [_abstracted(test, name_of) for test in new.conditions]
        values = {var: part.loops.get(var, Var(var)) for var in moved}
        if strays := strays + [value for value in values.values() if not is_affine(value)]:
            return (
                f"`{strays[0]}` would decide where block {new.block.name} runs, which it did"
                f" not.{WORST}"
            )
        own = [var for var in new.vars if var not in kept]
        mapping = _mapping((*old.known, *new_tests), own, values)
        if not (extra := mapping.subtract_range(wanted)).is_empty():
            return (
                f"{_one_of(named(extra, own, _primed(moved)), new)} would run, which it did"
                f" not.{caveat}"
            )
        twins = mapping.apply_range(mapping.reverse())
        repeats = twins.intersect(isl.Map.lex_gt(twins.get_space().domain())).domain()
        repeats = repeats.union(mapping.subtract_range(left).domain())
        if not repeats.is_empty():
            return (
                f"{_one_of(named(isl.Map.from_range(repeats), [], own), new)} would run"
                f" twice.{caveat}"
            )
        left = left.subtract(mapping.range())
    if not left.is_empty():
        return (
            f"{_one_of(named(isl.Map.from_range(left), [], moved), old)} would no longer"
            f" run.{caveat}"
        )
    return None


def _one_of(executions: Formula, model: Model) -> str:
    witness = Witness(executions)
    return f"{witness.sizes()}{witness.execution(model)}"


@recursive
def _abstracted(expr: Expr, name_of: Callable[[Expr], Expr]) -> Expr:
    """An index or a test that is affine, once each of its least parts that are not has a name."""
    if is_affine(expr):
        return expr
    if isinstance(expr, Op) and expr.name != "cast":
        placeholders = [
            arg if is_affine(arg) else _stand_in(arg, Var("(unknown)")) for arg in expr.args
        ]
        if all(_is_index_or_test(arg) for arg in expr.args) and is_affine(
            op(expr.name, *placeholders)
        ):
            return op(expr.name, *(_abstracted(arg, name_of) for arg in expr.args))
    return _stand_in(expr, name_of(expr))


def _is_index_or_test(expr: Expr) -> bool:
    return dtype_of(expr) is index or dtype_of(expr).kind == "b"


def _stand_in(expr: Expr, name: Expr) -> Expr:
    return op(">", name, 0) if dtype_of(expr).kind == "b" else name
