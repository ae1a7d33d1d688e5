"""Names that hold numbers, and the temporaries behind them."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tir.errors import ProgramError
from tir.ir.dtypes import DType, f32, f64, i16, i32, i64, index, u8, u64
from tir.ir.expr import TRUE, Expr, Load, Op, cast, const, dtype_of, negate, op, select
from tir.ir.intervals import is_within
from tir.ir.magnitudes import bounds
from tir.ir.stack import recursive
from tir.ir.tree import touched
from tir.text.draft import Draft
from tir.text.parser.findings import Findings, Restart
from tir.text.parser.kinds import Kind, absorbing, promoted
from tir.text.parser.mixed import (
    Case,
    Mixed,
    Number,
    by_case,
    cases_of,
    for_store,
    from_cases,
    rounded_once,
    settle,
)

# An integer that needs more than 64 bits when all sizes are this small is refused.
COMMON_SIZE = 2**10


@dataclass(frozen=True)
class Storage:
    """The temporaries of a variable, whose type in Python may differ from one path to another."""

    kinds: tuple[Kind, ...]  # one for each of those types
    places: Mapping[DType, Load]  # by type; one that has a single literal may need no place
    tag: Load | None  # holds the position in `kinds` of the present type, if any use must know it
    shared_type: DType | None  # if all types have the same place, the type of that


@dataclass(frozen=True)
class Variable:
    """What `x = ...` has bound."""

    value: Number  # what a use of x stands for
    origin: ast.expr  # the target of its first assignment, which identifies it
    storage: Storage | None = None  # if it is assigned again from a loop or an `if`


@dataclass(frozen=True)
class Unreadable:
    """A name whose value in Python the program does not keep."""

    reason: str
    hidden: Any  # what the name stood for before, if anything


@dataclass(frozen=True)
class Variables:
    """Adds to a draft the blocks that assignments to variables need."""

    draft: Draft
    findings: Findings

    def kinds_of(self, value: Number) -> list[Kind]:
        return [case.kind for case in cases_of(value, self.draft.ranges())]

    def define(self, name: str, origin: ast.expr, value: Number) -> Variable:
        """A variable's first assignment."""
        is_reassigned = origin in self.findings.kinds
        if not is_reassigned:
            return Variable(self.keep(name, origin, value), origin)
        if self.findings.admit(origin, origin, self.kinds_of(value)):
            raise Restart(origin)
        storage = self._allocate(name, origin, self.findings.kinds[origin].values(), value)
        return Variable(self._read(storage, origin), origin, storage)

    def assign(self, variable: Variable, target: ast.Name, value: Number) -> Variable:
        """An assignment to a variable that needs storage, as a loop or an `if` changes it."""
        origin, storage = variable.origin, variable.storage
        if storage is None:
            self.findings.admit(origin, origin, self.kinds_of(variable.value))
        has_grown = self.findings.admit(origin, target, self.kinds_of(value))
        if has_grown or storage is None:
            raise Restart(origin)

        place_types = {dtype: place.dtype for dtype, place in storage.places.items()}
        parts = self._parts(target.id, place_types, value, storage.shared_type)
        stores = {storage.places[dtype]: part for dtype, part in parts.items()}
        if storage.tag is not None:
            stores[storage.tag] = self._tag(storage.kinds, value)
        self._store_at_once(target.id, stores)
        return replace(variable, value=self._read(storage, origin))

    def _store_at_once(self, name: str, stores: dict[Load, Expr]) -> None:
        """No value sees another's store. The first is stored first, and so needs no copy."""
        changing = {place.buffer for place in stores}
        for place, value in list(stores.items())[1:]:
            if touched(value) & changing:
                stores[place] = self.draft.let(f"{name}_next", cast(value, place.dtype))
        for place, value in stores.items():
            self.draft.add(None, place, value)

    def keep(self, name: str, origin: ast.expr, value: Number) -> Number:
        """The number as it is here, whatever is stored later."""
        if not touched(settle(value)):
            return rounded_once(value)
        kinds = self.kinds_of(value)
        is_python_int = [kind.dtype for kind in kinds] == [index]
        if is_python_int and not kinds[0].fits(i64):
            return keep_integer(self.draft, name, by_case(cases_of(value, {}), index))
        return self._read(self._allocate(name, origin, kinds, value), origin)

    def _allocate(
        self, name: str, origin: ast.expr, given: Iterable[Kind], value: Number
    ) -> Storage:
        """Makes temporaries for numbers of the `given` kinds, and stores the first value."""
        kinds = _without_absorbed(tuple(given))
        shared_type = _type_for_all(kinds)
        if shared_type:
            place_types = {kind.dtype: shared_type for kind in kinds}
        else:
            varying = [kind for kind in kinds if kind.literals is None or len(kind.literals) > 1]
            place_types = {kind.dtype: _type_for(kind) for kind in varying}

        places = {
            dtype: self.draft.define(name, place_types[dtype], part)
            for dtype, part in self._parts(name, place_types, value, shared_type).items()
        }
        if shared_type:
            (shared_place,) = places.values()
            places = dict.fromkeys(place_types, shared_place)

        tag = None
        if shared_type is None or origin in self.findings.tagged:
            tag = self.draft.define(f"{name}_type", u8, self._tag(kinds, value))
        return Storage(kinds, places, tag, shared_type)

    def _parts(
        self,
        name: str,
        place_types: Mapping[DType, DType],
        value: Number,
        shared_type: DType | None,
    ) -> dict[DType, Expr]:
        """What to store in each temporary, by the first of the variable's types that it holds."""
        if index in place_types and not isinstance(value, Mixed) and dtype_of(value) is index:
            self._refuse_huge(name, value, place_types[index])
        if shared_type:
            return {next(iter(place_types)): for_store(value, shared_type)}
        parts = {dtype: const(0, place_type) for dtype, place_type in place_types.items()}
        absorber = absorbing([Kind.any(dtype) for dtype in place_types])
        for case in cases_of(value, self.draft.ranges()):
            dtype = case.dtype if case.dtype in place_types else absorber
            if dtype is not None:
                applies = case.when()
                parts[dtype] = select(applies, cast(case.value(), place_types[dtype]), parts[dtype])
        return parts

    def _refuse_huge(self, name: str, value: Expr, dtype: DType) -> None:
        """Refuses a Python int that is known to be too large for its temporary.

        A running sum or product is allowed, as no bound on it is known. Past 64 bits it wraps.
        """
        is_bounded = not touched(value) or (isinstance(value, Op) and value.name in ("%", "&"))
        if not is_bounded:
            return
        reach = bounds(value, self.draft.ranges(COMMON_SIZE), COMMON_SIZE)
        if not is_within(reach, dtype.limits):
            raise ProgramError(
                f"{name} is assigned in a loop or an `if`, so it has 64 bits, but this may need"
                " more"
            )

    def _tag(self, kinds: tuple[Kind, ...], value: Number) -> Expr:
        """The position of the value's type among a variable's, or of the type that absorbed it."""
        types = [kind.dtype for kind in kinds]

        def position(case: Case) -> Expr:
            dtype = case.dtype if case.dtype in types else absorbing(kinds)
            return const(types.index(dtype or case.dtype), u8)

        *earlier, last = cases_of(value, self.draft.ranges())
        tag = position(last)
        for case in reversed(earlier):
            tag = select(case.when(), position(case), tag)
        return tag

    def _read(self, storage: Storage, origin: ast.expr) -> Number:
        cases = [self._stored_case(storage, at, origin) for at in range(len(storage.kinds))]
        plain = next(iter(storage.places.values())) if storage.shared_type else None
        return from_cases(cases, plain)

    def _stored_case(self, storage: Storage, position: int, origin: ast.expr) -> Case:
        """A variable, on the paths where it has one of its types."""
        kind = storage.kinds[position]

        def when() -> Expr:
            if len(storage.kinds) == 1:
                return TRUE
            if storage.tag is None:
                self.findings.tagged.add(origin)
                raise Restart(origin)
            return op("==", storage.tag, position)

        place = storage.places.get(kind.dtype)
        if place is None:
            assert kind.literals is not None
            (only_value,) = kind.literals
            return Case(kind, when, lambda: only_value)
        # An int that may have wrapped is known only as what its temporary holds.
        known = kind if kind.fits(place.dtype) else Kind.any(kind.dtype)
        return Case(known, when, lambda: cast(place, kind.dtype))


def _without_absorbed(kinds: tuple[Kind, ...]) -> tuple[Kind, ...]:
    """Drops the kinds of Python numbers that can pass for the one NumPy type beside them.

    Literals beside a float are rounded to it, as the first value of a running maximum is.
    """
    absorber = absorbing(kinds)
    if absorber is None:
        return kinds

    def is_absorbed(kind: Kind) -> bool:
        return kind.fits(absorber) or (kind.literals is not None and kind.rounds_to(absorber))

    return tuple(kind for kind in kinds if kind.dtype is absorber or not is_absorbed(kind))


def _type_for(kind: Kind) -> DType:
    """The type of a temporary for one kind. A Python int that none holds wraps in an i64."""
    is_unsigned = kind.dtype is index and not kind.fits(i64) and kind.fits(u64)
    return u64 if is_unsigned else kind.dtype.strong


def _type_for_all(kinds: tuple[Kind, ...]) -> DType | None:
    """The type of one temporary that serves all these kinds, if there is one."""
    if len(kinds) == 1:
        return _type_for(kinds[0])
    candidates = (promoted(kinds).strong, i16, i32, i64, u64, f32, f64)
    return next((dtype for dtype in candidates if all(kind.fits(dtype) for kind in kinds)), None)


def _may_pass_64_bits(draft: Draft, value: Op) -> bool:
    return value.dtype is index and not is_within(bounds(value, draft.ranges()), i64.limits)


@recursive
def keep_integer(draft: Draft, name: str, value: Expr) -> Expr:
    """An integer as it is here. If 64 bits may not hold it, its parts are kept instead."""
    if not touched(value):
        return value
    if not isinstance(value, Op) or not _may_pass_64_bits(draft, value):
        return cast(draft.let(name, value), dtype_of(value))
    if value.name == "cast":
        return cast(draft.let(name, value.args[0]), index)
    if value.name != "select":
        return op(value.name, *(keep_integer(draft, name, arg) for arg in value.args))
    test, then, otherwise = value.args
    test = keep_integer(draft, f"{name}_test", test)
    with draft.guarded(test):
        then = keep_integer(draft, name, then)
    with draft.guarded(negate(test)):
        otherwise = keep_integer(draft, name, otherwise)
    return select(test, then, otherwise)
