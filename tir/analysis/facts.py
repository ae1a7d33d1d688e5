"""What is known at one place in a program."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from tir.analysis.formula import ALWAYS, Formula, all_hold, holds, in_range, relation, sample
from tir.ir.arith import Ranges, is_affine, simplify, simplify_op, within
from tir.ir.expr import FALSE, TRUE, Expr, Op, Size, Var, conjuncts, is_const, negate, number, op
from tir.ir.nodes import per_node
from tir.ir.operators import COMPARISONS
from tir.ir.program import Buffer, Program
from tir.ir.stmt import For, Unravel
from tir.ir.traversal import rewrite, size_names
from tir.ir.tree import Path

T = TypeVar("T")


@per_node
def context(program: Program) -> tuple[Expr, ...]:
    """What every call guarantees of the sizes."""
    shapes = [
        extent for param in program.params if isinstance(param, Buffer) for extent in param.shape
    ]
    return conjuncts(
        *(
            op(">=", one, 0)
            for one in (*map(Size, size_names((program.params, program.assumptions))), *shapes)
        ),
        *program.assumptions,
    )


@dataclass(frozen=True)
class Facts:
    formula: Formula = ALWAYS
    ranges: Ranges = field(default_factory=dict)

    @staticmethod
    def of(program: Program, path: Path = ()) -> Facts:
        return functools.reduce(Facts.inside, path, Facts().given(context(program)))

    def given(self, tests: Iterable[Expr]) -> Facts:
        return Facts(all_hold(tests, self.formula), self.ranges)

    def over(self, var: str, start: Expr, stop: Expr) -> Facts:
        return Facts(
            all_hold(in_range(Var(var), start, stop), self.formula),
            within(self.ranges, var, start, stop),
        )

    def inside(self, loop: For | Unravel) -> Facts:
        if isinstance(loop, For):
            return self.over(loop.var, loop.start, loop.stop)
        facts = self
        for var, extent in zip(loop.vars, loop.extents, strict=True):
            facts = facts.over(var, 0, extent)
        return facts

    def proves(self, test: Expr) -> bool:
        test = simplify(test, self.ranges)
        return (is_const(test) and bool(number(test))) or bool(
            self.formula.intersect(holds(test, False)).is_empty()
        )

    def allow(self, tests: Iterable[Expr]) -> bool:
        """Whether the tests may all hold at once."""
        return not all_hold(tests, self.formula).is_empty()

    def counterexample(self, test: Expr) -> dict[Expr, int] | None:
        return sample(self.formula.intersect(holds(test, False)))

    def decide(self, root: T) -> T:
        """Like `simplify`, with every comparison, minimum and maximum of indices that the facts
        settle folded too.
        """

        def rule(node: Op) -> Expr | None:
            tidy = simplify_op(node, self.ranges)
            if (
                tidy is not None
                or node.name not in (*COMPARISONS, "minimum", "maximum")
                or not is_affine(node)
            ):
                return tidy
            if node.name in COMPARISONS:
                return TRUE if self.proves(node) else FALSE if self.proves(negate(node)) else None
            least, greatest = node.args if node.name == "minimum" else node.args[::-1]
            return (
                node.args[0]
                if self.proves(op("<=", least, greatest))
                else node.args[1]
                if self.proves(op(">=", least, greatest))
                else None
            )

        return rewrite(root, rule, Op)

    def nearest_sizes(self, wanted: dict[str, int]) -> dict[str, int] | None:
        """Sizes that the facts allow, each in turn as near to the wanted one as can be, and above
        it if possible.
        """
        formula, found = self.formula, {}
        for name, value in wanted.items():
            own = all_hold([op("==", Var(name), Size(name))], formula)
            values, above = (
                relation(one, [], [name]).range()
                for one in (own, all_hold([op(">=", Size(name), value)], own))
            )
            if values.is_empty():
                return None
            found[name] = (
                values.dim_max_val(0) if above.is_empty() else above.dim_min_val(0)
            ).to_python()
            formula = formula.intersect(holds(op("==", Size(name), found[name])))
        return found
