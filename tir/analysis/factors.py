"""Takes the term of a sum apart, for the online softmax and its kin.

One part is what a loop can add up as it goes. The others are factors that all the terms of a row
share, and that must wait for the loop's end.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from tir.analysis.definitions import definition, opened
from tir.analysis.exponentials import growth_rate, is_at_most_one
from tir.analysis.facts import Facts
from tir.analysis.folding import fold, is_number, is_zero
from tir.errors import ProgramError
from tir.ir.arith import is_affine
from tir.ir.dtypes import DType, promote
from tir.ir.expr import (
    Expr,
    Load,
    Op,
    Scalar,
    all_of,
    cast,
    conjuncts,
    const,
    dtype_of,
    is_const,
    negate,
    number,
    op,
    select,
)
from tir.ir.program import Program
from tir.ir.rounding import unrounded
from tir.ir.stack import recursive
from tir.ir.traversal import find, rebuild, remake, rewrite, variables
from tir.ir.tree import touched

Tests: TypeAlias = tuple[Expr, ...]


@dataclass(frozen=True)
class Rate:
    """The function `exp(factor * (value - base))`, or the same with exp2."""

    function: str
    factor: float
    dtype: DType

    def of(self, value: Expr, base: Expr) -> Expr:
        gap = cast(value, self.dtype) - cast(base, self.dtype)
        return op(self.function, gap if self.factor == 1 else gap * const(self.factor, self.dtype))

    def times(self, other: Rate) -> Rate:
        """The product of the two functions, written with this one's exponential."""
        if other.function == self.function:
            scale = 1.0
        else:
            scale = math.log(2) if other.function == "exp2" else math.log(2) ** -1
        factor = self.factor + other.factor * scale
        return Rate(self.function, factor, promote(self.dtype, other.dtype))


def base_of(extreme: Expr) -> Expr:
    """What weights are relative to: the running extreme, or 0 while that is infinite.

    Otherwise the terms `[-inf, -inf, 1, 2]` would give NaN.
    """
    return select(is_finite(extreme), extreme, const(0, dtype_of(extreme)))


def repair_of(rate: Rate, old: Expr, base: Expr) -> Expr:
    """The factor that takes a running sum from weights relative to the `old` extreme to `base`."""
    return select(is_finite(old), rate.of(old, base), const(1, rate.dtype))


def is_finite(value: Expr) -> Expr:
    return op("<", abs(value), const(math.inf, dtype_of(value)))


@dataclass(frozen=True)
class Extreme:
    """The running maximum or minimum that a sum follows."""

    term: Expr
    result: Load
    sign: int  # 1 for a maximum, and -1 for a minimum
    has_extra_terms: bool  # whether it also runs over terms that the sum's loops leave out
    # Stores `rate.of(term, base_of(result))` for each term, and gives the element that holds it.
    weight: Callable[[Rate], Load]


class DeferredFactor(NamedTuple):
    """A factor that all the terms of a row share, which is applied to the finished sum."""

    operator: str  # "*" or "/"
    value: Expr
    tests: Tests  # a term has the factor only where these hold


@dataclass
class Factors:
    """Takes one sum's term apart. All expressions are in the axes of that sum."""

    program: Program
    facts: Facts
    read_rows: Tests  # hold for the rows that anything reads; the others may become anything
    summed_axes: set[str]
    unfinished: set[str]  # the buffers that are not final inside the loop
    extreme: Extreme | None
    base_two: bool = False  # whether every weight is an exp2

    # What `running_part` has found so far.
    deferred: list[DeferredFactor] = field(default_factory=list)
    rates: list[Rate] = field(default_factory=list)  # of the weights in the running part
    opened: set[str] = field(default_factory=set)  # temporaries whose definitions were relied on

    @recursive
    def running_part(self, expr: Expr, tests: Tests = ()) -> Expr:
        """The part of an expression that stays in the loop. The rest goes to `deferred`.

        The expression is evaluated only where the tests hold.
        """
        if self._is_final(expr):
            return expr
        if self._is_of_row(expr):
            self._defer("*", expr, tests)
            return const(1, dtype_of(expr))
        match expr:
            case Load():
                value = self._definition(expr)
                if value is not None:
                    return self.running_part(value, tests)
            case Op("cast" | "neg", (operand,), dtype):
                if dtype.is_float and dtype_of(operand).is_float:
                    return remake(expr, (self.running_part(operand, tests),))
            case Op("rounded", (product,)):
                # It loses a factor, so it is no longer the value that was stored.
                return self.running_part(product, tests)
            case Op("*", args, dtype) if dtype.is_float:
                parts = [self.running_part(arg, tests) for arg in args]
                kept = [cast(part, dtype) for part in parts if not is_number(part, 1)]
                return functools.reduce(operator.mul, kept) if kept else const(1, dtype)
            case Op("/", (top, bottom)) if self._is_final(bottom):
                return op("/", self.running_part(top, tests), bottom)
            case Op("/", (top, bottom), dtype) if self._is_of_row(bottom):
                running = cast(self.running_part(top, tests), dtype)
                self._defer("/", bottom, tests)
                return running
            case Op("**", (base, power)) if is_number(power, 2):
                return self.running_part(op("*", base, base), tests)
            case Op("select", (test, then, otherwise), dtype) if self._is_final(test):
                if is_zero(otherwise):
                    return cast(self._masked(test, then, tests), dtype)
                if is_zero(then):
                    return cast(self._masked(negate(test), otherwise, tests), dtype)
            case Op("exp" | "exp2" as name, (power,), dtype) if self.extreme:
                match self._definition(power) if isinstance(power, Load) else power:
                    case Op("select", (test, real, fill)) if is_number(fill, -math.inf):
                        # Padding makes the exponent -inf, which is the same as making the weight 0.
                        masked = select(test, op(name, real), const(0, dtype))
                        return self.running_part(masked, tests)
                return self._weight(expr, self.extreme, tests)
            case Op("**", (base, _)) if self.extreme and is_const(base) and number(base) > 0:
                return self._weight(expr, self.extreme, tests)
        raise self._no_factor(expr)

    def _no_factor(self, expr: Expr) -> ProgramError:
        changing = min(touched(expr) & self.unfinished)
        return ProgramError(
            f"no factor repairs a running sum of `{expr}` when {changing} changes: the terms would"
            " each need their own. It takes products, quotients, and exponentials of a running"
            " maximum's or minimum's own terms"
        )

    def _is_final(self, expr: Expr) -> bool:
        return not touched(expr) & self.unfinished

    def _is_of_row(self, expr: Expr) -> bool:
        """Whether an expression is the same for all the terms of a row."""
        return not variables(expr) & self.summed_axes

    def _defer(self, operator: str, value: Expr, tests: Tests) -> None:
        self.deferred.append(DeferredFactor(operator, value, conjuncts(*self.read_rows, *tests)))

    def _definition(self, load: Load) -> Expr | None:
        value = definition(self.program, load)
        if value is not None:
            self.opened.add(load.buffer)
        return value

    def _masked(self, test: Expr, arm: Expr, tests: Tests) -> Expr:
        """The running part of `arm if test else 0`."""
        earlier_rates = len(self.rates)
        running = self.running_part(arm, (*tests, *conjuncts(test)))
        if self.extreme and self._is_masked_too(self.extreme, (*tests, negate(test))):
            weights = [self.extreme.weight(rate) for rate in self.rates[earlier_rates:]]
            zeros = {weight: const(0, weight.dtype) for weight in weights}
            reads_only_weights = set(find(running, Load)) <= zeros.keys()
            if reads_only_weights and is_zero(fold(running, zeros)):
                return running  # the weights are 0 under the mask already
        return select(test, running, const(0, dtype_of(running)))

    def _is_masked_too(self, extreme: Extreme, tests: Tests) -> bool:
        """Whether the extreme's term is its identity, an infinity, where the tests hold."""
        return is_number(self._given(extreme.term, tests), -extreme.sign * math.inf)

    def _given(self, expr: Expr, tests: Tests) -> Expr:
        """An expression in a form for comparing. A selection that the tests decide is its arm."""
        known = conjuncts(*map(self._opened, tests))
        facts = self.facts.given(known)

        def is_sure(test: Expr) -> bool:
            if test in known:
                return True
            return all(
                part in known or (is_affine(part) and facts.proves(part))
                for part in conjuncts(test)
            )

        def rule(node: Op) -> Expr | None:
            match node:
                case Op("select", (test, then, _)) if is_sure(test):
                    return cast(then, node.dtype)
                case Op("select", (test, _, otherwise)) if is_sure(negate(test)):
                    return cast(otherwise, node.dtype)
            return None

        return rewrite(self._opened(expr), rule, Op)

    def _opened(self, expr: Expr) -> Expr:
        """Puts in the definitions of temporaries, except of those that have one value a row."""

        def is_wanted(load: Load) -> bool:
            if self._is_of_row(load):
                return False
            self.opened.add(load.buffer)
            return True

        return unrounded(opened(self.program, expr, is_wanted))

    def _weight(self, exponential: Op, extreme: Extreme, tests: Tests) -> Expr:
        """The running part of an exponential `f(x)` of the extreme's term `x`.

        That is `f(x) / f(extreme)`, which cannot overflow and is the same whatever else f uses.
        The factor `f(extreme)` is deferred.
        """
        known = conjuncts(*self.read_rows, *tests)
        variable = Scalar("(term)", dtype_of(extreme.term))
        function = self._as_function(exponential, extreme.term, variable, known)
        if variable not in find(function, Scalar) or not self._is_of_row(function):
            raise ProgramError(
                f"`{exponential}` is not a function of `{extreme.term}`, of which"
                f" {extreme.result.buffer} is the extreme, so it could overflow before that is"
                " final"
            )
        slope = growth_rate(function, variable)
        if slope is None:
            raise self._no_factor(exponential)
        if slope * extreme.sign <= 0:
            raise ProgramError(
                f"`{exponential}` is not greatest at {extreme.result}, so it could overflow before"
                " that is final"
            )
        final = cast(extreme.result, variable.dtype)
        greatest = rewrite(function, lambda scalar: final if scalar == variable else None, Scalar)
        if not self._is_among_terms(extreme, tests):
            self._require_at_most_one(greatest, extreme, known)
        self._defer("*", greatest, tests)

        dtype = promote(extreme.result.dtype, exponential.dtype)
        rate = Rate("exp2" if exponential.name == "exp2" else "exp", slope, dtype)
        if self.base_two:
            rate = Rate("exp2", 0, dtype).times(rate)
        self.rates.append(rate)
        return cast(extreme.weight(rate), exponential.dtype)

    def _as_function(self, exponential: Op, term: Expr, variable: Scalar, known: Tests) -> Op:
        """An exponential with `variable` for each part that equals `term` where `known` holds."""
        wanted = self._given(term, known)

        def visit(node: Expr) -> Expr:
            if self._is_of_row(node):
                return node
            decided = self._given(node, known)
            if decided == wanted:
                return variable
            match node:
                case Op("select", (_, then, _)) if decided == self._given(then, known):
                    return cast(visit(then), node.dtype)
                case Load():
                    value = self._definition(node)
                    return node if value is None else visit(value)
            return rebuild(node, visit)

        return rebuild(exponential, visit)

    def _is_among_terms(self, extreme: Extreme, tests: Tests) -> bool:
        """Whether the extreme is reached at a term that the sum has, under a mask of these tests.

        The deferred factor is then one of the terms as written, and overflows only if that does.
        """
        if extreme.has_extra_terms:
            return False
        mask = all_of(test for test in tests if not self._is_of_row(test))
        return is_const(mask) or self._is_masked_too(extreme, (*self.read_rows, negate(mask)))

    def _require_at_most_one(self, greatest: Expr, extreme: Extreme, known: Tests) -> None:
        result, base = extreme.result, base_of(extreme.result)
        plain = self._given(opened(self.program, greatest), known)
        plain = rewrite(plain, lambda node: result if node == base else None, Op)
        if not isinstance(plain, Op) or not is_at_most_one(plain, result):
            raise ProgramError(
                f"{result} may be none of the sum's terms, and `{greatest}` could then overflow"
            )
