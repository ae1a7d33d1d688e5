"""Numbers whose type in Python is not that of any one expression.

`A[i] if test else -1` is a u8 on one path and a Python int on the other, and what `+ 200` makes of
it depends on the path. `not A[i]` is a Python bool, though it comes from data. Such a number is
kept as its cases, one for each type. Mostly one expression has the right value in them all, and
only that reaches the program.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tir.ir.arith import Ranges
from tir.ir.dtypes import DType, f32, f64, i16, i32, i64, index, promote, truth
from tir.ir.expr import TRUE, Expr, all_of, any_of, cast, condition, dtype_of, negate, op, select
from tir.ir.rounding import as_stored
from tir.ir.stack import recursive
from tir.text.parser.kinds import Kind, absorbing, promoted

Lazy: TypeAlias = Callable[[], Expr]


def lazy(make: Lazy) -> Lazy:
    return recursive(functools.cache(make))


@dataclass(frozen=True, eq=False)
class Case:
    """A number on the paths where it has one type.

    Its parts are made only if they are needed, as a variable must then keep a record of its type.
    """

    kind: Kind
    when: Lazy  # on any path, this holds of just one case
    value: Lazy  # it may be evaluated only where `when` holds

    @property
    def dtype(self) -> DType:
        return self.kind.dtype

    def under(self, test: Lazy) -> Case:
        return replace(self, when=lazy(lambda: op("and", test(), self.when())))


@dataclass(frozen=True, eq=False, repr=False)
class Mixed:
    cases: tuple[Case, ...]
    plain: Expr | None  # the number on every path; a float type may have rounded a Python number
    as_cast: Expr | None  # the number after a cast to this expression's type, which may wrap it

    @property
    def exact(self) -> Expr | None:
        """`plain`, if it has rounded nothing."""
        if self.plain is None:
            return None
        dtype = dtype_of(self.plain)
        return self.plain if all(case.kind.fits(dtype) for case in self.cases) else None

    def __repr__(self) -> str:
        if self.plain is None:
            return " or ".join(str(case.dtype) for case in self.cases)
        return repr(self.plain)


Number: TypeAlias = Expr | Mixed


def plain_of(number: Number) -> Expr | None:
    return number.plain if isinstance(number, Mixed) else number


def exact_of(number: Number) -> Expr | None:
    return number.exact if isinstance(number, Mixed) else number


def cases_of(number: Number, ranges: Ranges) -> tuple[Case, ...]:
    if isinstance(number, Mixed):
        return number.cases
    return (Case(Kind.of(number, ranges), lambda: TRUE, lambda: number),)


def from_cases(
    cases: Sequence[Case], plain: Expr | None = None, as_cast: Expr | None = None
) -> Number:
    """The number that has these cases. Several may be of one type."""
    host = absorbing([case.kind for case in cases])
    if host is not None:
        cases = [_retyped(case, host) if case.kind.fits(host) else case for case in cases]
    groups: dict[DType, list[Case]] = {}
    for case in cases:
        groups.setdefault(case.dtype, []).append(case)
    merged = tuple(_merged(group, plain) for group in groups.values())
    if plain is None:
        carrier = _carrier([case.kind for case in merged])
        plain = None if carrier is None else by_case(merged, carrier)
    if as_cast is None:
        as_cast = plain
    if plain is not None and list(groups) == [dtype_of(plain)] and as_cast == plain:
        return plain
    return Mixed(merged, plain, as_cast)


def _retyped(case: Case, dtype: DType) -> Case:
    return Case(Kind.any(dtype), case.when, lazy(lambda: cast(case.value(), dtype)))


def _merged(cases: Sequence[Case], plain: Expr | None) -> Case:
    """One case for several of one type."""
    kind = functools.reduce(Kind.union, (case.kind for case in cases))

    def value() -> Expr:
        if kind.literals is not None and len(kind.literals) == 1:
            return next(iter(kind.literals))
        if plain is not None and kind.fits(dtype_of(plain)):
            return cast(plain, kind.dtype)
        return by_case(cases, kind.dtype)

    return Case(kind, lazy(lambda: any_of(case.when() for case in cases)), lazy(value))


def by_case(cases: Sequence[Case], dtype: DType) -> Expr:
    """The value of whichever of these cases holds, in a type."""
    result = cast(cases[-1].value(), dtype)
    for case in reversed(cases[:-1]):
        result = select(case.when(), cast(case.value(), dtype), result)
    return result


def _carrier(kinds: Sequence[Kind], preferred: DType | None = None) -> DType | None:
    """A type that holds all these numbers.

    It is the NumPy type to which they promote, or else the preferred one, or else the narrowest.
    """

    def holds_all(dtype: DType) -> bool:
        return all(kind.fits(dtype) for kind in kinds)

    common = promoted(kinds)
    is_common_enough = all(kind.rounds_to(common) for kind in kinds)
    if is_common_enough and not common.weak:
        return common
    if preferred is not None and holds_all(preferred):
        return preferred
    if is_common_enough:
        return common
    return next(filter(holds_all, (i16, i32, i64, index, f32, f64)), None)


def python_bool(test: Expr) -> Number:
    """A test's outcome as a Python bool, which counts as 0 or 1 in any sum."""
    return from_cases([Case(Kind.any(truth), lambda: TRUE, lambda: cast(test, truth))], test)


def choose(
    test: Lazy, then: Number, otherwise: Number, join: Callable[[Expr, Expr], Expr], ranges: Ranges
) -> Number:
    """One of two numbers, with its own type.

    `join` makes the same choice between expressions whose common type holds both.
    """
    if not isinstance(then, Mixed) and not isinstance(otherwise, Mixed):
        if dtype_of(then) is dtype_of(otherwise):
            return join(then, otherwise)
    cases = [case.under(test) for case in cases_of(then, ranges)]
    cases += [case.under(lambda: negate(test())) for case in cases_of(otherwise, ranges)]
    first, second = exact_of(then), exact_of(otherwise)
    common = None
    if first is not None and second is not None:
        common = promote(dtype_of(first), dtype_of(second))
    carrier = _carrier([case.kind for case in cases], common)
    if carrier is None:
        return from_cases(cases)
    if first is None or second is None or common is not carrier:
        first, second = convert(then, carrier), convert(otherwise, carrier)
    return from_cases(cases, join(first, second))


def convert(number: Number, dtype: DType) -> Expr:
    """The number after a cast."""
    return cast(for_store(number, dtype), dtype)


def for_store(number: Number, dtype: DType) -> Expr:
    """An expression that leaves what the number would, when it is stored in a type."""
    if not isinstance(number, Mixed):
        return number
    for whole in (number.as_cast, number.plain):
        if whole is not None and dtype_of(whole) is dtype:
            return whole
    if number.exact is None:
        return by_case(number.cases, dtype)
    # An integer that is out of range wraps, but not once a float holds it.
    wraps = any(not case.dtype.is_float and not case.kind.fits(dtype) for case in number.cases)
    if wraps and dtype.is_integer and dtype_of(number.exact).is_float:
        return by_case(number.cases, dtype)
    return number.exact


def truth_of(number: Number) -> Expr:
    if isinstance(number, Mixed) and number.plain is None:
        return any_of(all_of([case.when(), condition(case.value())]) for case in number.cases)
    return condition(settle(number))


def as_index(number: Number) -> Expr:
    """The number for a place where only an integer will do.

    Python raises on the paths where it is a float, so those do not count.
    """
    if not isinstance(number, Mixed) or not any(case.dtype.is_integer for case in number.cases):
        return settle(number)
    if number.plain is not None and dtype_of(number.plain).is_integer:
        return number.plain
    return by_case([case for case in number.cases if not case.dtype.is_float], index)


def settle(number: Number) -> Expr:
    """One expression for the number, as near to it as one type allows."""
    if not isinstance(number, Mixed):
        return number
    return by_case(number.cases, f64) if number.plain is None else number.plain


def rounded_once(number: Number) -> Number:
    """The number as a name holds it: every use sees the same rounding."""

    def stored(expr: Expr) -> Expr:
        return as_stored(expr, dtype_of(expr))

    def own(case: Case) -> Case:
        return replace(case, value=lazy(lambda: stored(case.value())))

    if not isinstance(number, Mixed):
        return stored(number)
    plain = None if number.plain is None else stored(number.plain)
    as_cast = None if number.as_cast is None else stored(number.as_cast)
    return Mixed(tuple(map(own, number.cases)), plain, as_cast)
