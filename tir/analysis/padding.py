"""What the extra iterations of a padded block touch, and the fills that make their terms
neutral.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tir.analysis.formula import all_hold, conditions, holds, only
from tir.analysis.regions import Region, accesses_of, union
from tir.analysis.sites import element_vars, site_of
from tir.ir.dtypes import DType
from tir.ir.expr import Expr, Load, Op, Var, cast, const, is_const, number, op
from tir.ir.inits import init_name
from tir.ir.operators import identity
from tir.ir.program import Program
from tir.ir.stmt import Block
from tir.ir.traversal import rewrite

MOST_FILLED = 5  # buffers whose fills are searched together; the rest hold 0


@dataclass(frozen=True)
class Growth:
    """One block, before and after its loops grew. Only accesses among `tracked` are looked at."""

    real: Program
    padded: Program
    block: str
    outer: Sequence[str]  # the loops around the copies
    tracked: Collection[Load]

    def elements(
        self, buffer: str, padded: bool, kinds: Collection[str] = ("read", "write", "update")
    ) -> Region:
        found = accesses_of(self.padded if padded else self.real, self.block, buffer, kinds)
        names = element_vars(len(self.real.buffers[buffer].shape))
        return Region(
            union(
                only(one.attempts, [*self.outer, *names])
                for one in found
                if one.load in self.tracked
            ),
            names,
            self.outer,
        )

    def grows(self, buffer: str) -> bool:
        return not self.elements(buffer, True).formula.is_subset(
            self.elements(buffer, False).formula
        )

    def goes_negative(self, buffer: str, axis: int) -> bool:
        region = self.elements(buffer, True)
        return not region.formula.is_disjoint(holds(op("<", Var(region.names[axis]), 0)))

    def is_real(self, buffer: str) -> tuple[Expr, ...]:
        """What tells the real elements from the padding, in `element_vars`."""
        return conditions(self.elements(buffer, False).formula, self.elements(buffer, True).formula)

    def spoils_init(self, beyond: Expr) -> bool:
        return self._reaching(init_name(self.block), beyond) is not None

    def filled_loads(self, beyond: Expr) -> set[Load] | None:
        """The loads that see only padding in the executions where `beyond` holds and a real element
        is written.

        None if there are no such executions.
        """
        if (executions := self._reaching(self.block, beyond)) is None:
            return None
        reads = [
            one
            for one in site_of(self.padded, self.block).model.accesses
            if one.kind == "read" and one.load in self.tracked
        ]
        sees_data = {
            one.load
            for one in reads
            if not one.attempts.intersect(executions).is_disjoint(
                self.elements(one.buffer, False).formula
            )
        }
        return {one.load for one in reads} - sees_data

    def _reaching(self, block: str, beyond: Expr) -> object:
        model = site_of(self.padded, block).model
        write = model.accesses[-1]
        reaching = only(
            all_hold([beyond], write.attempts).intersect(
                self.elements(write.buffer, False).formula
            ),
            model.vars,
        )
        return None if reaching.is_empty() else reaching


def fold(expr: Expr, known: Mapping[Load, Expr]) -> Expr:
    """An expression with some loads known.

    It is a constant only if it is that for all other data, inf and NaN included.
    """

    def rule(node: object) -> Expr | None:
        match node:
            case Load():
                return known.get(node)
            case Op("select", (_, then, otherwise), dtype) if then == otherwise:
                return cast(then, dtype)
            case Op("*" | "&" | "//", args, dtype) if not dtype.is_float and any(
                is_const(arg) and number(arg) == 0 for arg in args
            ):
                return const(0, dtype)
        return None

    return rewrite(expr, rule)


def _candidates(dtype: DType) -> list[Expr]:
    return list(dict.fromkeys(const(value, dtype) for value in (0, 1, *dtype.limits, -1)))


def choose_fills(
    block: Block, filled: Sequence[Collection[Load]]
) -> tuple[dict[str, Expr], list[bool]]:
    """A fill for each buffer, and for each set of loads, whether the term is neutral when just
    those read the fill.
    """
    assert block.reducer is not None
    dtype = block.target.dtype
    neutral = number(const(identity(block.reducer, dtype), dtype))
    buffers = dict(
        sorted(
            {(load.buffer, load.dtype) for loads in filled for load in loads},
            key=lambda pair: pair[0],
        )[:MOST_FILLED]
    )
    best: tuple[dict[str, Expr], list[bool]] = {}, [False] * len(filled)
    for values in itertools.product(*map(_candidates, buffers.values())):
        fills = dict(zip(buffers, values, strict=True))
        terms = [
            cast(
                fold(
                    block.value,
                    {load: fills.get(load.buffer, const(0, load.dtype)) for load in loads},
                ),
                dtype,
            )
            for loads in filled
        ]
        verdicts = [is_const(term) and number(term) == neutral for term in terms]
        if sum(verdicts) > sum(best[1]):
            best = fills, verdicts
        if all(best[1]):
            break
    return best
