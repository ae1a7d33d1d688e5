"""Whether 64 or 128 bits hold an integer, and what a kernel must test of its sizes for that.

An answer of yes may rest on the sizes. The question then records what it has assumed, and the pass
in integers.py turns that into a test.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from tir.codegen.passes.growth import ZERO, Monomial, Polynomial, Scope, divides
from tir.ir.dtypes import i64
from tir.ir.expr import Expr
from tir.ir.intervals import is_within

NARROW, WIDE = i64.limits, (-(2**127), 2**127 - 1)
# What tests in doubles allow. The rest of the range is room for their rounding.
MOST_NARROW, MOST_WIDE = 9.2e18, 1.7e38
COMMON_SIZE = 2**10  # a test of the sizes is only worth making if sizes like this pass it
LARGE_SIZE = 2**24  # a kernel refuses no sizes up to this for want of 128 bits
MOST_FACTOR = 2**16  # by which a number may exceed a count of iterations, and still be taken to fit
MOST_CONSTANT = 2**60  # that may be added to such a number


@dataclass
class SizeTests:
    """What the whole kernel assumes of its sizes, and tests before it starts."""

    counts: set[Monomial]  # the products of sizes that count some nest's iterations
    narrow: Polynomial = ZERO  # a bound that must fit in 64 bits
    wide: Polynomial = ZERO  # one that must fit in 128
    refusals: list[Expr] = field(default_factory=list)  # other tests on which the call fails

    def is_modest(self, bound: Polynomial) -> bool:
        """Whether 64 bits hold a bound in every call that would ever finish."""
        return all(self._is_modest_term(*term) for term in bound.terms.items())

    def _is_modest_term(self, monomial: Monomial, factor: float) -> bool:
        if not monomial:
            return factor <= MOST_CONSTANT
        return factor <= MOST_FACTOR and (len(monomial) == 1 or divides(monomial, self.counts))


@dataclass
class Version:
    """One version of a nest: that for small sizes, or that for all which the kernel accepts."""

    kernel: SizeTests
    taken: set[str]  # the names in use
    for_small_sizes: bool = False
    assumed: Polynomial = ZERO  # if it is for small sizes, a bound that must fit in 64 bits


@dataclass(frozen=True)
class Widths:
    """Answers for the integers at one place in one version of a nest."""

    version: Version
    scope: Scope

    def is_always_narrow(self, expr: Expr) -> bool:
        """Whether 64 bits hold an integer, at all sizes that the kernel will now accept."""
        if is_within(self.scope.bounds(expr), NARROW):
            return True
        bound, kernel = self.scope.growth(expr).magnitude, self.version.kernel
        if fits := kernel.is_modest(bound):
            kernel.narrow = kernel.narrow.union(bound)
        return fits

    def is_narrow(self, expr: Expr) -> bool:
        """Whether 64 bits hold an integer, at all sizes that this version will now be for."""
        if self.is_always_narrow(expr):
            return True
        bound, version = self.scope.growth(expr).magnitude, self.version
        if fits := version.for_small_sizes and bound.at(COMMON_SIZE) < MOST_NARROW:
            version.assumed = version.assumed.union(bound)
        return fits

    def is_commonly_narrow(self, expr: Expr) -> bool:
        """Whether 64 bits hold an integer at common sizes. This assumes nothing."""
        if is_within(self.scope.bounds(expr), NARROW):
            return True
        return self.scope.growth(expr).magnitude.at(COMMON_SIZE) < MOST_NARROW

    def is_wide(self, expr: Expr) -> bool:
        """Whether 128 bits hold an integer, at all sizes that the kernel will now accept."""
        if is_within(self.scope.bounds(expr), WIDE) or self.is_narrow(expr):
            return True
        bound, kernel = self.scope.growth(expr).magnitude, self.version.kernel
        if fits := bound.at(LARGE_SIZE) < MOST_WIDE / MOST_FACTOR:
            kernel.wide = kernel.wide.union(bound)
        return fits
