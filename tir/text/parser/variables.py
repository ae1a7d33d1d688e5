"""Names that hold numbers, and the temporaries behind them.

What a variable may hold shows only when all its assignments have been read, so parsing starts over
as it learns more.
"""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tir.errors import ProgramError
from tir.ir.dtypes import DType, f32, f64, i16, i32, i64, index, u8, u64
from tir.ir.expr import TRUE, Expr, Load, Op, cast, const, dtype_of, negate, op, select
from tir.ir.magnitudes import bounds, is_within, magnitude
from tir.ir.stack import recursive
from tir.ir.tree import touched
from tir.text.draft import Draft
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

Kinds = Mapping[DType, Kind]
# how often one assignment may widen what is known of a variable, before it counts as growing for
# ever
MOST_GROWTHS = 2
COUNTER, STEP = 2**56, 2**16  # no run is long enough to pass the first by steps of the second
COMMON_SIZE = 2**10  # an integer that needs more than 64 bits at such sizes needs them in earnest


class Restart(Exception):
    """Something has turned up that changes how earlier text is read."""


@dataclass
class Findings:
    """What the readings so far have shown.

    A variable goes by the target of its first assignment.
    """

    kinds: dict[ast.AST, Kinds] = field(
        default_factory=dict
    )  # of the variables that a loop or an `if` assigns again
    growths: Counter[ast.AST] = field(default_factory=Counter)  # by assignment
    tagged: set[ast.AST] = field(default_factory=set)  # the variables whose type some use must know
    taken_over: dict[ast.AST, set[str]] = field(
        default_factory=dict
    )  # by loop, the names that loops in it leave behind

    def admit(self, origin: ast.AST, assignment: ast.AST, kinds: Iterable[Kind]) -> bool:
        """Notes what an assignment gives a variable, and says whether that is news."""
        known = self.kinds.get(origin, {})
        grown = dict(known)
        for kind in kinds:
            grown[kind.dtype] = _grown(
                known.get(kind.dtype), kind, self.growths[assignment] >= MOST_GROWTHS
            )
        self.kinds[origin] = grown
        self.growths[assignment] += grown != known
        return grown != known


def _grown(old: Kind | None, new: Kind, is_endless: bool) -> Kind:
    both = new if old is None else old.union(new)
    if both.dtype is not index or old is None:
        return replace(both, literals=None) if is_endless and both != old else both
    least, greatest = old.bounds
    is_step = is_within(
        both.bounds, (least - STEP * (least == -COUNTER), greatest + STEP * (greatest == COUNTER))
    )
    if old == Kind.any(index) or (is_step and both.literals == old.literals):
        return old
    if not is_endless:
        return both
    if magnitude(both.bounds) > COUNTER + STEP:
        return replace(both, literals=None) if is_step else Kind.any(index)
    return Kind(index, (0 if both.bounds[0] >= 0 else -COUNTER, COUNTER))


@dataclass(frozen=True)
class Storage:
    """One temporary that holds all of a variable's types, or else one for each; and perhaps a tag
    that says which it has.
    """

    kinds: tuple[Kind, ...]
    places: Mapping[DType, Load]
    tag: Load | None
    holder: DType | None  # the type of the one temporary


@dataclass(frozen=True)
class Variable:
    """What `x = ...` bound: a number that stands for x, and the assignment's target."""

    value: Number
    origin: ast.AST
    storage: Storage | None = None  # if it is assigned again from a loop or an `if`


@dataclass(frozen=True)
class Unreadable:
    """A name whose value in Python the program does not keep."""

    reason: str
    hidden: Any  # what the name stood for before, if anything


def _absorbed(kinds: Iterable[Kind]) -> tuple[Kind, ...]:
    """Literals that stand beside a float are rounded to it, as a running maximum's first
    value is.
    """
    kinds = tuple(kinds)
    if (host := absorbing(kinds)) is None:
        return kinds
    return tuple(
        kind
        for kind in kinds
        if kind.dtype is host
        or not (kind.fits(host) or (kind.literals is not None and kind.rounds_to(host)))
    )


def _holder(kinds: tuple[Kind, ...]) -> DType | None:
    """The type of one temporary for all.

    A Python int that no type holds gets the low bits of an i64.
    """
    if len(kinds) == 1:
        is_unsigned = kinds[0].dtype is index and not kinds[0].fits(i64) and kinds[0].fits(u64)
        return u64 if is_unsigned else kinds[0].dtype.strong
    candidates = (promoted(kinds).strong, i16, i32, i64, u64, f32, f64)
    return next((dtype for dtype in candidates if all(kind.fits(dtype) for kind in kinds)), None)


@dataclass(frozen=True)
class Variables:
    draft: Draft
    findings: Findings

    def kinds_of(self, value: Number) -> list[Kind]:
        return [case.kind for case in cases_of(value, self.draft.ranges())]

    def define(self, name: str, origin: ast.AST, value: Number) -> Variable:
        """A variable's first assignment."""
        if origin not in self.findings.kinds:
            return Variable(self.keep(name, origin, value), origin)
        if self.findings.admit(origin, origin, self.kinds_of(value)):
            raise Restart
        storage = self._allocate(name, origin, self.findings.kinds[origin].values(), value)
        return Variable(self._read(storage, origin), origin, storage)

    def assign(self, variable: Variable, target: ast.Name, value: Number) -> Variable:
        """An assignment to a variable that was defined outside the loop or `if`, or that has
        storage for that reason.
        """
        if variable.storage is None:
            self.findings.admit(variable.origin, variable.origin, self.kinds_of(variable.value))
        if (
            self.findings.admit(variable.origin, target, self.kinds_of(value))
            or variable.storage is None
        ):
            raise Restart
        storage = variable.storage
        types = {dtype: place.dtype for dtype, place in storage.places.items()}
        stores = {
            storage.places[dtype]: part
            for dtype, part in self._parts(target.id, types, value, storage.holder).items()
        }
        if storage.tag is not None:
            stores[storage.tag] = self._tag(storage.kinds, value)
        for place, part in list(stores.items())[1:]:  # all are read before any is written
            if touched(part) & {other.buffer for other in stores}:
                stores[place] = self.draft.let(f"{target.id}_next", cast(part, place.dtype))
        for place, part in stores.items():
            self.draft.add(None, place, part)
        return replace(variable, value=self._read(storage, variable.origin))

    def keep(self, name: str, origin: ast.AST, value: Number) -> Number:
        """The number as it is here, whatever is stored later."""
        if not touched(settle(value)):
            return rounded_once(value)
        kinds = self.kinds_of(value)
        if [kind.dtype for kind in kinds] == [index] and not kinds[0].fits(i64):
            return keep_integer(self.draft, name, by_case(cases_of(value, {}), index))
        return self._read(self._allocate(name, origin, kinds, value), origin)

    def _allocate(
        self, name: str, origin: ast.AST, given: Iterable[Kind], value: Number
    ) -> Storage:
        kinds = _absorbed(given)
        holder = _holder(kinds)
        stored = [
            kind for kind in kinds if holder or kind.literals is None or len(kind.literals) > 1
        ]
        types = {kind.dtype: holder or _holder((kind,)) or i64 for kind in stored}
        parts = self._parts(name, types, value, holder)
        places = {
            dtype: self.draft.define(name, types[dtype], part)[()] for dtype, part in parts.items()
        }
        if holder:
            places = dict.fromkeys(types, *places.values())
        is_tagged = holder is None or origin in self.findings.tagged
        tag = (
            self.draft.define(f"{name}_type", u8, self._tag(kinds, value))[()]
            if is_tagged
            else None
        )
        return Storage(kinds, places, tag, holder)

    def _parts(
        self, name: str, types: Mapping[DType, DType], value: Number, holder: DType | None
    ) -> dict[DType, Expr]:
        """What to store in each temporary, by the first of the variable's types that it holds."""
        if index in types and not isinstance(value, Mixed) and dtype_of(value) is index:
            self._refuse_huge(name, value, types[index])
        if holder:
            return {next(iter(types)): for_store(value, holder)}
        parts = {dtype: const(0, place) for dtype, place in types.items()}
        for case in cases_of(value, self.draft.ranges()):
            own = (
                case.dtype
                if case.dtype in types
                else absorbing([Kind.any(dtype) for dtype in types])
            )
            if own is not None:
                parts[own] = select(case.when(), cast(case.value(), types[own]), parts[own])
        return parts

    def _refuse_huge(self, name: str, value: Expr, dtype: DType) -> None:
        """A running sum or product is allowed, as no bound on it is known.

        It wraps if it does pass 64 bits.
        """
        is_bounded = not touched(value) or (isinstance(value, Op) and value.name in ("%", "&"))
        if is_bounded and not is_within(
            bounds(value, self.draft.ranges(COMMON_SIZE), COMMON_SIZE), dtype.limits
        ):
            raise ProgramError(
                f"{name} is assigned in a loop or an `if`, so it has 64 bits, but this may need"
                " more"
            )

    def _tag(self, kinds: tuple[Kind, ...], value: Number) -> Expr:
        """The position of the value's type among a variable's.

        One that is not there has been absorbed.
        """
        types = [kind.dtype for kind in kinds]
        tag: Expr | None = None
        for case in reversed(cases_of(value, self.draft.ranges())):
            own = const(
                types.index(case.dtype if case.dtype in types else absorbing(kinds) or case.dtype),
                u8,
            )
            tag = own if tag is None else select(case.when(), own, tag)
        assert tag is not None
        return tag

    def _read(self, storage: Storage, origin: ast.AST) -> Number:
        def case(at: int, kind: Kind) -> Case:
            def when() -> Expr:
                if len(storage.kinds) == 1:
                    return TRUE
                if storage.tag is None:
                    self.findings.tagged.add(origin)
                    raise Restart
                return op("==", storage.tag, at)

            if kind.dtype in storage.places:
                return Case(kind, when, lambda: cast(storage.places[kind.dtype], kind.dtype))
            return Case(kind, when, lambda: next(iter(kind.literals or ())))

        # An int that may have wrapped is known only as what its temporary holds.
        kinds = [
            (
                kind
                if kind.dtype not in storage.places or kind.fits(storage.places[kind.dtype].dtype)
                else Kind.any(kind.dtype)
            )
            for kind in storage.kinds
        ]
        plain = next(iter(storage.places.values())) if storage.holder else None
        return from_cases([case(at, kind) for at, kind in enumerate(kinds)], plain)


@recursive
def keep_integer(draft: Draft, name: str, value: Expr) -> Expr:
    """An integer as it is here. If 64 bits may not hold it, its parts are kept instead."""
    if not touched(value):
        return value
    if (
        not isinstance(value, Op)
        or value.dtype is not index
        or is_within(bounds(value, draft.ranges()), i64.limits)
    ):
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
