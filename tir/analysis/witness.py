"""Counterexamples, in words."""

from collections.abc import Sequence

from tir.analysis.formula import Formula, Relation, named, sample
from tir.analysis.sites import Access, Model
from tir.ir.expr import Expr, Size, Var, is_const
from tir.ir.traversal import rewrite

VERBS = {"read": "reads", "write": "writes", "update": "updates"}
WORST = (
    " An index, bound or guard here depends on data or is not affine, so this assumes the worst."
)


class Witness:
    """One point of a formula that is not empty."""

    def __init__(self, formula: Formula) -> None:
        point = sample(formula)
        assert point is not None
        self.point = point

    @staticmethod
    def of_pair(pairs: Relation, first: Model, second: Model) -> "Witness":
        """The variables of the second execution carry a prime."""
        return Witness(named(pairs, first.vars, [f"{var}'" for var in second.vars]))

    def value(self, expr: Expr, prime: str = "") -> Expr:
        """The expression at this point. What depends on data stays as it is."""

        def number_for(node: Expr) -> int | None:
            return self.point.get(Var(node.name + prime) if isinstance(node, Var) else node)

        return rewrite(expr, number_for)

    def values(self, names: Sequence[str]) -> list[Expr]:
        return [self.value(Var(name)) for name in names]

    def execution(self, model: Model, prime: str = "") -> str:
        return instance(model, [self.value(axis.value, prime) for axis in model.block.axes])

    def element(self, first: Access, second: Access | None = None) -> str:
        """The element that the first execution touches, and so the second if there is one.

        An index that data decides for both is `?`.
        """
        spellings = [[self.value(index) for index in first.indices]]
        if second is not None:
            spellings.append([self.value(index, "'") for index in second.indices])
        indices = [next(filter(is_const, both), "?") for both in zip(*spellings, strict=True)]
        return element(first.buffer, indices)

    def sizes(self) -> str:
        """An opening such as "with N=3, ", or nothing."""
        values = [f"{atom}={value}" for atom, value in self.point.items() if isinstance(atom, Size)]
        return f"with {', '.join(sorted(values))}, " if values else ""

    def dependence(self, first: Access, second: Access) -> str:
        """As in "block A at (i=2, j=0) reads A[1, 1], which (i=1, j=1) writes"."""
        earlier = self.execution(first.model)
        if first.model is second.model:
            earlier = earlier.partition(" at ")[2]
        later, what = self.execution(second.model, "'"), self.element(first, second)
        clause = f"{later} {VERBS[second.kind]} {what}"
        return f"{self.sizes()}{clause}, which {earlier} {VERBS[first.kind]}"


def instance(model: Model, values: Sequence[Expr]) -> str:
    pairs = zip(model.block.axes, values, strict=True)
    place = ", ".join(f"{axis.name}={value}" for axis, value in pairs)
    return f"block {model.block.name} at ({place})" if place else f"block {model.block.name}"


def element(buffer: str, indices: Sequence[object]) -> str:
    return f"{buffer}[{', '.join(map(str, indices)) or '()'}]"


def caveat(*accesses: Access) -> str:
    return "" if all(access.exact for access in accesses) else WORST
