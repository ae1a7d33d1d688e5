"""Python's operators and builtins on numbers, which may be `Mixed`."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tir.errors import ProgramError
from tir.ir.arith import Ranges
from tir.ir.dtypes import DType, index, promote, real, truth
from tir.ir.expr import (
    SATURATING,
    Expr,
    all_of,
    any_of,
    bitcast,
    cast,
    const,
    dtype_of,
    is_const,
    number,
    op,
    select,
)
from tir.ir.operators import COMPARISONS, OPERATORS, operator_bounds, result_type, working_type
from tir.text.parser.kinds import MOST_LITERALS, Kind
from tir.text.parser.mixed import (
    Case,
    Mixed,
    Number,
    by_case,
    cases_of,
    choose,
    convert,
    from_cases,
    lazy,
    plain_of,
    truth_of,
)


def conditional(test: Expr, then: Number, otherwise: Number, ranges: Ranges) -> Number:
    """`then if test else otherwise`."""
    if is_const(test):
        return then if number(test) else otherwise
    chosen = choose(lambda: test, then, otherwise, functools.partial(select, test), ranges)
    if isinstance(then, Mixed) or isinstance(otherwise, Mixed):
        return chosen
    written = select(test, then, otherwise)
    if written == chosen:
        return chosen
    # The printer puts a selection between two types in a cast, which must read back as that
    # selection.
    if isinstance(chosen, Mixed):
        return replace(chosen, as_cast=written)
    return Mixed(cases_of(chosen, ranges), chosen, written)


def short_circuit(name: str, first: Number, second: Number, ranges: Ranges) -> Number:
    """`and` and `or` give one of their operands."""
    test = truth_of(first)
    then, otherwise = (second, first) if name == "and" else (first, second)
    if not _is_boolean(first) or not _is_boolean(second):
        return conditional(test, then, otherwise, ranges)

    def join(if_true: Expr, if_false: Expr) -> Expr:
        return op("and", if_false, if_true) if name == "and" else op("or", if_true, if_false)

    return choose(lambda: test, then, otherwise, join, ranges)


def _is_boolean(one: Number) -> bool:
    plain = plain_of(one)
    return plain is not None and dtype_of(plain).kind == "b"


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


def reinterpret(operand: Number, dtype: DType) -> Expr:
    """`tir.bitcast`, whose operand must have one type on all paths."""
    if not isinstance(operand, Mixed):
        return bitcast(operand, dtype)
    types = [case.dtype for case in operand.cases]
    if len(types) > 1:
        raise ProgramError(
            f"this number is {' or '.join(map(str, types))}, depending on the path, so its bits"
            " are not defined; cast it to one type before tir.bitcast"
        )
    return bitcast(convert(operand, types[0]), dtype)


def apply(name: str, operands: Sequence[Number], ranges: Ranges) -> Number:
    """An operator or a function. On each path, it works in the types that its operands have."""
    exprs = [one for one in operands if not isinstance(one, Mixed)]
    is_unmixed = len(exprs) == len(operands)
    if is_unmixed and not _may_be_fraction(name, exprs, ranges):
        return _on_expressions(name, exprs, ranges)

    paths = _paths(name, operands, ranges)
    computed = _computed_once(name, operands, paths)
    if computed is not None:
        plain, taken = computed
        return from_cases([_together(name, operands, [path]) for path in taken], plain)

    groups: dict[object, list[_Path]] = {}
    for path in paths:
        # A comparison of integers converts nothing, so it has no working type to share.
        key = path if name in COMPARISONS else path.working
        groups.setdefault(key, []).append(path)
    cases = [_together(name, operands, group) for group in groups.values()]
    as_cast = op(name, *exprs) if is_unmixed else _wrapping(name, operands, paths)
    return from_cases(cases, as_cast=as_cast)


def _on_expressions(name: str, args: Sequence[Expr], ranges: Ranges) -> Expr:
    """The operator, with care for a Python int that the type of the data may not hold."""
    types = tuple(map(dtype_of, args))
    if name in COMPARISONS or index not in types:
        return op(name, *args)
    working = working_type(name, types)
    if working.weak or not working.is_integer:
        return op(name, *args)
    weak = args[types.index(index)]
    if Kind.of(weak, ranges).fits(working):
        return op(name, *args)
    if isinstance(weak, int):
        raise ProgramError(
            f"{working} cannot hold {weak}, so NumPy raises here too; cast the other operand to a"
            f" wider type, or write {working}({weak}) to wrap the number"
        )
    if name in SATURATING and working.bytes < 4:
        # NumPy raises if the number is too large. Wrapping it would give a wrong value silently.
        return cast(op(name, *(cast(arg, index) for arg in args)), working)
    return op(name, *args)


def _may_be_fraction(name: str, args: Sequence[Expr], ranges: Ranges) -> bool:
    """Python's power of two ints is a float if the exponent is negative."""
    if name != "**" or is_const(args[1]):
        return False
    if working_type(name, tuple(map(dtype_of, args))) is not index:
        return False
    least_exponent, _ = Kind.of(args[1], ranges).bounds
    return bool(least_exponent < 0)


@dataclass(frozen=True, eq=False)
class _Path:
    """A case of each operand, and the type in which the operator works on those."""

    cases: tuple[Case, ...]
    working: DType

    def when(self) -> Expr:
        return all_of(case.when() for case in self.cases)

    def kind(self, name: str) -> Kind:
        """That of the operator's result."""
        row = OPERATORS[name]
        kinds = [case.kind for case in self.cases]
        if row.family == "comparison":
            return Kind.any(result_type(name, tuple(kind.dtype for kind in kinds)))
        if row.family in ("rounding", "marker") and not self.working.is_float:
            return kinds[0]
        found = Kind.any(row.result or self.working)
        if self.working is index:
            found = replace(found, bounds=operator_bounds(name, *(kind.bounds for kind in kinds)))
        return replace(found, literals=self._literals(name)) if self.working.weak else found

    def _literals(self, name: str) -> frozenset[Expr] | None:
        """The result for each choice of the operands' literals, if those are known and few."""
        choices = list(itertools.product(*(case.kind.literals or () for case in self.cases)))
        if not 0 < len(choices) <= MOST_LITERALS:
            return None
        try:
            results = [op(name, *(cast(one, self.working) for one in each)) for each in choices]
        except ProgramError:  # a constant is too large, perhaps on a path that is never taken
            return None
        if any(dtype_of(one) is not self.working for one in results):
            return None
        return frozenset(results)


def _paths(name: str, operands: Sequence[Number], ranges: Ranges) -> list[_Path]:
    """Every choice of the operands' cases, less those for whose types Python would raise."""
    paths: list[_Path] = []
    errors = []
    for cases in itertools.product(*(cases_of(one, ranges) for one in operands)):
        try:
            working = working_type(name, tuple(case.dtype for case in cases))
        except ProgramError as error:
            errors.append(error)
            continue
        if name == "**" and working is index:
            paths += _by_sign(*cases)
        else:
            paths.append(_Path(cases, working))
    if not paths:
        raise errors[0]
    return paths


def _by_sign(base: Case, exponent: Case) -> list[_Path]:
    """The paths of a power of Python's ints, which is a float where the exponent is negative."""

    def where(comparison: str) -> Case:
        when = lazy(lambda: op("and", exponent.when(), op(comparison, exponent.value(), 0)))
        return replace(exponent, when=when)

    least, greatest = exponent.kind.bounds
    if least >= 0:
        return [_Path((base, exponent), index)]
    fraction = _Path((base, where("<")), real)
    if greatest < 0:
        return [fraction]
    return [_Path((base, where(">=")), index), fraction]


def _together(name: str, operands: Sequence[Number], paths: Sequence[_Path]) -> Case:
    """The result on some paths that work in one type. The operator is written once for them all."""
    working = paths[0].working

    def operand(at: int) -> Expr:
        given = operands[at]
        cases = list(dict.fromkeys(path.cases[at] for path in paths))
        if name in COMPARISONS:
            return cases[0].value()
        if len(cases) > 1 and isinstance(given, Mixed) and given.exact is not None:
            return cast(given.exact, working)
        return by_case(cases, working)

    kind = functools.reduce(Kind.union, (path.kind(name) for path in paths))
    when = lazy(lambda: any_of(path.when() for path in paths))
    value = lazy(lambda: op(name, *map(operand, range(len(operands)))))
    return Case(kind, when, value)


def _computed_once(
    name: str, operands: Sequence[Number], paths: Sequence[_Path]
) -> tuple[Expr, list[_Path]] | None:
    """The operator on one expression for each operand, if that is right on all paths.

    With it come the paths, each with the type in which it then counts as working.
    """
    args = [plain for plain in map(plain_of, operands) if plain is not None]
    if len(args) < len(operands):
        return None
    try:
        working = working_type(name, tuple(map(dtype_of, args)))
    except ProgramError:
        return None
    for one, arg in zip(operands, args, strict=True):
        if isinstance(one, Mixed) and one.exact is None and dtype_of(arg) is not working:
            return None
    is_numpy_float = working.is_float and not working.weak
    may_round = is_numpy_float and any(path.working is working for path in paths)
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
    """Whether working in this float type does no more on a path than round a Python number."""
    if name in COMPARISONS:
        return False
    if path.working.weak:
        kinds = [*(case.kind for case in path.cases), path.kind(name)]
        return all(kind.rounds_to(working) for kind in kinds)
    is_weak = any(
        isinstance(one, Mixed) and case.dtype.weak
        for one, case in zip(operands, path.cases, strict=True)
    )
    return is_weak and path.working.is_float and promote(path.working, working) is working


def _wrapping(name: str, operands: Sequence[Number], paths: Sequence[_Path]) -> Expr | None:
    """A sum or a product in an integer type that may not hold it.

    That is all that a store to this type needs.
    """
    if name not in ("+", "-", "*"):
        return None
    args: list[Expr] = []
    types: set[DType] = set()
    for one in operands:
        if not isinstance(one, Mixed):
            args.append(one)
        elif one.as_cast is None:
            return None
        else:
            args.append(one.as_cast)
            types.add(dtype_of(one.as_cast))
    if len(types) != 1:
        return None
    (dtype,) = types
    if dtype.weak or not dtype.is_integer:
        return None
    if any(path.working not in (index, dtype) for path in paths):
        return None
    return op(name, *args)
