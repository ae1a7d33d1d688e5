"""What a padded block's extra iterations touch, and the fills that make their terms neutral."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tir.analysis.folding import fold, is_identity
from tir.analysis.formula import Formula, all_hold, conditions, holds, only
from tir.analysis.regions import Region, accesses_of, union
from tir.analysis.sites import element_vars, site_of
from tir.ir.dtypes import DType
from tir.ir.expr import Expr, Load, Var, cast, const, op
from tir.ir.inits import init_name
from tir.ir.program import Program
from tir.ir.stmt import Block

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
        """The elements that the block names, in bounds or not, after or before it grew."""
        program = self.padded if padded else self.real
        accesses = accesses_of(program, self.block, buffer, kinds)
        names = element_vars(len(self.real.buffers[buffer].shape))
        parts = [
            only(access.attempts, [*self.outer, *names])
            for access in accesses
            if access.load in self.tracked
        ]
        return Region(union(parts), names, self.outer)

    def grows(self, buffer: str) -> bool:
        """Whether the extra iterations name elements that the real ones do not."""
        return not self._all_elements(buffer).is_subset(self._real_elements(buffer))

    def goes_negative(self, buffer: str, axis: int) -> bool:
        region = self.elements(buffer, padded=True)
        is_negative = op("<", Var(region.names[axis]), 0)
        return not region.formula.is_disjoint(holds(is_negative))

    def real_tests(self, buffer: str) -> tuple[Expr, ...]:
        """What tells the real elements from the padding, in `element_vars`."""
        return conditions(self._real_elements(buffer), self._all_elements(buffer))

    def spoils_init(self, beyond: Expr) -> bool:
        """Whether the init writes a real element in an execution where `beyond` holds."""
        return not self._writing_real(init_name(self.block), beyond).is_empty()

    def filled_loads(self, beyond: Expr) -> set[Load] | None:
        """The loads that see only padding wherever `beyond` holds and a real element is written.

        None if there are no such executions.
        """
        executions = self._writing_real(self.block, beyond)
        if executions.is_empty():
            return None
        loads, seeing_data = set(), set()
        for access in site_of(self.padded, self.block).model.accesses:
            if access.kind == "read" and access.load in self.tracked:
                loads.add(access.load)
                seen = access.attempts.intersect(executions)
                if not seen.is_disjoint(self._real_elements(access.buffer)):
                    seeing_data.add(access.load)
        return loads - seeing_data

    def _real_elements(self, buffer: str) -> Formula:
        return self.elements(buffer, padded=False).formula

    def _all_elements(self, buffer: str) -> Formula:
        return self.elements(buffer, padded=True).formula

    def _writing_real(self, block: str, beyond: Expr) -> Formula:
        """The executions of the grown block, or of its init, that write a real element."""
        model = site_of(self.padded, block).model
        write = model.accesses[-1]
        extra_writes = all_hold([beyond], write.attempts)
        return only(extra_writes.intersect(self._real_elements(write.buffer)), model.vars)


def choose_fills(
    block: Block, filled: Sequence[Collection[Load]]
) -> tuple[dict[str, Expr], list[bool]]:
    """The fill for each buffer that makes a reduction's term neutral in the most cases.

    A case is a set of loads that read their fills while the others read data. For each case, it
    also gives whether the term is then neutral.
    """
    assert block.reducer is not None
    dtypes = {load.buffer: load.dtype for loads in filled for load in loads}
    searched = sorted(dtypes)[:MOST_FILLED]

    def is_neutral(loads: Collection[Load], fills: dict[str, Expr]) -> bool:
        known = {load: fills.get(load.buffer, const(0, load.dtype)) for load in loads}
        return is_identity(block, cast(fold(block.value, known), block.target.dtype))

    best_fills: dict[str, Expr] = {}
    best_verdicts = [False] * len(filled)
    for values in itertools.product(*(_candidates(dtypes[name]) for name in searched)):
        fills = dict(zip(searched, values, strict=True))
        verdicts = [is_neutral(loads, fills) for loads in filled]
        if sum(verdicts) > sum(best_verdicts):
            best_fills, best_verdicts = fills, verdicts
        if all(best_verdicts):
            break
    return best_fills, best_verdicts


def _candidates(dtype: DType) -> list[Expr]:
    return list(dict.fromkeys(const(value, dtype) for value in (0, 1, *dtype.limits, -1)))
