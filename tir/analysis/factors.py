"""Takes the term of a sum apart: into what a loop can add up as it goes, and the factors that must
wait for its end.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from tir.analysis.definitions import definition, opened
from tir.analysis.exponentials import growth_rate, is_at_most_one
from tir.analysis.facts import Facts
from tir.analysis.padding import fold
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
    unrounded,
)
from tir.ir.program import Program
from tir.ir.stack import recursive
from tir.ir.traversal import find, rebuild, remake, rewrite, variables
from tir.ir.tree import touched

Tests = tuple[Expr, ...]


@dataclass(frozen=True)
class Rate:
    """The function `exp(factor * (value - base))`, or the same with exp2."""

    function: str
    factor: float
    dtype: DType

    def of(self, value: Expr, base: Expr) -> Expr:
        gap = cast(value, self.dtype) - cast(base, self.dtype)
        return op(self.function, gap if self.factor == 1 else gap * const(self.factor, self.dtype))

    def times(self, other: "Rate") -> "Rate":
        scale = math.log(2) ** ((other.function == "exp2") - (self.function == "exp2"))
        return Rate(
            self.function, self.factor + other.factor * scale, promote(self.dtype, other.dtype)
        )


def base_of(extreme: Expr) -> Expr:
    """What weights are relative to.

    An infinite maximum counts as 0, or `[-inf, -inf, 1, 2]` would give NaN.
    """
    return select(is_finite(extreme), extreme, const(0, dtype_of(extreme)))


def repair_of(rate: Rate, old: Expr, base: Expr) -> Expr:
    """By what a running sum is multiplied when the extreme was `old`, and the weights are now
    relative to `base`.
    """
    return select(is_finite(old), rate.of(old, base), const(1, rate.dtype))


def is_finite(value: Expr) -> Expr:
    return op("<", abs(value), const(math.inf, dtype_of(value)))


def is_zero(expr: Expr) -> bool:
    return is_const(expr) and number(expr) == 0


@dataclass(frozen=True)
class Extreme:
    """A running maximum or minimum."""

    term: Expr
    result: Load
    sign: int  # 1 for a maximum
    has_more: bool  # terms than the sum's loops
    weight: Callable[
        [Rate], Load
    ]  # gives the element that holds the exponential of the term, less the running result


@dataclass
class Factors:
    """All expressions speak of the axes of the sum.

    The `late` buffers are those that are not final inside the loop.
    """

    program: Program
    facts: Facts
    # hold for the rows that anything reads; the others, such as padding, may become anything
    wanted: Tests
    keys: set[str]  # the axes that are summed over
    late: set[str]
    extreme: Extreme | None
    base_two: bool = False  # whether every weight is an exp2
    after: list[tuple[str, Expr, Tests]] = field(
        default_factory=list
    )  # "*" or "/", by what, and when a term has that factor
    rates: list[Rate] = field(default_factory=list)
    opened: set[str] = field(
        default_factory=set
    )  # the temporaries whose definitions were relied on

    @recursive
    def inside(self, expr: Expr, tests: Tests = ()) -> Expr:
        """The part of an expression that stays in the loop.

        It is evaluated only where the tests hold.
        """
        one = const(1, dtype_of(expr))
        if not touched(expr) & self.late:
            return expr
        if self._is_of_row(expr):
            self.after.append(("*", expr, conjuncts(*self.wanted, *tests)))
            return one
        match expr:
            case Load() if (found := self._definition(expr)) is not None:
                return self.inside(found, tests)
            case Op("cast" | "neg", (operand,), dtype) if (
                dtype.is_float and dtype_of(operand).is_float
            ):
                return remake(expr, (self.inside(operand, tests),))
            case Op(
                "rounded", (product,)
            ):  # it loses a factor, so it is no longer the value that was stored
                return self.inside(product, tests)
            case Op("*", args, dtype) if dtype.is_float:
                parts = [
                    part
                    for arg in args
                    if not is_const(part := self.inside(arg, tests)) or number(part) != 1
                ]
                return functools.reduce(
                    functools.partial(op, "*"), [cast(part, dtype) for part in parts or [one]]
                )
            case Op("/", (top, bottom)) if not touched(bottom) & self.late:
                return op("/", self.inside(top, tests), bottom)
            case Op("/", (top, bottom), dtype) if self._is_of_row(bottom):
                top = cast(self.inside(top, tests), dtype)
                self.after.append(("/", bottom, conjuncts(*self.wanted, *tests)))
                return top
            case Op("**", (base, power)) if is_const(power) and number(power) == 2:
                return self.inside(op("*", base, base), tests)
            case Op("select", (test, then, otherwise), dtype) if not touched(test) & self.late:
                if is_zero(then) or is_zero(otherwise):
                    return cast(
                        self._masked(
                            *((test, then) if is_zero(otherwise) else (negate(test), otherwise)),
                            tests,
                        ),
                        dtype,
                    )
            case Op("exp" | "exp2" as name, (power,)) if self.extreme:
                match self._definition(power) if isinstance(power, Load) else power:
                    case Op("select", (test, real, fill)) if (
                        is_const(fill) and number(fill) == -math.inf
                    ):  # as padding makes it
                        return self.inside(
                            select(test, op(name, real), const(0, expr.dtype)), tests
                        )
                return self._weight(expr, self.extreme, tests)
            case Op("**", (base, _)) if self.extreme and is_const(base) and number(base) > 0:
                return self._weight(expr, self.extreme, tests)
        raise self._no_factor(expr)

    def _no_factor(self, expr: Expr) -> ProgramError:
        return ProgramError(
            f"no factor repairs a running sum of `{expr}` when {min(touched(expr) & self.late)}"
            " changes: the terms would each need their own. It takes products, quotients, and"
            " exponentials of a running maximum's or minimum's own terms"
        )

    def _is_of_row(self, expr: Expr) -> bool:
        return not variables(expr) & self.keys

    def _definition(self, load: Load) -> Expr | None:
        if (found := definition(self.program, load)) is not None:
            self.opened.add(load.buffer)
        return found

    def _masked(self, test: Expr, arm: Expr, tests: Tests) -> Expr:
        known = len(self.rates)
        inner = self.inside(arm, (*tests, *conjuncts(test)))
        if self.extreme and self._is_masked_too(self.extreme, (*tests, negate(test))):
            weights = {
                load: const(0, load.dtype) for load in map(self.extreme.weight, self.rates[known:])
            }
            is_plain = set(find(inner, Load)) <= weights.keys()
            if is_plain and is_zero(fold(inner, weights)):
                return inner  # the weights are 0 there already
        return select(test, inner, const(0, dtype_of(inner)))

    def _is_masked_too(self, extreme: Extreme, tests: Tests) -> bool:
        return (
            is_const(fill := self._given(extreme.term, tests))
            and number(fill) == -extreme.sign * math.inf
        )

    def _given(self, expr: Expr, tests: Tests) -> Expr:
        """An expression, opened but for the row's own values, with the selections that the tests
        decide made.
        """
        known = conjuncts(*(unrounded(opened(self.program, test, self._note)) for test in tests))
        facts = self.facts.given(known)

        def is_sure(test: Expr) -> bool:
            return test in known or all(
                one in known or (is_affine(one) and facts.proves(one)) for one in conjuncts(test)
            )

        def rule(node: Op) -> Expr | None:
            if node.name == "select" and (is_sure(node.args[0]) or is_sure(negate(node.args[0]))):
                return cast(node.args[1 if is_sure(node.args[0]) else 2], node.dtype)
            return None

        return rewrite(unrounded(opened(self.program, expr, self._note)), rule, Op)

    def _note(self, load: Load) -> bool:
        if not self._is_of_row(load):
            self.opened.add(load.buffer)
        return not self._is_of_row(load)

    def _weight(self, exponential: Op, extreme: Extreme, tests: Tests) -> Expr:
        """`f(x)` is `f(x) / f(max)`, which cannot overflow and is the same whatever else f uses,
        times `f(max)`.
        """
        known = conjuncts(*self.wanted, *tests)
        term, variable = self._given(extreme.term, known), Scalar("(term)", dtype_of(extreme.term))

        def visit(node: Expr) -> Expr:
            if self._is_of_row(node):
                return node
            if self._given(node, known) == term:
                return variable
            if (
                isinstance(node, Op)
                and node.name == "select"
                and self._given(node, known) == self._given(node.args[1], known)
            ):
                return cast(visit(node.args[1]), node.dtype)
            if isinstance(node, Load):
                return node if (found := self._definition(node)) is None else visit(found)
            return rebuild(node, visit)

        function = rebuild(exponential, visit)
        if variable not in find(function, Scalar) or not self._is_of_row(function):
            raise ProgramError(
                f"`{exponential}` is not a function of `{extreme.term}`, of which"
                f" {extreme.result.buffer} is the extreme, so it could overflow before that is"
                " final"
            )
        if (rate := growth_rate(function, variable)) is None:
            raise self._no_factor(exponential)
        if rate * extreme.sign <= 0:
            raise ProgramError(
                f"`{exponential}` is not greatest at {extreme.result}, so it could overflow before"
                " that is final"
            )
        final = cast(extreme.result, variable.dtype)
        greatest = rewrite(function, lambda one: final if one == variable else None, Scalar)
        hiding = all_of(test for test in tests if not self._is_of_row(test))
        if extreme.has_more or not (
            is_const(hiding) or self._is_masked_too(extreme, (*self.wanted, negate(hiding)))
        ):
            plain = self._given(opened(self.program, greatest), known)
            plain = rewrite(
                plain, lambda node: extreme.result if node == base_of(extreme.result) else None, Op
            )
            if not isinstance(plain, Op) or not is_at_most_one(plain, extreme.result):
                raise ProgramError(
                    f"{extreme.result} may be none of the sum's terms, and `{greatest}` could then"
                    " overflow"
                )
        self.after.append(("*", greatest, known))
        own = Rate(
            "exp2" if exponential.name == "exp2" else "exp",
            rate,
            promote(extreme.result.dtype, exponential.dtype),
        )
        self.rates.append(Rate("exp2", 0, own.dtype).times(own) if self.base_two else own)
        return cast(extreme.weight(self.rates[-1]), exponential.dtype)
