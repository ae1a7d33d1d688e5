"""What is known at one place in a program."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import TypeVar

from tir.analysis.formula import ALWAYS, Formula, all_hold, holds, is_possible, relation, sample
from tir.ir.arith import (
    NO_RANGES,
    Ranges,
    in_range,
    interval,
    is_affine,
    simplify,
    simplify_op,
    within,
)
from tir.ir.expr import FALSE, TRUE, Expr, Op, Size, Var, conjuncts, is_const, negate, number, op
from tir.ir.nodes import per_node
from tir.ir.operators import COMPARISONS
from tir.ir.program import Buffer, Program
from tir.ir.stmt import For, Unravel
from tir.ir.traversal import LEAVES, find, rebuild, size_names
from tir.ir.tree import Path, ranges_of

T = TypeVar("T")
MOST_BRANCHES = 16
MOST_CASES = 64  # in facts that only serve to simplify; each later question is asked of each case


@per_node
def context(program: Program) -> tuple[Expr, ...]:
    """What every call guarantees of the sizes."""
    counts: list[Expr] = list(map(Size, size_names((program.params, program.assumptions))))
    for param in program.params:
        if isinstance(param, Buffer):
            counts += param.shape
    return conjuncts(*(op(">=", count, 0) for count in counts), *program.assumptions)


def is_intricate(test: Expr) -> bool:
    """Whether a condition has so many alternatives that its opposite is too large for isl."""
    branches = [node for node in find(test, Op) if node.name in ("or", "select")]
    return len(branches) > MOST_BRANCHES


def _with_plain_tests(tests: Iterable[Expr], formula: Formula) -> Formula:
    for test in tests:
        if is_intricate(test):
            continue
        own = holds(test)
        if own.n_basic_set() == 1 or own.n_basic_set() * formula.n_basic_set() <= MOST_CASES:
            formula = all_hold([test], formula)
    return formula


class Facts:
    """Intervals settle most questions, so `formula` is only computed when one needs isl."""

    def __init__(self, formula: Formula = ALWAYS, ranges: Ranges = NO_RANGES) -> None:
        self.ranges = ranges
        # The formula, or the facts that these extend and the change that makes it of theirs.
        self._source: Formula | tuple[Facts, Callable[[Formula], Formula]] = formula
        self._decisions: dict[Op, Expr] = {}

    @property
    def formula(self) -> Formula:
        waiting, facts = [], self
        while isinstance(source := facts._source, tuple):
            waiting.append((facts, source[1]))
            facts = source[0]
        for facts, change in reversed(waiting):
            facts._source = source = change(source)
        return source

    @staticmethod
    def of(program: Program, path: Path = ()) -> Facts:
        return functools.reduce(Facts.inside, path, Facts().given(context(program)))

    def _extended(self, change: Callable[[Formula], Formula], ranges: Ranges) -> Facts:
        extended = Facts(ranges=ranges)
        extended._source = self, change
        return extended

    def given(self, tests: Iterable[Expr]) -> Facts:
        return self._extended(functools.partial(all_hold, tuple(tests)), self.ranges)

    def knowing(self, tests: Iterable[Expr]) -> Facts:
        """As `given`, less the tests that would make too many cases. It may then prove less."""
        return self._extended(functools.partial(_with_plain_tests, tuple(tests)), self.ranges)

    def over(self, var: str, start: Expr, stop: Expr) -> Facts:
        change = functools.partial(all_hold, in_range(Var(var), start, stop))
        return self._extended(change, within(self.ranges, var, start, stop))

    def naming(self, var: str, value: Expr) -> Facts:
        """With a variable that stands for an affine index."""
        change = functools.partial(all_hold, [op("==", Var(var), value)])
        return self._extended(change, {**self.ranges, var: interval(value, self.ranges)})

    def inside(self, loop: For | Unravel) -> Facts:
        facts = self
        for var, start, stop in ranges_of(loop):
            facts = facts.over(var, start, stop)
        return facts

    def proves(self, test: Expr) -> bool:
        test = simplify(test, self.ranges)
        if is_const(test) and number(test):
            return True
        return not is_possible(test, False, self.formula)

    def allow(self, tests: Iterable[Expr]) -> bool:
        """Whether the tests may all hold at once."""
        return not all_hold(tests, self.formula).is_empty()

    def counterexample(self, test: Expr) -> dict[Expr, int] | None:
        return sample(self.formula.intersect(holds(test, False)))

    def decide(self, root: T) -> T:
        """Simplifies, and folds each comparison, minimum and maximum that the facts settle."""
        if isinstance(root, LEAVES):
            return root
        if not isinstance(root, Op):
            return rebuild(root, self.decide)
        if root not in self._decisions:
            inner: Expr = rebuild(root, self.decide)
            decided = self._decided(inner) if isinstance(inner, Op) else None
            self._decisions[root] = inner if decided is None else decided
        return self._decisions[root]  # type: ignore[return-value]

    def _decided(self, node: Op) -> Expr | None:
        simpler = simplify_op(node, self.ranges)
        if simpler is not None:
            return simpler
        if node.name in COMPARISONS and is_affine(node):
            if self.proves(node):
                return TRUE
            return FALSE if self.proves(negate(node)) else None
        if node.name in ("minimum", "maximum") and is_affine(node):
            first, second = node.args
            low, high = (first, second) if node.name == "minimum" else (second, first)
            if self.proves(op("<=", low, high)):
                return first
            return second if self.proves(op(">=", low, high)) else None
        return None

    def nearest_sizes(self, wanted: dict[str, int]) -> dict[str, int] | None:
        """Sizes that the facts allow, each in turn as near to the wanted one as can be, and above
        it if possible.
        """
        formula, found = self.formula, {}
        for name, value in wanted.items():
            own = all_hold([op("==", Var(name), Size(name))], formula)
            allowed = relation(own, [], [name]).range()
            if allowed.is_empty():
                return None
            above = relation(all_hold([op(">=", Size(name), value)], own), [], [name]).range()
            nearest = allowed.dim_max_val(0) if above.is_empty() else above.dim_min_val(0)
            found[name] = nearest.to_python()
            formula = formula.intersect(holds(op("==", Size(name), found[name])))
        return found
