"""Python's operators and builtins on numbers, which may be `Mixed`."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tir.errors import ProgramError
from tir.ir.arith import Ranges
from tir.ir.dtypes import DType, boolean, index, promote, real, truth
from tir.ir.expr import (
    SATURATING,
    Expr,
    all_of,
    any_of,
    cast,
    const,
    dtype_of,
    is_const,
    number,
    op,
    select,
)
from tir.ir.magnitudes import operator_bounds
from tir.ir.operators import COMPARISONS, ROUNDING, working_type
from tir.text.parser.kinds import MOST_LITERALS, Kind
from tir.text.parser.mixed import (
    Case,
    Mixed,
    Number,
    by_case,
    cases_of,
    choose,
    from_cases,
    lazy,
    truth_of,
)


def conditional(test: Expr, then: Number, otherwise: Number, ranges: Ranges) -> Number:
    """`then if test else otherwise`."""
    if is_const(test):
        return then if number(test) else otherwise
    chosen = choose(lambda: test, then, otherwise, functools.partial(select, test), ranges)
    if (
        isinstance(then, Mixed)
        or isinstance(otherwise, Mixed)
        or (written := select(test, then, otherwise)) == chosen
    ):
        return chosen
    # The printer puts a selection between two types in a cast, which must read back as that
    # selection.
    return (
        replace(chosen, as_cast=written)
        if isinstance(chosen, Mixed)
        else Mixed(cases_of(chosen, ranges), chosen, written)
    )


def short_circuit(name: str, first: Number, second: Number, ranges: Ranges) -> Number:
    """`and` and `or` give one of their operands."""
    test = truth_of(first)
    then, otherwise = (second, first) if name == "and" else (first, second)
    if not _is_boolean(first) or not _is_boolean(second):
        return conditional(test, then, otherwise, ranges)
    return choose(
        lambda: test,
        then,
        otherwise,
        lambda a, b: op(name, *((b, a) if name == "and" else (a, b))),
        ranges,
    )


def _is_boolean(one: Number) -> bool:
    whole = one.plain if isinstance(one, Mixed) else one
    return whole is not None and dtype_of(whole).kind == "b"


def extreme(name: str, first: Number, second: Number, ranges: Ranges) -> Number:
    """Python's `min` ("minimum") or `max` of two: the first, unless the second is beyond it.

    No NaN is beyond anything.
    """
    beyond = "<" if name == "minimum" else ">"

    def join(b: Expr, a: Expr) -> Expr:
        if promote(dtype_of(a), dtype_of(b)) is truth:
            return op("&" if name == "minimum" else "|", a, b)
        if not dtype_of(b).is_float or (is_const(b) and not math.isnan(number(b))):
            return op(name, a, b)
        if is_const(a):
            return select(op(beyond, b, a), b, a)
        # In this form a running maximum is still an update whose terms may be reordered.
        neutral = const(math.inf if name == "minimum" else -math.inf, dtype_of(b))
        return op(name, a, select(op("==", b, b), b, neutral))

    test = lazy(lambda: truth_of(apply(beyond, (second, first), ranges)))
    if all(not isinstance(one, Mixed) and is_const(one) for one in (first, second)):
        return second if number(test()) else first
    return choose(test, second, first, join, ranges)


def apply(name: str, operands: Sequence[Number], ranges: Ranges) -> Number:
    """An operator or a function, which on each path works in the types that its operands have
    there.
    """
    plain = [one for one in operands if not isinstance(one, Mixed)]
    if len(plain) == len(operands) and not _may_be_fraction(name, plain, ranges):
        return _on_expressions(name, plain, ranges)
    paths = _paths(name, operands, ranges)
    whole = _computed_whole(name, operands, paths)
    if whole is not None:
        return from_cases([_together(name, operands, [path]) for path in whole[1]], whole[0])
    groups: dict[object, list[_Path]] = {}
    for (
        path
    ) in paths:  # a comparison of integers converts nothing, so it has no working type to share
        groups.setdefault(path if name in COMPARISONS else path.working, []).append(path)
    cases = [_together(name, operands, group) for group in groups.values()]
    return from_cases(
        cases,
        as_cast=(
            op(name, *plain) if len(plain) == len(operands) else _wrapping(name, operands, paths)
        ),
    )


def _on_expressions(name: str, args: Sequence[Expr], ranges: Ranges) -> Expr:
    types = tuple(map(dtype_of, args))
    if (
        name in COMPARISONS
        or index not in types
        or (working := working_type(name, types)).weak
        or not working.is_integer
    ):
        return op(name, *args)
    weak = args[types.index(index)]
    if Kind.of(weak, ranges).fits(working):
        return op(name, *args)
    if isinstance(weak, int):
        raise ProgramError(
            f"{working} cannot hold {weak}, so NumPy raises here too; cast the other operand to a"
            f" wider type, or write {working}({weak}) to wrap the number"
        )
    if (
        name in SATURATING and working.bytes < 4
    ):  # NumPy raises if the number is too large; wrapping it would be silent
        return cast(op(name, *(cast(arg, index) for arg in args)), working)
    return op(name, *args)


def _may_be_fraction(name: str, args: Sequence[Expr], ranges: Ranges) -> bool:
    """Python's power of two ints is a float if the exponent is negative."""
    if (
        name != "**"
        or is_const(args[1])
        or working_type(name, tuple(map(dtype_of, args))) is not index
    ):
        return False
    return bool(Kind.of(args[1], ranges).bounds[0] < 0)


@dataclass(frozen=True, eq=False)
class _Path:
    """A case of each operand."""

    cases: tuple[Case, ...]
    working: DType

    def when(self) -> Expr:
        return all_of(case.when() for case in self.cases)

    def kind(self, name: str) -> Kind:
        kinds = [case.kind for case in self.cases]
        if name in COMPARISONS:
            return Kind.any(truth if all(kind.dtype.weak for kind in kinds) else boolean)
        if name in (*ROUNDING, "rounded") and not self.working.is_float:
            return kinds[0]
        found = Kind.any(self.working)
        if self.working is index:
            found = replace(found, bounds=operator_bounds(name, *(kind.bounds for kind in kinds)))
        choices = list(itertools.product(*(kind.literals or () for kind in kinds)))
        if self.working.weak and 0 < len(choices) <= MOST_LITERALS:
            with contextlib.suppress(
                ProgramError
            ):  # a constant may be too large, on a path that is never taken
                literals = frozenset(
                    op(name, *(cast(one, self.working) for one in choice)) for choice in choices
                )
                if all(dtype_of(one) is self.working for one in literals):
                    found = replace(found, literals=literals)
        return found


def _paths(name: str, operands: Sequence[Number], ranges: Ranges) -> list[_Path]:
    """Those on which Python would raise for the operands' types are left out, unless they are all
    there is.
    """
    paths, errors = [], []
    for cases in itertools.product(*(cases_of(one, ranges) for one in operands)):
        try:
            path = _Path(cases, working_type(name, tuple(case.dtype for case in cases)))
        except ProgramError as error:
            errors.append(error)
        else:
            paths += _by_sign(*cases) if name == "**" and path.working is index else [path]
    if not paths:
        raise errors[0]
    return paths


def _by_sign(base: Case, exponent: Case) -> list[_Path]:
    least, greatest = exponent.kind.bounds
    if least >= 0:
        return [_Path((base, exponent), index)]
    whole = replace(
        exponent, when=lazy(lambda: op("and", exponent.when(), op(">=", exponent.value(), 0)))
    )
    fraction = replace(
        exponent, when=lazy(lambda: op("and", exponent.when(), op("<", exponent.value(), 0)))
    )
    paths = [_Path((base, fraction), real)]
    return paths if greatest < 0 else [_Path((base, whole), index), *paths]


def _together(name: str, operands: Sequence[Number], paths: Sequence[_Path]) -> Case:
    """The result on some paths that work in one type. The operator is written once for them all."""
    working = paths[0].working

    def operand(at: int) -> Expr:
        given, cases = operands[at], list(dict.fromkeys(path.cases[at] for path in paths))
        if name in COMPARISONS:
            return cases[0].value()
        if len(cases) > 1 and isinstance(given, Mixed) and given.exact is not None:
            return cast(given.exact, working)
        return by_case(cases, working)

    kind = functools.reduce(Kind.union, (path.kind(name) for path in paths))
    value = lazy(lambda: op(name, *map(operand, range(len(operands)))))
    return Case(kind, lazy(lambda: any_of(path.when() for path in paths)), value)


def _computed_whole(
    name: str, operands: Sequence[Number], paths: Sequence[_Path]
) -> tuple[Expr, list[_Path]] | None:
    """The operator on one expression for each operand, if that is right on all paths; and the paths
    as it then takes them.
    """
    wholes = [one.plain if isinstance(one, Mixed) else one for one in operands]
    args = [whole for whole in wholes if whole is not None]
    if len(args) < len(operands):
        return None
    try:
        working = working_type(name, tuple(map(dtype_of, args)))
    except ProgramError:
        return None
    for one, arg in zip(operands, args, strict=True):
        if isinstance(one, Mixed) and one.exact is None and dtype_of(arg) is not working:
            return None
    may_round = (
        working.is_float and not working.weak and any(path.working is working for path in paths)
    )
    taken = []
    for path in paths:
        if _agrees(name, path, working):
            taken.append(path)
        elif may_round and _only_rounds(name, path, working, operands):
            taken.append(replace(path, working=working))
        else:
            return None
    return op(name, *args), taken


def _agrees(name: str, path: _Path, working: DType) -> bool:
    """Whether working in another type makes no difference on a path."""
    kinds = [case.kind for case in path.cases]
    if path.working is index and name not in COMPARISONS:
        return working.is_integer and all(kind.fits(working) for kind in (*kinds, path.kind(name)))
    if path.working.strong is working.strong:
        return True
    if name not in (*COMPARISONS, "minimum", "maximum"):
        return False

    def is_exact_in(dtype: DType) -> bool:
        return (name in COMPARISONS and not dtype.is_float) or all(
            kind.fits(dtype) for kind in kinds
        )

    return is_exact_in(path.working) and is_exact_in(working)


def _only_rounds(name: str, path: _Path, working: DType, operands: Sequence[Number]) -> bool:
    """Whether it is a Python number among floats that sets a path apart, and then only by a
    rounding.
    """
    if name in COMPARISONS:
        return False
    if path.working.weak:
        return all(
            kind.rounds_to(working)
            for kind in (*(case.kind for case in path.cases), path.kind(name))
        )
    is_weak = any(
        isinstance(one, Mixed) and case.dtype.weak
        for one, case in zip(operands, path.cases, strict=True)
    )
    return is_weak and path.working.is_float and promote(path.working, working) is working


def _wrapping(name: str, operands: Sequence[Number], paths: Sequence[_Path]) -> Expr | None:
    """A sum or a product in a type that may not hold it, which is all that a store to that type
    needs.
    """
    wholes = [one.as_cast if isinstance(one, Mixed) else one for one in operands]
    args = [whole for whole in wholes if whole is not None]
    types = {
        dtype_of(arg) for one, arg in zip(operands, args, strict=False) if isinstance(one, Mixed)
    }
    if name not in ("+", "-", "*") or len(args) < len(operands) or len(types) != 1:
        return None
    dtype = types.pop()
    if (
        dtype.weak
        or not dtype.is_integer
        or any(path.working not in (index, dtype) for path in paths)
    ):
        return None
    return op(name, *args)
